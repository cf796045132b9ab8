#include "signals.h"

#include <unistd.h>

namespace meshfuse::python {
namespace {

void run_signal_handlers() {
  // Python runs handlers on the main thread alone. The calls that keep the GIL are short, and may be in the
  // middle of changing a Fusion that a handler could see.
  if (gettid() != getpid() || PyGILState_Check() != 0) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw Interrupted(std::make_exception_ptr(nb::python_error()));
}

void raise_cause(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted& interruption) {
    if (!interruption.cause()) {
      PyErr_SetNone(PyExc_KeyboardInterrupt);  // on a rank's thread, because the main one was interrupted
      return;
    }
    try {
      std::rethrow_exception(interruption.cause());
    } catch (nb::python_error& error) {
      error.restore();
    }
  }
}

}  // namespace

void handle_signals_during_calls() {
  nb::register_exception_translator(raise_cause);
  set_interrupt_check(run_signal_handlers);
  Py_AtExit([] { set_interrupt_check(nullptr); });  // a program that embeds Python may go on using meshfuse
}

}  // namespace meshfuse::python
