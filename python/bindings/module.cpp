#include "bindings.h"
#include "meshfuse/error.h"
#include "signals.h"

NB_MODULE(_core, m) {
  using namespace meshfuse::python;
  // Frameworks keep compiled functions, and so executors, until after the interpreter has gone.
  nb::set_leak_warnings(false);
  const nb::exception<meshfuse::Error> error(m, "Error", PyExc_RuntimeError);
  const nb::exception<meshfuse::InternalError> internal_error(m, "InternalError", PyExc_RuntimeError);
  handle_signals_during_calls();
  bind_fusion(m);
  bind_ops(m);
  bind_device(m);
  bind_reference(m);
  bind_external_ops(m);
  bind_program_text(m);
  bind_communicator(m);
  bind_piece(m);
  bind_link_model(m);
  bind_plan_description(m);
  bind_planner(m);
  bind_passes(m);
  bind_executor(m);
  bind_torch_calls(m);
  bind_profiling(m);
}
