#pragma once

#include "host/program.h"
#include "support/target.h"
#include "symbolic/guards.h"

// The passes over a host program, in the order that they run.
namespace meshfuse::host {

/// Turns each ring into a copy for each peer, and its matmuls into one for each member's rows.
Program cut_rings(Program program, Guards& guards);

/// Sends an in-place output through workspace, and a last copy, if a step would write it while its old value
/// is still to be read. Drops the kernels that would copy an input onto itself.
Program protect_overwritten_inputs(Program program);

struct KernelOptions {
  Target target;
  int variant = 0;                      ///< as in SchedulingContext
  bool keep_intermediate_text = false;  ///< for the dumps of domains and kernel IR
  bool will_batch = false;  ///< so a kernel may be left a twin, for `batch_kernels` to complete if need be
};

/// Schedules, lowers and writes each kernel, and drops the regions that it turns out not to touch.
Program generate_kernels(Program program, const KernelOptions& options, Guards& guards);

/// Moves the collectives and copies to a stream of their own, and adds the waits between the two. A program
/// in which no collective would run beside any compute is left on the caller's stream, which spares it the
/// events.
Program assign_streams(Program program);

/// Has independent kernels share launches. No kernel moves past a matmul, a collective or a wait for one.
Program batch_kernels(Program program, const KernelOptions& options, Guards& guards);

/// Gives each buffer the steps between which it may be in use, on any stream. A call then packs the workspace
/// by those.
Program plan_memory(Program program);

/// Finds the buffers that a kernel could write over one that it is the last to read. It changes no kernel, so
/// each run may decide whether it does.
Program find_replacements(Program program, const Guards& guards);

/// Throws InternalError, naming the pass, unless regions lie in their buffers and cover what kernels touch,
/// nothing is read before it is written or after it is released, no input is written, every output is, and
/// steps that conflict are ordered. Sizes are those of the call at hand.
void verify(const Program& program, const Guards& guards, std::string_view made_by);

}  // namespace meshfuse::host
