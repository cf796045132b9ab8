#pragma once

#include <atomic>
#include <cstdint>

namespace meshfuse {

/// Lets one thread at a time do slow work, such as planning or compiling, that the others would only repeat.
///
/// A wait for it can be interrupted, and a forked child finds it free. The child also sees the data as the
/// holder had it at that moment, so the holder publishes its result under a ForkSafeMutex or a ForkDelay.
class WorkLock {
 public:
  void lock();
  void unlock();

 private:
  /// 0 if free; else it names the process that holds it, and its lowest bit says that a thread may be
  /// waiting. In a forked child it names the parent, which counts as free.
  std::atomic<int> state_ = 0;
  std::atomic<std::uint64_t> thread_ = 0;  ///< that holds it
};

}  // namespace meshfuse
