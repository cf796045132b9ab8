#pragma once

#include "bindings.h"
#include "meshfuse/interrupt.h"

// Ctrl-C and other signals during a call into the library.
namespace meshfuse::python {

/// Has the library run Python's signal handlers during long calls, and raise what they raise.
void handle_signals_during_calls();

/// Calls Python code for the library. A KeyboardInterrupt or SystemExit from it interrupts the library's
/// call, where another exception only makes it fail.
template <class Callback>
void call_back(const Callback& callback) {
  try {
    callback();
  } catch (const nb::python_error& error) {
    const nb::gil_scoped_acquire gil;
    if (!error.matches(PyExc_KeyboardInterrupt) && !error.matches(PyExc_SystemExit)) throw;
    throw Interrupted(std::current_exception());
  }
}

}  // namespace meshfuse::python
