#pragma once

#include "meshfuse/plan_description.h"
#include "runtime/call_plan.h"

namespace meshfuse {

PlanDescription describe_call(const Program& program, const CallPlan& call, int rank, std::string arch,
                              const LinkModel& links);

/// Adds what the emulator counted, by step.
void add_counts(const CallPlan& call, std::span<const KernelCounts> counts, PlanDescription& description);

/// Refuses rates that are not positive, and negative latencies.
void check_link_model(const LinkModel& links);

}  // namespace meshfuse
