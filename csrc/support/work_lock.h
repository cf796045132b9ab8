#pragma once

#include <atomic>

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
  std::atomic<int> process_ = 0;  ///< that holds it. In a child this names the parent, which counts as free.
  std::atomic<int> thread_ = 0;
};

}  // namespace meshfuse
