#include "comm/nccl/nccl_communicator.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "comm/groups.h"
#include "comm/host_sum.h"
#include "comm/local_copies.h"
#include "comm/side_channel.h"
#include "support/check.h"

namespace meshfuse::nccl {
namespace {

/// Of a type that communicators add up.
ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::F64: return ncclFloat64;
    case DType::F32: return ncclFloat32;
    case DType::F16: return ncclFloat16;
    case DType::BF16: return ncclBfloat16;
    case DType::I64: return ncclInt64;
    default: return ncclInt32;
  }
}

/// The lines of a row-major mesh along an axis of `extent`, whose neighbours are `stride` ranks apart.
Partition lines_along(int extent, int stride, int world_size) {
  Partition lines;
  for (int first = 0; first < world_size; ++first) {
    if (first / stride % extent != 0) continue;
    std::vector<int>& line = lines.emplace_back();
    for (int i = 0; i < extent; ++i) line.push_back(first + i * stride);
  }
  return lines;
}

class NcclCommunicator final : public CommunicatorImpl {
 public:
  NcclCommunicator(std::unique_ptr<Session> session, ncclComm_t root, std::span<const ncclComm_t> axes,
                   std::shared_ptr<HostLink> link)
      : CommunicatorImpl(session->device(), session->rank(), session->timeout()),
        link_(std::move(link)),
        session_(std::move(session)),
        root_(root),
        place_(Place::in(root)) {
    // Steps go on the caller's communicator if there is one, and never on the nonblocking root.
    ncclComm_t twin = session_->split(root, 0, place_.rank, "connecting");
    std::tie(world_, side_) = session_->has_borrowed(root) ? std::pair(root, twin) : std::pair(twin, root);
    int stride = place_.size;
    for (ncclComm_t axis : axes) {
      const int extent = Place::in(axis).size;
      stride /= extent;
      remember(lines_along(extent, stride, place_.size), axis);
    }
    remember(lines_along(place_.size, 1, place_.size), world_);
    seating_ = seating_of(all_gather_host(greeting(device()), "connecting"), /*library_has_kernels=*/true);
  }

  int rank() const override { return place_.rank; }
  int size() const override { return place_.size; }
  const Device& device() const override { return session_->device(); }
  const Seating& seating() const override { return seating_; }
  std::string description() const override { return nccl_.name(); }

  GroupId prepare(const Partition& partition, std::string_view step) override {
    Partition sorted = partition;  // the order of the groups means nothing
    std::ranges::sort(sorted);
    if (const auto found = ids_.find(sorted); found != ids_.end()) return found->second;
    if (std::ranges::all_of(sorted, [](const auto& members) { return members.size() < 2; }))
      return remember(sorted, nullptr);
    const RankGroup own = RankGroup::of(sorted, rank(), size());
    return remember(sorted, session_->split(root_, own.size() < 2 ? NCCL_SPLIT_NOCOLOR : own.members[0],
                                            own.position, step));
  }

  // NCCL starts a kernel for each communicator of a group, and ranks hang unless they agree on the order.
  // Some versions go by first use, so every rank posts its calls by communicator, the oldest first. The
  // caller's communicators, which are older than ours, may be nonblocking and so each get a group of their
  // own.
  void launch(const CommunicationBatch& batch, const CommunicationSite& site) override {
    check();
    for (const CollectiveCall& call : batch.collectives) {
      if (call.sums()) check_summable(call.dtype);  // here, since nothing may throw inside a group
      // Alone in its group, a rank's every collective is a copy.
      if (groups_.at(call.group).size() == 1)
        copy_locally(device(), call.target, call.source, call.bytes(), site.stream);
    }
    const bool has_messages = deliver_to_self(device(), rank(), batch.sends, batch.receives, site.stream);
    comms_in_batch_.clear();
    for (const auto& [comm, is_borrowed] : comms_) {
      const auto uses_it = [&, comm = comm](const CollectiveCall& call) { return comm_of(call) == comm; };
      if (!(has_messages && comm == world_) && std::ranges::none_of(batch.collectives, uses_it)) continue;
      is_borrowed ? launch_group({&comm, 1}, batch, site) : comms_in_batch_.push_back(comm);
    }
    if (!comms_in_batch_.empty()) launch_group(comms_in_batch_, batch, site);
  }

  std::vector<std::string> all_gather_host(std::string_view bytes, std::string_view what) override {
    check();
    if (link_) {
      try {
        return link_->all_gather(bytes, what);
      } catch (const Error& error) {
        session_->abort(error.what());
        throw;
      }
    }
    return gather_blobs(bytes, [&](std::string_view own) {
      return session_->run_on_host_data(
          side_, own, own.size() * size(), what, [&](const void* source, void* target, cudaStream_t stream) {
            return nccl_.ncclAllGather(source, target, own.size(), ncclUint8, side_, stream);
          });
    });
  }

 private:
  void check_library() const override { session_->check(); }
  void synchronize_library(Stream stream) override { session_->synchronize(stream); }
  void abort_library(std::string_view reason) noexcept override {
    session_->abort(reason);
    if (link_) link_->abort(reason);
  }
  std::optional<std::string> hear_of_abort() const override {
    return link_ ? link_->hear_of_abort() : std::nullopt;
  }

  struct Prepared : RankGroup {
    ncclComm_t comm;  ///< may be null for fewer than two members
  };
  struct StepComm {
    ncclComm_t comm;
    bool is_borrowed;
  };

  static void note(ncclResult_t& worst, ncclResult_t result) {
    if (result != ncclSuccess && result != ncclInProgress) worst = result;
  }

  GroupId remember(const Partition& sorted, ncclComm_t comm) {
    groups_.push_back({RankGroup::of(sorted, rank(), size()), comm});
    if (comm != nullptr && std::ranges::count(comms_, comm, &StepComm::comm) == 0)
      comms_.push_back({comm, session_->has_borrowed(comm)});
    return ids_.emplace(sorted, static_cast<GroupId>(groups_.size() - 1)).first->second;
  }

  /// Null if nothing crosses.
  ncclComm_t comm_of(const CollectiveCall& call) const {
    const Prepared& group = groups_[call.group];
    return group.size() > 1 && call.count > 0 ? group.comm : nullptr;
  }

  /// Launches all that the batch does on `comms`.
  void launch_group(std::span<const ncclComm_t> comms, const CommunicationBatch& batch,
                    const CommunicationSite& site) {
    auto* stream = static_cast<cudaStream_t>(site.stream);
    session_->enqueue(comms, site, [&] {
      ncclResult_t result = ncclSuccess;
      for (ncclComm_t comm : comms) {
        for (const CollectiveCall& call : batch.collectives) {
          if (comm_of(call) == comm) note(result, post_collective(call, stream));
        }
        if (comm == world_) note(result, post_messages(batch, stream));
      }
      return result;
    });
  }

  ncclResult_t post_collective(const CollectiveCall& call, cudaStream_t stream) const {
    const auto& [kind, id, source, target, count, dtype, root] = call;
    const Prepared& group = groups_[id];
    const std::size_t bytes = call.bytes();
    ncclResult_t result = ncclSuccess;
    switch (kind) {
      using enum CollectiveCall::Kind;
      case AllGather: return nccl_.ncclAllGather(source, target, bytes, ncclUint8, group.comm, stream);
      case ReduceScatter:
        return nccl_.ncclReduceScatter(source, target, count, nccl_type(dtype), ncclSum, group.comm, stream);
      case AllReduce:
        return nccl_.ncclAllReduce(source, target, count, nccl_type(dtype), ncclSum, group.comm, stream);
      case Broadcast:
        return nccl_.ncclBroadcast(group.position == root ? source : target, target, bytes, ncclUint8, root,
                                   group.comm, stream);
      case AllToAll:  // NCCL's own, from 2.28 on, is these same sends and receives
        for (int i = 0; i < group.size(); ++i) {
          note(result, nccl_.ncclSend(offset_by(source, i * bytes), bytes, ncclUint8, i, group.comm, stream));
          note(result, nccl_.ncclRecv(offset_by(target, i * bytes), bytes, ncclUint8, i, group.comm, stream));
        }
    }
    return result;
  }

  ncclResult_t post_messages(const CommunicationBatch& batch, cudaStream_t stream) const {
    ncclResult_t result = ncclSuccess;
    for (const auto& [peer, data, bytes] : batch.sends) {
      if (bytes > 0 && peer != rank())
        note(result, nccl_.ncclSend(data, bytes, ncclUint8, peer, world_, stream));
    }
    for (const auto& [peer, data, bytes] : batch.receives) {
      if (bytes > 0 && peer != rank())
        note(result, nccl_.ncclRecv(data, bytes, ncclUint8, peer, world_, stream));
    }
    return result;
  }

  const Library& nccl_ = Library::get();
  std::shared_ptr<HostLink> link_;
  std::unique_ptr<Session> session_;
  ncclComm_t root_;             ///< which the groups are split from
  ncclComm_t world_ = nullptr;  ///< for steps
  ncclComm_t side_ = nullptr;   ///< for the side channel, where there is no link
  Place place_;
  Seating seating_;
  std::map<Partition, GroupId> ids_;
  std::vector<Prepared> groups_;
  std::vector<StepComm> comms_;             ///< the oldest first
  std::vector<ncclComm_t> comms_in_batch_;  ///< kept, so that a warm launch allocates nothing
};

}  // namespace

Place Place::in(ncclComm_t comm) {
  if (comm == nullptr) fail("the NCCL communicator is null");
  const Library& nccl = Library::get();
  Place place;
  for (const ncclResult_t result :
       {nccl.ncclCommUserRank(comm, &place.rank), nccl.ncclCommCount(comm, &place.size),
        nccl.ncclCommCuDevice(comm, &place.gpu)}) {
    if (result != ncclSuccess) fail("the NCCL communicator is not ready for use: {}", nccl.describe(result));
  }
  return place;
}

Communicator make_communicator(std::unique_ptr<Session> session, ncclComm_t root,
                               std::span<const ncclComm_t> axes, std::shared_ptr<HostLink> link) {
  return Communicator(std::make_shared<NcclCommunicator>(std::move(session), root, axes, std::move(link)));
}

}  // namespace meshfuse::nccl
