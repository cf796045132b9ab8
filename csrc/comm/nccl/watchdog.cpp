#include "comm/nccl/watchdog.h"

#include <fmt/core.h>

#include <cstdio>

namespace meshfuse::nccl {
namespace {

constexpr size_t kMostWatched = 256;
constexpr std::chrono::milliseconds kPollPeriod{20};
constexpr std::chrono::seconds kTimeToReturn{1};

}  // namespace

void Watchdog::Timed::start(std::string_view name) {
  step[name.copy(step.data(), step.size() - 1)] = '\0';
  since = Clock::now();
}

Watchdog::Watchdog(Device device, int rank, Seconds timeout, Hooks hooks)
    : device_(std::move(device)),
      rank_(rank),
      timeout_(timeout),
      hooks_(std::move(hooks)),
      ring_(kMostWatched) {
  for (Watched& watched : ring_) watched.event = device_.impl().create_event(/*timed=*/false);
  thread_ = std::thread(&Watchdog::run, this);
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

Watchdog::Call::Call(Watchdog& watchdog, std::string_view step) : watchdog_(watchdog) {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.failure_.check();
  watchdog_.call_.emplace(Timed{}).start(step);
}

Watchdog::Call::~Call() {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.call_.reset();
  if (watchdog_.failure_.happened()) watchdog_.changed_.notify_all();
}

void Watchdog::watch(const CommunicationSite& site) {
  std::unique_lock lock(mutex_);
  // When the host is far ahead, the newest entry stands for all the steps from its own on.
  const bool full = pending_ == ring_.size();
  if (full) --pending_;
  Watched& entry = ring_[(oldest_ + pending_) % ring_.size()];
  if (!full) entry.start(site.step);
  lock.unlock();  // behind a hung step, the stream's queue fills up and recording blocks
  entry.event->record(site.stream);
  lock.lock();
  ++pending_;
}

void Watchdog::look_now() {
  const std::scoped_lock lock(mutex_);
  if (!failure_.happened()) poll();
}

void Watchdog::drain() {
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  changed_.wait(lock, [&] { return pending_ == 0 || failure_.happened(); });
}

void Watchdog::report(std::string_view step, std::string_view problem) {
  failure_.set(fmt::format("rank {}, {}: {}", rank_, step, problem));
  changed_.notify_all();
}

void Watchdog::poll() {
  const Timed* awaited = nullptr;
  std::optional<std::string> problem;
  try {
    while (pending_ > 0 && ring_[oldest_].event->reached()) {
      oldest_ = (oldest_ + 1) % ring_.size();
      ring_[oldest_].since = Clock::now();
      if (--pending_ == 0) changed_.notify_all();
    }
    problem = hooks_.find_error(call_.has_value());
  } catch (const Error& error) {
    problem = error.what();
  }
  if (call_) awaited = &*call_;
  if (pending_ > 0 && (awaited == nullptr || ring_[oldest_].since < awaited->since))
    awaited = &ring_[oldest_];
  if (!problem && awaited != nullptr && Clock::now() - awaited->since > timeout_) {
    problem =
        fmt::format("timed out after {} s waiting for the other ranks (MESHFUSE_TIMEOUT sets the limit)",
                    timeout_.count());
  }
  if (!problem) return;
  const char* step = awaited != nullptr ? awaited->step.data() : "between steps";
  // The stream is about to go on with wrong data, perhaps under a caller who never asks.
  if (pending_ > 0)
    std::fputs(fmt::format("meshfuse: rank {}, {}: {}\n", rank_, step, *problem).c_str(), stderr);
  report(step, *problem);
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  while (!stopping_ && !failure_.happened()) {
    poll();
    if (!failure_.happened()) changed_.wait_for(lock, kPollPeriod);
  }
  if (!failure_.happened()) return;
  changed_.notify_all();
  // Stopping frees the communicators, so a thread that is inside NCCL should be out first.
  const auto call_returns = [&] { return changed_.wait_for(lock, kTimeToReturn, [&] { return !call_; }); };
  if (!call_returns()) {
    lock.unlock();
    hooks_.interrupt_call();
    lock.lock();
    call_returns();
  }
  lock.unlock();
  hooks_.stop_work();
}

}  // namespace meshfuse::nccl
