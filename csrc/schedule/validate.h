#pragma once

#include "schedule/kernel_schedule.h"

namespace meshfuse::schedule {

/// Throws InternalError unless lowering can take the schedule at its word: each stage's loops are well formed
/// and cover its work, each store and reduction has its stage, stagings are filled before they are used, and
/// a reduction has a scope for each launch dim that it is spread over.
void validate(const dataflow::KernelProblem& problem, const KernelSchedule& schedule);

}  // namespace meshfuse::schedule
