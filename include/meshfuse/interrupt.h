#pragma once

#include <exception>
#include <utility>

#include "meshfuse/export.h"

namespace meshfuse {

/// Ends a call that the application no longer wants. It is no `Error`: nothing was wrong with the call.
class MESHFUSE_API Interrupted : public std::exception {
 public:
  Interrupted() = default;
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing): the cause is kept, to be thrown by whoever catches this
  explicit Interrupted(std::exception_ptr cause) : cause_(std::move(cause)) {}

  const char* what() const noexcept override { return "interrupted"; }
  /// The application's own exception, such as Python's KeyboardInterrupt; may be null.
  const std::exception_ptr& cause() const { return cause_; }

 private:
  std::exception_ptr cause_;
};

/// While a thread plans, compiles, emulates or waits for a rank, it calls `check` about every 0.1 s, and
/// `check` throws `Interrupted` to end that call. A process has one check; null removes it.
MESHFUSE_API void set_interrupt_check(void (*check)());

/// Throws `Interrupted` if this thread's call should end. It takes nanoseconds unless the check is due, so
/// any long loop may call it, such as the wait in a `HostTransport`.
MESHFUSE_API void check_interrupt();

}  // namespace meshfuse
