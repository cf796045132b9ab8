#include "schedule/schedule_printer.h"

#include <fmt/format.h>

#include <set>

#include "ir/printer.h"

namespace meshfuse {

std::string to_string(const KernelProblem& problem, const KernelSchedule& schedule) {
  std::string text;
  std::set<ir::TensorId> shown;
  for (const Store& store : problem.stores) {
    if (shown.insert(store.tensor).second)
      text += ir::tensor_text(problem.graph, store.tensor, problem.memory[store.tensor].allocation);
  }
  text += fmt::format("  root axes 0 to {} are the local dims [{}] of {}{}\n",
                      problem.domain.root_count() - 1, fmt::join(problem.reference->order, ", "),
                      problem.reference->reduces() ? "the operand of " : "",
                      problem.graph.label(problem.reference->tensor));
  for (const Stage& stage : schedule.stages) {
    text += fmt::format("  stage: {}\n{}", stage.purpose,
                        ir::loop_domain_text(schedule.domain, stage.loops, problem.reduced));
  }
  return text;
}

}  // namespace meshfuse
