#include "comm/nccl/session.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>
#include <future>
#include <utility>

#include "device/cuda/cuda_device.h"
#include "meshfuse/interrupt.h"
#include "support/check.h"

namespace meshfuse::nccl {
namespace {

ncclConfig_t config_with(bool blocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking ? 1 : 0;
  return config;
}

/// How long NCCL gets to carry out a revoke or an abort.
Seconds time_to_stop(Seconds timeout) { return std::clamp(timeout, Seconds(2), Seconds(30)); }

}  // namespace

Session::Session(const Device& device, int rank, Seconds timeout)
    : device_(device),
      context_(device.ordinal()),
      rank_(rank),
      timeout_(timeout),
      private_stream_(device.create_stream()) {
  // Between ranks of one process, older versions store straight into the receiver's buffer. No step can
  // reach a rank before it has its session, so the later of two is in time to open both GPUs.
  if (nccl_.version < NCCL_VERSION(2, 24, 0)) share_memory_in_process(device.impl());
  captured_step_.reserve(256);
  watchdog_.emplace(
      device, rank, timeout,
      Watchdog::Hooks{.find_error = [this](bool during_call) { return find_error(during_call); },
                      .interrupt_call = [this] { interrupt_call(); },
                      .stop_work = [this] { stop_work(); }});
}

Session::~Session() {
  watchdog_->drain();
  // The other ranks may never join a rank that is leaving by an exception.
  const bool orderly = std::uncaught_exceptions() == 0 && !watchdog_->failure().happened();
  watchdog_.reset();  // after a failure, that leaves no members
  std::erase_if(members_, [](const Member& member) { return member.kind == Kind::Borrowed; });
  orderly ? disconnect() : stop_work();
}

void Session::require(ncclResult_t result, std::string_view step) {
  if (result != ncclSuccess && result != ncclInProgress)
    watchdog_->report(step, "NCCL failed: " + nccl_.describe(result));
  check();
}

void Session::abort_if_interrupted(std::string_view step) {
  try {
    check_interrupt();
  } catch (const Interrupted& interruption) {
    watchdog_->report(step, interruption.what());  // the other ranks are somewhere in this step
    throw;
  }
}

// The driver's own wait cannot be interrupted. It also spins, so polling first adds next to nothing.
void Session::wait_for(Stream stream, std::string_view step) {
  if (!device_.impl().is_capturing(stream)) {
    const std::unique_ptr<Event> end = device_.impl().create_event(/*timed=*/false);
    for (end->record(stream); !end->reached(); std::this_thread::yield()) abort_if_interrupted(step);
  }
  device_.synchronize(stream);
  watchdog_->look_now();
  check();
}

void Session::settle(ncclComm_t comm, ncclResult_t result, std::string_view step) {
  for (require(result, step); result == ncclInProgress; require(result, step)) {
    abort_if_interrupted(step);
    std::this_thread::yield();
    require(nccl_.ncclCommGetAsyncError(comm, &result), step);
  }
  // In NCCL 2.20, polling does not end the call; any other use of the communicator does. Until then, NCCL
  // refuses to make a blocking communicator on this thread.
  int size = 0;
  require(nccl_.ncclCommCount(comm, &size), step);
}

ncclComm_t Session::admit(ncclComm_t comm, Kind kind) {
  const std::scoped_lock lock(mutex_);
  if (comm != nullptr && std::ranges::count(members_, comm, &Member::comm) == 0)
    members_.push_back({comm, kind});
  return comm;
}

ncclUniqueId Session::create_id() {
  ncclUniqueId id{};
  require(nccl_.ncclGetUniqueId(&id), "connecting");
  return id;
}

ncclComm_t Session::create(const ncclUniqueId& id, int size) {
  const cuda::ContextScope scope(context_);
  const Watchdog::Call call(*watchdog_, "connecting");
  ncclConfig_t config = config_with(/*blocking=*/false);
  ncclComm_t comm = nullptr;
  const ncclResult_t result = nccl_.ncclCommInitRankConfig(&comm, size, id, rank_, &config);
  settle(admit(comm, Kind::Root), result == ncclSuccess ? ncclInProgress : result, "connecting");
  return comm;
}

ncclComm_t Session::split(ncclComm_t parent, int color, int key, std::string_view step) {
  const cuda::ContextScope scope(context_);
  const Watchdog::Call call(*watchdog_, step);
  ncclConfig_t config = config_with(/*blocking=*/true);
  ncclComm_t& child = split_results_->emplace_back(nullptr);
  require(nccl_.ncclCommSplit(parent, color, key, &child, &config), step);
  settle(parent, ncclInProgress, step);
  if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
  while (std::atomic_ref(child).load() == nullptr) settle(parent, ncclInProgress, step);
  settle(admit(child, Kind::Child), ncclInProgress, step);
  return child;
}

ncclComm_t Session::borrow(ncclComm_t comm) {
  const Watchdog::Call call(*watchdog_, "connecting");
  settle(admit(comm, Kind::Borrowed), ncclInProgress, "connecting");
  return comm;
}

bool Session::has_borrowed(ncclComm_t comm) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(
      members_, [&](const Member& member) { return member.comm == comm && member.kind == Kind::Borrowed; });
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
  wait_for(stream, "synchronizing");
}

std::string Session::run_on_host_data(ncclComm_t comm, std::string_view source, size_t target_bytes,
                                      std::string_view step, const HostOperation& operation) {
  const cuda::ContextScope scope(context_);
  const cuda::BesideCapture beside(context_.driver);
  Stream stream = private_stream_.get();
  const std::shared_ptr<void> memory(
      device_.allocate(target_bytes + source.size(), stream), [&](void* block) {
        context_.driver.MemFreeAsync.unchecked(cuda::as_address(block), cuda::as_stream(stream));
      });
  void* input = static_cast<char*>(memory.get()) + target_bytes;
  device_.copy_from_host(input, source.data(), source.size(), stream);
  enqueue({&comm, 1}, {step, stream},
          [&] { return operation(input, memory.get(), static_cast<cudaStream_t>(stream)); });
  std::string target(target_bytes, '\0');
  wait_for(stream, step);
  device_.copy_to_host(target.data(), memory.get(), target_bytes, stream);
  return target;
}

std::optional<std::string> Session::find_error(bool during_call) {
  const std::scoped_lock lock(mutex_);
  for (const Member& member : members_) {
    // Polling a nonblocking communicator joins its background thread, which its user may be doing too.
    if (member.kind == Kind::Borrowed || (member.kind == Kind::Root && during_call)) continue;
    ncclResult_t state = ncclSuccess;
    nccl_.ncclCommGetAsyncError(member.comm, &state);
    if (state != ncclSuccess && state != ncclInProgress) return "NCCL failed: " + nccl_.describe(state);
  }
  return std::nullopt;
}

// The call may be waiting for any communicator's kernel. The root is left out, since no call blocks on it.
void Session::interrupt_call() {
  if (nccl_.revoke == nullptr) return;
  std::vector<std::function<void()>> revokes;
  std::unique_lock lock(mutex_);
  for (const Member& member : members_) {
    if (member.kind != Kind::Root) revokes.emplace_back([member] { Library::get().revoke(member.comm, 0); });
  }
  lock.unlock();
  run_together(std::move(revokes), time_to_stop(timeout_));
}

// A thread for each, since stopping one communicator may wait for a kernel of another. A group would not do:
// NCCL 2.20 aborts its members in turn, and a revoke may not mix blocking with nonblocking ones.
void Session::stop_work() {
  std::vector<std::function<void()>> stops;
  std::unique_lock lock(mutex_);
  for (const Member& member : std::exchange(members_, {})) {
    stops.emplace_back([member, still_written = split_results_] {
      const Library& nccl = Library::get();
      const bool caller_frees_it = member.kind == Kind::Borrowed && nccl.revoke != nullptr;
      caller_frees_it ? nccl.revoke(member.comm, 0) : nccl.ncclCommAbort(member.comm);
    });
  }
  lock.unlock();
  // An abort frees the streams at once, but returns only when no CUDA graph holds the communicator.
  if (run_together(std::move(stops), time_to_stop(timeout_))) return;
  std::fputs("meshfuse: NCCL has not freed a communicator. Destroy CUDA graphs before their communicator\n",
             stderr);
}

// Finalizing blocks, and nothing interrupts it: NCCL refuses a revoke, and an abort would free the
// communicator under the call. All steps have ended by now, so a late one is left to finish by itself.
void Session::disconnect() {
  const auto release_all = [rank = rank_, newest_first = std::vector(members_.rbegin(), members_.rend())] {
    const Library& nccl = Library::get();
    ncclResult_t result = ncclSuccess;
    for (const Member& member : newest_first) {
      if (result == ncclSuccess) result = nccl.ncclCommFinalize(member.comm);
      for (; result == ncclInProgress; std::this_thread::sleep_for(std::chrono::milliseconds(1)))
        nccl.ncclCommGetAsyncError(member.comm, &result);
      result == ncclSuccess ? nccl.ncclCommDestroy(member.comm) : nccl.ncclCommAbort(member.comm);
    }
    if (result == ncclSuccess) return;
    std::fprintf(stderr, "meshfuse: rank %d, disconnecting: NCCL failed: %s\n", rank,
                 nccl.describe(result).c_str());
  };
  if (run_together({release_all}, timeout_)) return;
  std::fprintf(stderr,
               "meshfuse: rank %d, disconnecting: timed out after %g s. Destroy CUDA graphs before their "
               "communicator, and the communicator on every rank\n",
               rank_, timeout_.count());
}

bool Session::run_together(std::vector<std::function<void()>> jobs, Seconds patience) const {
  std::vector<std::pair<std::future<void>, std::thread>> running;
  for (std::function<void()>& job : jobs) {
    std::packaged_task<void()> task([job = std::move(job), context = context_] {
      context.driver.CtxPushCurrent.unchecked(context.handle);  // never popped: the thread ends here
      job();
    });
    std::future<void> ended = task.get_future();
    running.emplace_back(std::move(ended), std::thread(std::move(task)));
  }
  const auto deadline = std::chrono::steady_clock::now() + patience;
  bool all_ended = true;
  for (auto& [ended, thread] : running) {
    all_ended = ended.wait_until(deadline) == std::future_status::ready && all_ended;
    all_ended ? thread.join() : thread.detach();
  }
  return all_ended;
}

}  // namespace meshfuse::nccl
