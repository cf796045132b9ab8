#pragma once

#include <functional>
#include <thread>

#include "meshfuse/interrupt.h"

namespace meshfuse {

/// While it lives, interrupts the calls of the thread that made it whenever `when` holds, as Ctrl-C does
/// those of Python's main thread.
class ScopedInterruption {
 public:
  explicit ScopedInterruption(std::function<bool()> when = [] { return true; }) {
    condition() = std::move(when);
    // A thread checks only now and then; after this its next check is due.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    set_interrupt_check([] {
      if (condition() && condition()()) throw Interrupted();
    });
  }
  ~ScopedInterruption() {
    set_interrupt_check(nullptr);
    condition() = nullptr;
  }
  ScopedInterruption(const ScopedInterruption&) = delete;
  ScopedInterruption& operator=(const ScopedInterruption&) = delete;

 private:
  static std::function<bool()>& condition() {
    thread_local std::function<bool()> when;
    return when;
  }
};

}  // namespace meshfuse
