#pragma once

#include "compile/plan.h"

namespace meshfuse::compile {

/// "kernel", "matmul", or the name of the communication.
std::string_view kind_of(const Plan& plan, const PlanStep& step);

struct BufferUse {
  dataflow::BufferId buffer = 0;
  bool written = false;
};
std::vector<BufferUse> buffers_used_by(const PlanStep& step);

/// Such as "step 3 (all_gather of y)".
std::string step_label(const Plan& plan, const PlanStep& step);

/// Each with its position in `plan.steps`.
std::vector<std::pair<int, const codegen::GeneratedKernel*>> kernels_of(const Plan& plan);

}  // namespace meshfuse::compile
