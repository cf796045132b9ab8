#pragma once

#include <atomic>
#include <list>
#include <map>
#include <set>

#include "compile/reusable_plan.h"
#include "device/device.h"
#include "support/fork.h"

namespace meshfuse {

/// Brings an index out of range from the kernel that met it to the thread that ran that kernel.
///
/// Each thread's kernels get a flag of that thread's own, which its next run or `synchronize` looks at. So
/// that no error is lost, `synchronize` also raises those of threads that have ended, and on a thread that
/// only waits for the work of others, those of any thread.
class IndexErrors {
 public:
  /// Remembers the result of `flag_of_this_thread`, so that a warm call takes no lock.
  struct LastLookup {
    std::uint64_t thread = 0;
    const ErrorFlag* flag = nullptr;
  };

  IndexErrors(DeviceImpl& device, int rank) : device_(device), rank_(rank) {}

  /// Learns what to say about the plan's steps, which may fail long after the plan has been evicted.
  void add_plan(const compile::ReusablePlan& reusable);
  /// Whether any plan so far checks an index.
  bool are_possible() const { return are_possible_; }

  const ErrorFlag& flag_of_this_thread(LastLookup& last);
  /// Throws if a kernel has set the flag since the last look.
  void raise(const ErrorFlag& flag) {
    if (const int value = flag.take(); value != 0) refuse(value - 1);
  }
  void raise_after_synchronizing();

 private:
  struct ThreadFlag {
    ErrorFlag flag;
    std::uint64_t thread = 0;
    std::weak_ptr<void> thread_lives;
  };

  ThreadFlag& unused_flag();
  /// 0 if there is no error for this thread.
  int take_after_synchronizing();
  [[noreturn]] void refuse(int step_id);

  DeviceImpl& device_;
  int rank_;
  std::atomic<bool> are_possible_ = false;
  ForkSafeMutex mutex_;
  std::list<ThreadFlag> flags_;                    ///< in the order that their threads came
  int unclaimed_ = 0;                              ///< the value of a flag that has passed to another thread
  std::map<int, std::set<std::string>> messages_;  ///< by step id, on which plans may differ
};

}  // namespace meshfuse
