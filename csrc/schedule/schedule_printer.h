#pragma once

#include <string>

#include "schedule/kernel_schedule.h"

namespace meshfuse {

/// For the `fusion_ir` dump: the tensors that a kernel stores, and the loop domain of each stage.
std::string to_string(const KernelProblem& problem, const KernelSchedule& schedule);

}  // namespace meshfuse
