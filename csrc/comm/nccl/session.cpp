#include "comm/nccl/session.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>
#include <future>
#include <utility>

#include "support/check.h"

namespace meshfuse::nccl {
namespace {

/// Only a nonblocking communicator can be aborted safely at any moment.
ncclConfig_t nonblocking_config() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

}  // namespace

Session::Session(const Device& device, int rank, Seconds timeout)
    : device_(device),
      context_(device.ordinal()),
      timeout_(timeout),
      private_stream_(device.create_stream()) {
  captured_step_.reserve(256);
  watchdog_.emplace(device, rank, timeout,
                    Watchdog::Hooks{[this] { return find_error(); }, [this] { stop_work(); }});
}

Session::~Session() {
  const auto owned = [&] {
    const std::scoped_lock lock(mutex_);
    std::vector<Member> newest_first(members_.rbegin(), members_.rend());
    std::erase_if(newest_first, [](const Member& member) { return !member.owned; });
    return newest_first;
  };
  try {
    const cuda::ContextScope scope(context_);
    watchdog_->drain();
    // The other ranks may never join a rank that is leaving by an exception.
    const bool orderly = std::uncaught_exceptions() == 0 && !watchdog_->failure().happened();
    if (orderly) {
      const Watchdog::Call call(*watchdog_, "disconnecting");
      for (const Member& member : owned())
        settle(member.comm, nccl_.ncclCommFinalize(member.comm), "disconnecting");
    }
    watchdog_.reset();  // after a failure, that leaves no members
    members_ = owned();
    if (!orderly) stop_work();
    for (const Member& member : members_) nccl_.ncclCommDestroy(member.comm);
  } catch (const Error& error) {
    std::fprintf(stderr, "meshfuse: %s\n", error.what());
  }
}

void Session::require(ncclResult_t result, std::string_view step) {
  if (result != ncclSuccess && result != ncclInProgress)
    watchdog_->report(step, "NCCL failed: " + nccl_.describe(result));
  check();
}

void Session::settle(ncclComm_t comm, ncclResult_t result, std::string_view step) {
  for (require(result, step); result == ncclInProgress; require(result, step)) {
    std::this_thread::yield();
    require(nccl_.ncclCommGetAsyncError(comm, &result), step);
  }
  // In NCCL 2.20, polling does not end the call; any other use of the communicator does. Until then, NCCL
  // refuses to make a blocking communicator on this thread.
  int size = 0;
  require(nccl_.ncclCommCount(comm, &size), step);
}

ncclComm_t Session::admit(ncclComm_t comm, bool owned) {
  const std::scoped_lock lock(mutex_);
  if (comm != nullptr && std::ranges::count(members_, comm, &Member::comm) == 0)
    members_.push_back({comm, owned});
  return comm;
}

ncclUniqueId Session::create_id() {
  ncclUniqueId id{};
  require(nccl_.ncclGetUniqueId(&id), "connecting");
  return id;
}

ncclComm_t Session::create(const ncclUniqueId& id, int rank, int size) {
  const cuda::ContextScope scope(context_);
  const Watchdog::Call call(*watchdog_, "connecting");
  ncclConfig_t config = nonblocking_config();
  ncclComm_t comm = nullptr;
  const ncclResult_t result = nccl_.ncclCommInitRankConfig(&comm, size, id, rank, &config);
  settle(admit(comm, true), result == ncclSuccess ? ncclInProgress : result, "connecting");
  return comm;
}

ncclComm_t Session::split(ncclComm_t parent, int color, int key, std::string_view step) {
  const cuda::ContextScope scope(context_);
  const Watchdog::Call call(*watchdog_, step);
  ncclConfig_t config = nonblocking_config();
  ncclComm_t& child = split_results_->emplace_back(nullptr);
  require(nccl_.ncclCommSplit(parent, color, key, &child, &config), step);
  settle(parent, ncclInProgress, step);
  if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
  while (std::atomic_ref(child).load() == nullptr) settle(parent, ncclInProgress, step);
  settle(admit(child, true), ncclInProgress, step);
  return child;
}

ncclComm_t Session::borrow(ncclComm_t comm) {
  const Watchdog::Call call(*watchdog_, "connecting");
  settle(admit(comm, false), ncclInProgress, "connecting");
  return comm;
}

// An event that is recorded during capture cannot be polled.
void Session::watch(const CommunicationSite& site) {
  if (!device_.impl().is_capturing(site.stream)) return watchdog_->watch(site);
  captured_step_.assign("a CUDA graph, last captured with ").append(site.step);
}

void Session::synchronize(Stream stream) {
  check();
  if (!captured_step_.empty() && !device_.impl().is_capturing(stream))
    watchdog_->watch({captured_step_, stream});
  device_.synchronize(stream);
  watchdog_->look_now();
  check();
}

std::string Session::run_on_host_data(ncclComm_t comm, std::string_view source, size_t target_bytes,
                                      std::string_view step, const HostOperation& operation) {
  const cuda::ContextScope scope(context_);
  const cuda::BesideCapture beside(context_.driver);
  Stream stream = private_stream_.get();
  const std::shared_ptr<void> memory(
      device_.allocate(target_bytes + source.size(), stream), [&](void* block) {
        context_.driver.MemFreeAsync.unchecked(reinterpret_cast<CUdeviceptr>(block),
                                               static_cast<CUstream>(stream));
      });
  void* input = static_cast<char*>(memory.get()) + target_bytes;
  device_.copy_from_host(input, source.data(), source.size(), stream);
  enqueue(comm, {step, stream},
          [&] { return operation(input, memory.get(), static_cast<cudaStream_t>(stream)); });
  std::string target(target_bytes, '\0');
  // A copy to pageable memory would wait inside the driver, where it can hold up the watchdog's calls.
  device_.synchronize(stream);
  watchdog_->look_now();
  check();
  device_.copy_to_host(target.data(), memory.get(), target_bytes, stream);
  return target;
}

std::optional<std::string> Session::find_error() {
  const std::scoped_lock lock(mutex_);
  for (const Member& member : members_) {
    if (!member.owned) continue;  // its owner may be using it on another thread
    ncclResult_t state = ncclSuccess;
    nccl_.ncclCommGetAsyncError(member.comm, &state);
    if (state != ncclSuccess && state != ncclInProgress) return "NCCL failed: " + nccl_.describe(state);
  }
  return std::nullopt;
}

// A thread for each, since stopping one communicator may wait for a kernel of another. A group would not do:
// NCCL 2.20 aborts its members in turn, and a revoke may not mix blocking with nonblocking ones.
void Session::stop_work() {
  std::vector<std::pair<std::future<void>, std::thread>> stops;
  std::unique_lock lock(mutex_);
  for (const Member& member : std::exchange(members_, {})) {
    std::packaged_task<void()> stop([member, context = context_, still_written = split_results_] {
      const Library& nccl = Library::get();
      context.driver.CtxPushCurrent.unchecked(context.handle);  // the thread ends here
      member.owned || nccl.revoke == nullptr ? nccl.ncclCommAbort(member.comm) : nccl.revoke(member.comm, 0);
    });
    std::future<void> stopped = stop.get_future();
    stops.emplace_back(std::move(stopped), std::thread(std::move(stop)));
  }
  lock.unlock();
  // An abort frees the streams at once, but returns only when no CUDA graph holds the communicator.
  const auto deadline = std::chrono::steady_clock::now() + std::clamp(timeout_, Seconds(2), Seconds(30));
  for (auto& [stopped, thread] : stops) {
    if (stopped.wait_until(deadline) == std::future_status::ready) {
      thread.join();
      continue;
    }
    thread.detach();
    std::fputs("meshfuse: NCCL has not freed a communicator. Destroy CUDA graphs before their communicator\n",
               stderr);
  }
}

}  // namespace meshfuse::nccl
