#include "schedule/schedule_printer.h"

#include <fmt/format.h>

#include "ir/printer.h"

namespace meshfuse {

std::string tensor_domains_text(const Segmentation& segmentation, const Bindings& call) {
  std::string text;
  for (ir::TensorId id = 0; id < segmentation.graph.size(); ++id) {
    if (segmentation.graph[id].is_number) continue;
    const bool placed = segmentation.memory.contains(id);
    text += ir::tensor_text(segmentation.graph, id,
                            placed ? segmentation.memory[id].allocation : ir::Allocation{}, call);
  }
  return text;
}

std::string loop_domains_text(const KernelProblem& problem, const KernelSchedule& schedule,
                              const Bindings& call) {
  const Member& reference = *problem.reference;
  std::string text =
      fmt::format("  the first axes are the local dims [{}] of {}{}\n", fmt::join(reference.order, ", "),
                  reference.reduces() ? "the operand of " : "", problem.graph.label(reference.tensor));
  for (const Stage& stage : schedule.stages) {
    text += fmt::format("  stage: {}\n{}", stage.purpose,
                        ir::loop_domain_text(schedule.domain, stage.loops, problem.reduced, call));
  }
  return text;
}

}  // namespace meshfuse
