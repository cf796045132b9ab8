#include "support/interrupt.h"

#include <ctime>

#include "support/fork.h"

namespace meshfuse {
namespace {

std::atomic<void (*)()> application_check = nullptr;
thread_local const std::atomic<bool>* helper_dismissed = nullptr;
thread_local std::chrono::nanoseconds next_check{};

/// Several times cheaper to read than steady_clock, and right to a few milliseconds.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void set_interrupt_check(void (*check)()) { application_check = check; }

void check_interrupt() {
  if (helper_dismissed != nullptr && *helper_dismissed) throw Interrupted();
  const auto check = application_check.load();
  if (check == nullptr || coarse_time() < next_check) return;
  // Python's check waits for the interpreter's lock, which a thread that forks holds while it waits for us.
  if (ForkDelay::held_by_this_thread()) return;
  next_check = coarse_time() + kLongestSleep / 2;
  check();
}

HelperThreads::~HelperThreads() {
  dismissed_ = true;
  results_.clear();
}

void HelperThreads::start(std::function<void()> work) {
  results_.push_back(std::async(std::launch::async, [this, work = std::move(work)] {
    helper_dismissed = &dismissed_;
    work();
  }));
}

void HelperThreads::join() {
  for (std::future<void>& result : results_) {
    while (result.wait_for(kLongestSleep) != std::future_status::ready) check_interrupt();
    result.get();
  }
}

}  // namespace meshfuse
