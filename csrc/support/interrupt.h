#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <vector>

#include "meshfuse/interrupt.h"

namespace meshfuse {

/// The longest that a wait should sleep between calls of `check_interrupt`.
inline constexpr std::chrono::milliseconds kLongestSleep{100};

/// Threads that work for the current one, and are interrupted when it gives up.
class HelperThreads {
 public:
  HelperThreads() = default;
  /// Makes `check_interrupt` throw on those that still run, and waits for them.
  ~HelperThreads();
  HelperThreads(const HelperThreads&) = delete;
  HelperThreads& operator=(const HelperThreads&) = delete;

  void start(std::function<void()> work);
  /// Waits for them all, and rethrows what one threw. The wait can be interrupted.
  void join();

 private:
  std::atomic<bool> dismissed_ = false;
  std::vector<std::future<void>> results_;
};

}  // namespace meshfuse
