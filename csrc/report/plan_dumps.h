#pragma once

#include "compile/plan_cache.h"
#include "report/dumps.h"

namespace meshfuse::report {

/// Writes the dumps that the environment asks one rank for, starting with those of the program itself.
class PlanDumps final : public compile::PlanObserver {
 public:
  PlanDumps(const ir::Graph& program, int rank);

  const Dumps& dumps() const { return dumps_; }
  bool wants_intermediate_text() const override;
  void saw_plan(const compile::ReusablePlan& reusable, const Target& target) const override;
  void saw_call(const compile::CallPlan& call) const override;

 private:
  Dumps dumps_;
};

}  // namespace meshfuse::report
