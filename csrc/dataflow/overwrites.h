#pragma once

#include <optional>
#include <vector>

#include "dataflow/kernel_problem.h"

namespace meshfuse::dataflow {

/// Whether a kernel can write a result over the buffer `old`. Each load of that buffer must be one of
///   - an element that the same thread goes on to store, or likewise a result of its row, as a running mean
///   is;
///   - one for each row, from anywhere in that row, as a loss picks the logit of its label. The threads of
///   the
///     row own all of it, so the load only has to come before they store.
/// Gives the loads of the second kind, or nothing if some load is of neither.
std::optional<std::vector<ValueId>> loads_before_overwriting(const KernelProblem& problem,
                                                             ir::TensorId result, BufferId old);

/// The same for all of a kernel's results, which must allow it.
std::vector<ValueId> loads_before_overwriting(const KernelProblem& problem);

}  // namespace meshfuse::dataflow
