#include "support/work_lock.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

#include "support/check.h"
#include "support/interrupt.h"
#include "support/thread_number.h"

// It sleeps on a futex, since a condition variable counts its waiters, and a forked child has lost those.
namespace meshfuse {
namespace {

constexpr int kHasWaiters = 1;

std::atomic<int> held_in_this_process = 2;
[[maybe_unused]] const int kChildHandlerAdded =
    pthread_atfork(nullptr, nullptr, [] { held_in_this_process += 2; });

}  // namespace

void WorkLock::lock() {
  int waiters = 0;
  while (true) {
    const int held = held_in_this_process;
    int state = state_;
    if ((state & ~kHasWaiters) != held) {
      if (state_.compare_exchange_strong(state, held | waiters)) break;
      continue;
    }
    if (thread_ == this_thread_number()) {
      fail("a signal handler cannot plan or compile what the call that it interrupted is working on");
    }
    if (!state_.compare_exchange_strong(state, held | kHasWaiters)) continue;
    const timespec timeout{0, std::chrono::nanoseconds(kLongestSleep).count()};
    syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, held | kHasWaiters, &timeout);
    waiters = kHasWaiters;  // `unlock` wakes only one, which must pass that on
    check_interrupt();
  }
  thread_ = this_thread_number();
}

void WorkLock::unlock() {
  thread_ = 0;
  if ((state_.exchange(0) & kHasWaiters) != 0) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace meshfuse
