#pragma once

#include <optional>
#include <vector>

#include "dataflow/kernel_problem.h"

namespace meshfuse::dataflow {

/// Whether a kernel can write a result over the buffer `old`. Each load of that buffer must be one of
///   - an element that the same thread goes on to store;
///   - a result of a row that the same thread goes on to store, as a running mean is;
///   - one element for each row, from anywhere in that row, as a loss picks the logit of its label. The
///     row's threads own all of it, so the load only has to come before they store.
/// Gives the loads of the last kind, or nothing if some load is of none.
std::optional<std::vector<ValueId>> loads_before_overwriting(const KernelProblem& problem,
                                                             ir::TensorId result, BufferId old);

/// The same for all of a kernel's results, which must allow it.
std::vector<ValueId> loads_before_overwriting(const KernelProblem& problem);

}  // namespace meshfuse::dataflow
