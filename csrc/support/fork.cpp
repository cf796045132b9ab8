#include "support/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace meshfuse {
namespace {

// None of these needs a constructor to run, so other statics may use them in any order.
constinit std::mutex mutex_list_guard;
constinit ForkSafeMutex* first_mutex = nullptr;
constinit std::mutex delay_entrance;
constinit std::atomic<int> delaying_threads = 0;
thread_local int delay_depth = 0;

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

}  // namespace

class ForkHandlers {
 public:
  /// Other threads nest these locks in orders that are not known here. So when one stays taken, its holder
  /// may be waiting for us: let go of everything, and start again.
  static void take_all_locks() {
    while (true) {
      delay_entrance.lock();
      while (delaying_threads > (delay_depth > 0 ? 1 : 0)) pause_briefly();
      mutex_list_guard.lock();
      ForkSafeMutex* next = first_mutex;
      while (next != nullptr && take_soon(*next)) next = next->next_;
      if (next == nullptr) return;
      release_locks_before(next);
      pause_briefly();
    }
  }
  static void release_all_locks() { release_locks_before(nullptr); }

 private:
  static bool take_soon(ForkSafeMutex& mutex) {
    for (int attempt = 0; attempt < 50; ++attempt) {
      if (mutex.try_lock()) return true;
      pause_briefly();
    }
    return false;
  }
  static void release_locks_before(const ForkSafeMutex* end) {
    for (ForkSafeMutex* mutex = first_mutex; mutex != end; mutex = mutex->next_) mutex->unlock();
    mutex_list_guard.unlock();
    delay_entrance.unlock();
  }
};

[[maybe_unused]] const int kForkHandlersAdded = pthread_atfork(
    ForkHandlers::take_all_locks, ForkHandlers::release_all_locks, ForkHandlers::release_all_locks);

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(mutex_list_guard);
  next_ = first_mutex;  // NOLINT(cppcoreguidelines-prefer-member-initializer): it needs the lock
  if (next_ != nullptr) next_->previous_ = this;
  first_mutex = this;
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(mutex_list_guard);
  (previous_ != nullptr ? previous_->next_ : first_mutex) = next_;
  if (next_ != nullptr) next_->previous_ = previous_;
}

ForkDelay::ForkDelay() {
  if (delay_depth++ > 0) return;
  const std::scoped_lock lock(delay_entrance);
  ++delaying_threads;
}

ForkDelay::~ForkDelay() {
  if (--delay_depth == 0) --delaying_threads;
}

bool ForkDelay::held_by_this_thread() { return delay_depth > 0; }

}  // namespace meshfuse
