#pragma once

#include "schedule/kernel_schedule.h"

namespace meshfuse::schedule {

/// Gives each reduction the rounds that the launch dims of its stages call for.
void give_scopes(const dataflow::KernelProblem& problem, KernelSchedule& schedule);

std::string_view name_of(dataflow::Scope scope);

}  // namespace meshfuse::schedule
