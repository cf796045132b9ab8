#pragma once

#include "compile/call_plan.h"
#include "meshfuse/plan_description.h"

namespace meshfuse::report {

PlanDescription describe_call(const compile::Program& program, const compile::CallPlan& call, int rank,
                              std::string arch, const LinkModel& links);

/// Adds what the emulator counted, by step.
void add_counts(const compile::CallPlan& call, std::span<const KernelCounts> counts,
                PlanDescription& description);

/// Refuses rates that are not positive, and negative latencies.
void check_link_model(const LinkModel& links);

}  // namespace meshfuse::report
