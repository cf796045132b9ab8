#include "support/work_lock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

#include "support/check.h"
#include "support/interrupt.h"

// It sleeps on a futex, since a condition variable counts its waiters, and a forked child has lost those.
namespace meshfuse {

void WorkLock::lock() {
  while (true) {
    const int process = getpid();
    int holder = process_;
    if (holder != process) {
      if (process_.compare_exchange_strong(holder, process)) break;
      continue;
    }
    if (thread_ == gettid()) {
      fail("a signal handler cannot plan or compile what the call that it interrupted is working on");
    }
    const timespec timeout{0, std::chrono::nanoseconds(kLongestSleep).count()};
    syscall(SYS_futex, &process_, FUTEX_WAIT_PRIVATE, holder, &timeout);
    check_interrupt();
  }
  thread_ = gettid();
}

void WorkLock::unlock() {
  thread_ = 0;
  process_ = 0;
  syscall(SYS_futex, &process_, FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace meshfuse
