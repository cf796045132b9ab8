#pragma once

#include "runtime/call_plan.h"
#include "runtime/dumps.h"

// The text of each dump, by the stage that it shows.
namespace meshfuse {

void dump_program(const Dumps& dumps, const ir::Graph& program);
void dump_plan(const Dumps& dumps, const ReusablePlan& reusable, const Target& target);
void dump_call(const Dumps& dumps, const CallPlan& call);

}  // namespace meshfuse
