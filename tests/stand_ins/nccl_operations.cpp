// The stand-in for NCCL: collectives, sends and receives. They run on the stream, and hang when a peer
// does not come. Where ranks that disagree would hang or corrupt memory, it raises an asynchronous error.
#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/host_sum.h"
#include "stand_ins/nccl_comm.h"

namespace {

using meshfuse::DType;
using stand_in::broken;

struct Operation {
  enum class Kind : char {
    Send = 'p',
    Receive = 'q',
    AllGather = 'g',
    ReduceScatter = 's',
    AllReduce = 'r',
    Broadcast = 'b'
  };
  Kind kind;
  const void* source;
  void* target;
  size_t count;
  ncclDataType_t type;
  int peer;  ///< or the root
  ncclComm_t comm;
  cudaStream_t stream;

  DType dtype() const {
    static const std::map<ncclDataType_t, DType> kTypes{
        {ncclUint8, DType::U8},    {ncclInt32, DType::I32},     {ncclInt64, DType::I64},
        {ncclFloat16, DType::F16}, {ncclBfloat16, DType::BF16}, {ncclFloat32, DType::F32},
        {ncclFloat64, DType::F64}};
    return kTypes.at(type);
  }
  size_t bytes() const { return count * size_of(dtype()); }
  size_t source_bytes() const {
    if (kind == Kind::Receive || (kind == Kind::Broadcast && comm->rank != peer)) return 0;
    return kind == Kind::ReduceScatter ? bytes() * comm->size : bytes();
  }
  size_t target_bytes() const {
    return kind == Kind::Send ? 0 : kind == Kind::AllGather ? bytes() * comm->size : bytes();
  }
  bool is_collective() const { return kind != Kind::Send && kind != Kind::Receive; }

  /// What all ranks must agree on, padded so that the data after it stays aligned.
  std::string heading() const {
    std::string text = std::to_string(count) + " " + std::to_string(type);
    if (is_collective()) text += static_cast<char>(kind) + std::to_string(peer);
    text.resize(48);
    return text;
  }
  std::string letter() const {
    return heading().append(reinterpret_cast<const char*>(stand_in::view_to_read(source, source_bytes())),
                            source_bytes());
  }

  bool overlaps_wrongly() const {
    const auto from = reinterpret_cast<std::uintptr_t>(source), to = reinterpret_cast<std::uintptr_t>(target);
    if (from >= to + target_bytes() || to >= from + source_bytes()) return false;
    const size_t own = comm->rank * bytes();
    return kind == Kind::AllGather       ? from != to + own
           : kind == Kind::ReduceScatter ? to != from + own
                                         : from != to;
  }

  void deliver(std::span<const std::string> letters) const {
    std::vector<const std::byte*> parts;
    for (const std::string& letter : letters) {
      if (!letter.starts_with(heading())) {
        comm->state = broken("the ranks disagree on an operation, its count or its type", ncclInvalidUsage);
        return;
      }
      const size_t skipped = heading().size() + (kind == Kind::ReduceScatter ? comm->rank * bytes() : 0);
      parts.push_back(reinterpret_cast<const std::byte*>(letter.data()) + skipped);
    }
    if (parts.empty() || count == 0) return;
    for (const int writer : comm->direct_writers) stand_in::require_access_to_pool(writer, comm->gpu);
    std::byte* result = stand_in::view_to_write(target, target_bytes());
    if (kind == Kind::ReduceScatter || kind == Kind::AllReduce)
      return meshfuse::host_sum(parts, result, count, dtype());
    if (kind == Kind::Broadcast) parts = {parts.at(peer)};
    for (size_t i = 0; i < parts.size(); ++i) std::memcpy(result + i * bytes(), parts[i], bytes());
  }
};

/// One communicator's share of a group.
void run_kernel(const std::vector<Operation>& operations) {
  ncclComm& comm = *operations[0].comm;
  std::vector<ncclComm::Letter> letters;
  std::vector<int> senders;
  for (const Operation& operation : operations) {
    if (operation.is_collective()) operation.deliver(comm.all_gather('c', operation.letter()));
    if (operation.kind == Operation::Kind::Send) letters.push_back({operation.peer, operation.letter()});
    if (operation.kind == Operation::Kind::Receive) senders.push_back(operation.peer);
  }
  const std::vector<std::string> received = comm.trade('p', letters, senders);
  for (size_t next = 0; const Operation& operation : operations) {
    if (operation.kind == Operation::Kind::Receive && next < received.size())
      operation.deliver({&received[next++], 1});
  }
}

/// As in NCCL, a communicator's kernels run in the order of their launches, whichever streams and graphs they
/// are in. NCCL does not promise that to other work, so the check for races does not count it as an order.
CUresult launch_in_turn(const std::vector<Operation>& operations, CUstream stream) {
  ncclComm& comm = *operations[0].comm;
  const auto ended = std::make_shared<std::promise<void>>();  // a kernel that throws breaks it, which will do
  std::unique_lock lock(comm.mutex);
  const auto previous = std::exchange(comm.latest_kernel, ended->get_future());
  lock.unlock();
  return stand_in::enqueue(comm.gpu, stream, [operations, previous, ended, use = comm.in_use] {
    if (previous.valid()) previous.wait();
    run_kernel(operations);
    ended->set_value();
  });
}

/// As in NCCL, the first step that needs a connection makes it on the host, and waits there for the peer.
bool connect_peers(const std::vector<Operation>& operations) {
  ncclComm& comm = *operations[0].comm;
  std::vector<ncclComm::Letter> letters;
  std::vector<int> senders;
  for (const Operation& operation : operations) {
    if (operation.is_collective() && !std::exchange(comm.collectives_connected, true))
      comm.all_gather('k', "connect");
    if (operation.kind == Operation::Kind::Send && comm.sends_connected.insert(operation.peer).second)
      letters.push_back({operation.peer, "connect"});
    if (operation.kind == Operation::Kind::Receive && comm.receives_connected.insert(operation.peer).second)
      senders.push_back(operation.peer);
  }
  comm.trade('l', letters, senders);
  return !comm.stopped;
}

/// As in NCCL 2.20, a kernel for each communicator, in the order of their first use. Ranks hang if they
/// differ in that.
ncclResult_t launch_group(const std::vector<Operation>& operations) {
  std::vector<std::vector<Operation>> kernels;
  for (const Operation& operation : operations) {
    const auto found =
        std::ranges::find(kernels, operation.comm, [](const auto& kernel) { return kernel[0].comm; });
    (found != kernels.end() ? *found : kernels.emplace_back()).push_back(operation);
  }
  if (!std::ranges::all_of(kernels, connect_peers)) return ncclInternalError;
  for (const std::vector<Operation>& kernel : kernels) {
    const auto launch = [kernel, use = kernel[0].comm->in_use](CUstream on) {
      return launch_in_turn(kernel, on);
    };
    if (stand_in::at_each_launch(kernel[0].stream, launch) != CUDA_SUCCESS) return ncclUnhandledCudaError;
  }
  return ncclSuccess;
}

thread_local int group_depth = 0;
thread_local std::vector<Operation> group;

ncclResult_t submit(const Operation& operation) {
  ncclComm& comm = *operation.comm;
  if (const ncclResult_t state = comm.ready(); state != ncclSuccess) return state;
  if (stand_in::current_gpu() != comm.gpu) return broken("another GPU is current", ncclUnhandledCudaError);
  if (operation.peer < 0 || operation.peer >= comm.size) return broken("no such peer", ncclInvalidArgument);
  if (operation.is_collective() && operation.overlaps_wrongly())
    return broken("buffers overlap, but not in place", ncclInvalidArgument);
  if (!group.empty() && group[0].stream != operation.stream)
    return broken("the stand-in takes one stream a group", ncclInvalidUsage);
  if (!group.empty() && group[0].comm->blocking != comm.blocking)
    return broken("a group mixes blocking and nonblocking communicators", ncclInvalidUsage);
  ncclGroupStart();
  if (operation.count > 0 || !operation.is_collective()) group.push_back(operation);
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return broken("no group is open", ncclInvalidUsage);
  if (--group_depth > 0 || group.empty()) return ncclSuccess;
  ncclComm& comm = *group[0].comm;
  ++stand_in_counts.nccl_groups;
  if (stand_in::has_highest_priority(group[0].stream)) ++stand_in_counts.nccl_groups_of_highest_priority;
  const auto launch = [operations = std::exchange(group, {})] { return launch_group(operations); };
  if (comm.blocking) return comm.block_on(launch);
  ++stand_in_counts.nccl_threads;
  const std::scoped_lock lock(comm.mutex);
  comm.deferred = launch;
  return comm.state = ncclInProgress;
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({Operation::Kind::Send, source, nullptr, count, type, peer, comm, stream});
}
ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({Operation::Kind::Receive, nullptr, target, count, type, peer, comm, stream});
}
ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({Operation::Kind::Broadcast, source, target, count, type, root, comm, stream});
}
ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({Operation::Kind::AllGather, source, target, count, type, 0, comm, stream});
}
ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return broken("only sums keep NaN and round as expected", ncclInvalidArgument);
  return submit({Operation::Kind::ReduceScatter, source, target, count, type, 0, comm, stream});
}
ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return broken("only sums keep NaN and round as expected", ncclInvalidArgument);
  return submit({Operation::Kind::AllReduce, source, target, count, type, 0, comm, stream});
}
