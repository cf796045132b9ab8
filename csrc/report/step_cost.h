#pragma once

#include "compile/call_plan.h"
#include "meshfuse/plan_description.h"

// What a step moves and computes, and the time that this is predicted to take.
namespace meshfuse::report {

using Traffic = lower::MemoryAccesses::Traffic;

/// Loads and stores of this device's memory. A buffer may have several entries.
std::vector<Traffic> traffic_of(const compile::CallPlan& call, host::StepId id, const Bindings& bound);

double flops_of(const compile::CallPlan& call, host::StepId id);

/// For a step whose description has its tensors and flops.
double estimate_seconds(const compile::CallPlan& call, const StepDescription& step, const LinkModel& links);

}  // namespace meshfuse::report
