#include "comm/host_communicator.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>

#include "comm/groups.h"
#include "comm/host_sum.h"
#include "comm/local_copies.h"
#include "device/device.h"
#include "device/emulator/stream_queues.h"
#include "support/check.h"

namespace meshfuse {
namespace {

/// Device memory as the host can reach it during one call: the emulator's as it is, a GPU's by copies.
class Staging {
 public:
  Staging(const Device& device, const CommunicationSite& site) : device_(device), stream_(site.stream) {
    if (device.impl().is_capturing(stream_)) {
      fail("{}: ranks that communicate through host memory cannot be captured in a CUDA graph", site.step);
    }
  }

  std::byte* for_reading(const void* memory, std::size_t bytes) {
    if (device_.kind() == DeviceKind::Emulator) return offset_by(memory, 0);
    std::byte* copy = scratch(bytes);
    device_.copy_to_host(copy, memory, bytes, stream_);
    return copy;
  }
  /// The bytes arrive with `write_back`.
  std::byte* for_writing(void* memory, std::size_t bytes) {
    if (device_.kind() == DeviceKind::Emulator) return offset_by(memory, 0);
    return results_.emplace_back(memory, std::vector<std::byte>(bytes)).second.data();
  }
  /// Host memory for one message.
  std::byte* scratch(std::size_t bytes) { return copies_.emplace_back(bytes).data(); }
  void write_back() {
    for (const auto& [memory, bytes] : results_)
      device_.copy_from_host(memory, bytes.data(), bytes.size(), stream_);
  }

 private:
  const Device& device_;
  Stream stream_;
  std::vector<std::vector<std::byte>> copies_;
  std::vector<std::pair<void*, std::vector<std::byte>>> results_;
};

/// `count` elements dealt to a group's members in chunks; late ones may be short or empty.
struct Chunks {
  std::size_t count;
  int members;
  DType dtype;

  std::size_t start(int position) const {
    return std::min(count, (count + members - 1) / members * position) * size_of(dtype);
  }
  std::size_t bytes(int position) const { return start(position + 1) - start(position); }
};

/// This rank's chunk of a sum over a group.
struct ChunkSum {
  const RankGroup* group;
  Chunks chunks;
  const void* source;  ///< of all the chunks
  void* target;        ///< of this one

  std::size_t bytes() const { return chunks.bytes(group->position); }
};

/// What is under way together, in device memory.
struct MessageRound {
  std::vector<Message> sends, receives;
  std::vector<ChunkSum> sums;

  void add_to(Footprint& footprint) const {
    for (const Message& send : sends) footprint.read(send.data, send.bytes);
    for (const Message& receive : receives) footprint.write(receive.data, receive.bytes);
    for (const ChunkSum& sum : sums) {
      footprint.read(sum.source, sum.chunks.start(sum.group->size()));
      footprint.write(sum.target, sum.bytes());
    }
  }
};

/// A batch takes one round of messages. With all-reduces it takes a second, which hands their sums round.
using MessageRounds = std::array<MessageRound, 2>;

void add_collective(const CollectiveCall& call, const RankGroup& group, MessageRounds& rounds) {
  using enum CollectiveCall::Kind;
  if (call.sums()) check_summable(call.dtype);
  if (group.size() == 0 || call.count == 0) return;
  auto& [first, second] = rounds;
  const std::size_t bytes = call.bytes();
  switch (call.kind) {
    case AllGather:
    case AllToAll:
      for (int i = 0; i < group.size(); ++i) {
        first.sends.push_back(
            {group.members[i], offset_by(call.source, call.kind == AllToAll ? i * bytes : 0), bytes});
        first.receives.push_back({group.members[i], offset_by(call.target, i * bytes), bytes});
      }
      return;
    case Broadcast:
      for (int i = 0; i < group.size() && group.position == call.root; ++i)
        first.sends.push_back({group.members[i], offset_by(call.source, 0), bytes});
      first.receives.push_back({group.members.at(call.root), call.target, bytes});
      return;
    case ReduceScatter:
      first.sums.push_back(
          {&group, {call.count * group.size(), group.size(), call.dtype}, call.source, call.target});
      return;
    case AllReduce: {
      // Each element is summed on one rank only, so all get the same bits.
      const Chunks chunks{call.count, group.size(), call.dtype};
      std::byte* own = offset_by(call.target, chunks.start(group.position));
      first.sums.push_back({&group, chunks, call.source, own});
      for (int i = 0; i < group.size(); ++i) {
        second.sends.push_back({group.members[i], own, chunks.bytes(group.position)});
        second.receives.push_back(
            {group.members[i], offset_by(call.target, chunks.start(i)), chunks.bytes(i)});
      }
    }
  }
}

class HostCommunicator final : public CommunicatorImpl {
 public:
  HostCommunicator(std::shared_ptr<HostLink> link, Device device, Seating seating)
      : CommunicatorImpl(device, link->rank(), link->timeout()),
        link_(std::move(link)),
        device_(std::move(device)),
        seating_(std::move(seating)) {}

  int rank() const override { return link_->rank(); }
  int size() const override { return link_->size(); }
  const Device& device() const override { return device_; }
  std::string description() const override { return link_->name(); }
  const Seating& seating() const override { return seating_; }

  GroupId prepare(const Partition& partition, std::string_view /*step*/) override {
    if (const auto found = ids_.find(partition); found != ids_.end()) return found->second;
    groups_.push_back(RankGroup::of(partition, rank(), size()));
    return ids_[partition] = static_cast<GroupId>(groups_.size() - 1);
  }

  void launch(const CommunicationBatch& batch, const CommunicationSite& site) override {
    check();
    MessageRounds rounds{MessageRound{{batch.sends.begin(), batch.sends.end()},
                                      {batch.receives.begin(), batch.receives.end()}}};
    for (const CollectiveCall& call : batch.collectives) add_collective(call, groups_.at(call.group), rounds);
    auto work = [this, rounds = std::move(rounds), site](Footprint* footprint) {
      for (const MessageRound& round : rounds) {
        run_round(round, site);
        if (footprint != nullptr) round.add_to(*footprint);
      }
    };
    emulator::run_on_stream(site.stream, std::move(work), emulator::WorkKind::WithOtherRanks);
  }

  std::vector<std::string> all_gather_host(std::string_view bytes, std::string_view what) override {
    return link_->all_gather(bytes, what);
  }

 private:
  void check_library() const override { link_->check(); }
  void synchronize_library(Stream stream) override {
    device_.synchronize(stream);
    check_library();
  }
  void abort_library(std::string_view reason) noexcept override { link_->abort(reason); }
  std::optional<std::string> hear_of_abort() const override { return link_->hear_of_abort(); }

  void run_round(const MessageRound& round, const CommunicationSite& site) {
    bool crosses = deliver_to_self(device_, rank(), round.sends, round.receives, site.stream);
    for (const ChunkSum& sum : round.sums) {
      if (sum.group->size() == 1) copy_locally(device_, sum.target, sum.source, sum.bytes(), site.stream);
      crosses = crosses || sum.group->size() > 1;
    }
    if (!crosses) return;

    Staging staging(device_, site);
    std::vector<Message> outgoing, incoming;
    for (const auto& [peer, data, bytes] : round.sends) {
      if (peer != rank()) outgoing.push_back({peer, staging.for_reading(data, bytes), bytes});
    }
    for (const auto& [peer, data, bytes] : round.receives) {
      if (peer != rank()) incoming.push_back({peer, staging.for_writing(data, bytes), bytes});
    }
    std::vector<std::pair<const ChunkSum*, std::vector<const std::byte*>>> addends_of_sums;
    for (const ChunkSum& sum : round.sums) {
      const RankGroup& group = *sum.group;
      if (group.size() == 1) continue;
      std::byte* own = staging.for_reading(sum.source, sum.chunks.start(group.size()));
      auto& addends = addends_of_sums.emplace_back(&sum, group.size()).second;
      for (int i = 0; i < group.size(); ++i) {
        std::byte* chunk = own + sum.chunks.start(i);
        std::byte* addend = i == group.position ? chunk : staging.scratch(sum.bytes());
        outgoing.push_back({group.members[i], chunk, sum.chunks.bytes(i)});
        incoming.push_back({group.members[i], addend, sum.bytes()});
        addends[i] = addend;
      }
    }
    link_->transfer(outgoing, incoming, HostLink::Channel::Tensors, site.step);
    for (const auto& [sum, addends] : addends_of_sums) {
      const DType dtype = sum->chunks.dtype;
      host_sum(addends, staging.for_writing(sum->target, sum->bytes()), sum->bytes() / size_of(dtype), dtype);
    }
    staging.write_back();
  }

  std::shared_ptr<HostLink> link_;
  Device device_;
  Seating seating_;
  std::map<Partition, GroupId> ids_;
  std::deque<RankGroup> groups_;  ///< which queued work points into
};

}  // namespace

std::shared_ptr<CommunicatorImpl> make_host_communicator(std::shared_ptr<HostLink> link, Device device,
                                                         Seating seating) {
  return std::make_shared<HostCommunicator>(std::move(link), std::move(device), std::move(seating));
}

}  // namespace meshfuse
