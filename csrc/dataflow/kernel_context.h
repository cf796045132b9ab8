#pragma once

#include "dataflow/kernel_problem.h"
#include "support/target.h"

namespace meshfuse::dataflow {

/// All that a choice about one kernel may depend on.
struct KernelContext {
  const KernelProblem& problem;
  const Target& target;
  Guards& guards;
};

}  // namespace meshfuse::dataflow
