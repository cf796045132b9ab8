// The stand-in for NCCL: the life of communicators.
#include "stand_ins/nccl_comm.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <thread>
#include <utility>

#include "device/files.h"
#include "stand_ins/settings.h"
#include "support/environment.h"

using stand_in::broken;

std::vector<std::string> ncclComm::trade(char channel, const std::vector<Letter>& letters,
                                         const std::vector<int>& senders) {
  const auto next_path = [&](const char* side, int from, int to) {
    const std::string route = channel + std::to_string(from) + "-" + std::to_string(to);
    const std::scoped_lock lock(mutex);
    return folder + "/" + name + route + "-" + std::to_string(sequence[side + route]++);
  };
  const auto wait_until = [&](const std::string& path, bool present) {
    while (!stopped && (access(path.c_str(), F_OK) == 0) != present) usleep(200);
  };
  std::vector<std::string> sent, received;
  for (const Letter& letter : letters) {
    const std::string& path = sent.emplace_back(next_path("out", rank, letter.peer));
    if (meshfuse::write_file(path + "~", letter.bytes)) rename((path + "~").c_str(), path.c_str());
  }
  for (const int sender : senders) {
    const std::string path = next_path("in", sender, rank);
    wait_until(path, true);
    received.push_back(meshfuse::read_file(path).value_or(""));
    if (received.back().empty()) wait_until(folder + "/never", true);  // its sender has withdrawn it
    unlink(path.c_str());
  }
  for (const std::string& path : sent) {
    wait_until(path, false);
    unlink(path.c_str());
  }
  if (stopped) received.clear();
  return received;
}

std::vector<std::string> ncclComm::all_gather(char channel, const std::string& bytes) {
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  std::vector<Letter> letters;
  letters.reserve(size);
  for (const int peer : everyone) letters.push_back({peer, bytes});
  return trade(channel, letters, everyone);
}

void ncclComm::require_alive() const {
  if (freed) std::_Exit(broken("an NCCL communicator is used after it was destroyed or aborted", 70));
}

ncclResult_t ncclComm::ready() {
  require_alive();
  if (stopped) return ncclInvalidUsage;
  if (state == ncclInProgress)
    return broken("the last call on this communicator is still in progress", ncclInvalidArgument);
  joined = true;
  return state;
}

namespace {

/// This thread's background calls that no later call on their communicator has joined.
std::vector<ncclComm_t>& unjoined() {
  thread_local std::vector<ncclComm_t> comms;
  std::erase_if(comms, [](ncclComm_t comm) { return comm->joined || comm->freed; });
  return comms;
}

std::string marker_of(const ncclComm& comm) {
  return comm.folder + "/" + comm.name + "member" + std::to_string(comm.rank);
}

ncclComm_t new_comm(std::string folder, std::string name, int rank, int size, int gpu, bool blocking) {
  static std::mutex mutex;
  static auto& all = *new std::deque<ncclComm>;
  const std::scoped_lock lock(mutex);
  ncclComm& comm = all.emplace_back();
  std::tie(comm.folder, comm.name, comm.rank, comm.size, comm.gpu, comm.blocking) =
      std::tuple(std::move(folder), std::move(name), rank, size, gpu, blocking);
  if (!meshfuse::write_file(marker_of(comm), "")) comm.state = ncclRemoteError;
  return &comm;
}

/// Runs `work` at once on a blocking communicator, and otherwise in the background.
ncclResult_t start(ncclComm_t comm, const std::function<ncclResult_t()>& work) {
  comm->state = ncclInProgress;
  if (comm->blocking) return comm->state = comm->block_on(work);
  unjoined().emplace_back(comm)->joined = false;
  std::thread([=] { comm->state = work(); }).detach();
  return ncclInProgress;
}

void wait_until_unused(const ncclComm& comm) {
  while (comm.in_use.use_count() > 1) usleep(200);
}

/// As in NCCL 2.20, it waits even inside a group.
ncclResult_t release(ncclComm_t comm) {
  comm->require_alive();
  if (comm->blocked_calls > 0) ++stand_in_counts.nccl_frees_under_a_call;
  comm->stopped = comm->freed = true;
  wait_until_unused(*comm);
  unlink(marker_of(*comm).c_str());
  rmdir(comm->folder.c_str());  // which works for the last one out
  return ncclSuccess;
}

std::vector<int> gpus_of_this_process(ncclComm& comm) {
  const std::string process = std::to_string(getpid()) + " ";
  std::vector<int> gpus;
  for (const std::string& seat : comm.all_gather('b', process + std::to_string(comm.gpu))) {
    if (seat.starts_with(process)) gpus.push_back(std::stoi(seat.substr(process.size())));
  }
  return gpus;
}

ncclResult_t tell(ncclComm_t comm, int value, int* answer) {
  *answer = value;
  return comm->ready();
}

}  // namespace

ncclResult_t ncclComm::block_on(const std::function<ncclResult_t()>& work) {
  if (!unjoined().empty())
    return broken("a blocking call meets this thread's last nonblocking group", ncclInvalidArgument);
  ++blocked_calls;
  const ncclResult_t result = work();
  --blocked_calls;
  return result;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = stand_in::is_set("old") ? NCCL_VERSION(2, 18, 5) : NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "see the stand-in's output"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::string parent = meshfuse::environment("TMPDIR");
  std::snprintf(id->internal, sizeof id->internal, "%s/nccl-XXXXXX",
                parent.empty() ? "/tmp" : parent.c_str());
  return mkdtemp(id->internal) != nullptr ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->magic != 0xcafebeef || rank < 0 || rank >= size) return ncclInvalidArgument;
  if (stand_in::current_gpu() < 0) return broken("no context is current", ncclUnhandledCudaError);
  ncclComm_t comm = *result =
      new_comm(id.internal, "", rank, size, stand_in::current_gpu(), config->blocking != 0);
  return start(comm, [comm, is_direct = stand_in::is_set("direct_nccl")] {
    std::vector<std::string> gpus =
        comm->all_gather('b', meshfuse::environment("NCCL_HOSTID") + "/" + std::to_string(comm->gpu));
    if (is_direct) comm->direct_writers = gpus_of_this_process(*comm);
    std::ranges::sort(gpus);
    if (std::ranges::adjacent_find(gpus) != gpus.end())
      return broken("two ranks on one GPU", ncclInvalidUsage);
    return gpus.empty() ? ncclRemoteError : ncclSuccess;
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
  if (const ncclResult_t state = comm->ready(); state != ncclSuccess) return state;
  *result = nullptr;
  const bool blocking = config != nullptr ? config->blocking != 0 : comm->blocking;
  const std::string name = comm->name + std::to_string(comm->splits++) + "." + std::to_string(color) + ".";
  return start(comm, [=] {
    const std::vector<std::string> wishes =
        comm->all_gather('b', std::to_string(color) + " " + std::to_string(key));
    if (wishes.empty()) return ncclRemoteError;
    int rank = 0, size = 0;
    for (int peer = 0; peer < comm->size; ++peer) {
      if (std::stoi(wishes[peer]) != color) continue;
      ++size;
      const int their_key = std::stoi(wishes[peer].substr(wishes[peer].find(' ')));
      if (std::pair(their_key, peer) < std::pair(key, comm->rank)) ++rank;
    }
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    ncclComm_t child = new_comm(comm->folder, name, rank, size, comm->gpu, blocking);
    child->direct_writers = comm->direct_writers;
    std::atomic_ref(*result).store(child);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  comm->require_alive();
  *state = comm->state;
  std::unique_lock lock(comm->mutex);
  if (const auto deferred = std::exchange(comm->deferred, nullptr)) {
    lock.unlock();
    std::thread([=] {
      ncclResult_t expected = ncclInProgress;
      comm->state.compare_exchange_strong(expected, deferred());
    }).detach();
  }
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) { return tell(comm, comm->size, count); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return tell(comm, comm->rank, rank); }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) { return tell(comm, comm->gpu, device); }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (const ncclResult_t state = comm->ready(); state != ncclSuccess) return state;
  return start(comm, [comm] {
    wait_until_unused(*comm);
    return comm->all_gather('b', "goodbye").empty() ? ncclRemoteError : ncclSuccess;
  });
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return comm->state == ncclInProgress && !comm->stopped ? comm->ready() : release(comm);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) { return release(comm); }

extern "C" __attribute__((visibility("default"))) ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  comm->require_alive();
  if (comm->stopped.exchange(true)) return ncclInvalidArgument;
  return flags == 0 ? ncclSuccess : ncclInvalidArgument;
}
