#include "schedule/schedule_printer.h"

#include <fmt/format.h>

#include "ir/printer.h"

namespace meshfuse::schedule {

std::string tensor_domains_text(const ir::Graph& graph, const dataflow::MemoryMap& memory,
                                const Bindings& call) {
  std::string text;
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    if (graph[id].is_number) continue;
    const bool placed = memory.contains(id);
    text += ir::tensor_text(graph, id, placed ? memory[id].allocation : layout::Allocation{}, call);
  }
  return text;
}

std::string loop_domains_text(const dataflow::KernelProblem& problem, const KernelSchedule& schedule,
                              const Bindings& call) {
  const dataflow::Member& reference = *problem.reference;
  std::string text =
      fmt::format("  the first axes are the local dims [{}] of {}{}\n", fmt::join(reference.order, ", "),
                  reference.reduces() ? "the operand of " : "", problem.graph.label(reference.tensor));
  for (const Stage& stage : schedule.stages) {
    text += fmt::format("  stage: {}\n{}", stage.purpose,
                        ir::loop_domain_text(schedule.domain, stage.loops, problem.reduced, call));
  }
  return text;
}

}  // namespace meshfuse::schedule
