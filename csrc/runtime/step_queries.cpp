#include "runtime/step_queries.h"

#include <fmt/core.h>

#include "support/overloaded.h"

namespace meshfuse {

std::string_view kind_of(const Plan& plan, const PlanStep& step) {
  if (const auto* communication = std::get_if<CommunicationStep>(&step.work)) {
    return ir::name_of(std::get<ir::Communicate>(plan.graph[communication->tensor].op).kind);
  }
  return std::holds_alternative<MatmulStep>(step.work) ? "matmul" : "kernel";
}

std::vector<BufferUse> buffers_used_by(const PlanStep& step) {
  std::vector<BufferUse> uses;
  std::visit(Overloaded{[&](const GeneratedKernel& kernel) {
                          for (const KernelParameter& p : kernel.parameters) {
                            if (p.kind == KernelParameter::Kind::Pointer)
                              uses.push_back({p.buffer, p.written});
                          }
                        },
                        [&](const MatmulStep& matmul) {
                          uses = {{matmul.a.start.buffer}, {matmul.b.start.buffer}};
                          if (matmul.bias) uses.push_back({matmul.bias->buffer});
                          uses.push_back({matmul.result.start.buffer, true});
                        },
                        [&](const CommunicationStep& communication) {
                          if (communication.source) uses.push_back({communication.source->buffer});
                          if (communication.target) uses.push_back({communication.target->buffer, true});
                        }},
             step.work);
  return uses;
}

std::string step_label(const Plan& plan, const PlanStep& step) {
  const std::string subject =
      std::visit(Overloaded{[](const GeneratedKernel& kernel) { return kernel.name; },
                            [&](const auto& other) { return "of " + plan.graph.label(other.tensor); }},
                 step.work);
  return fmt::format("step {} ({} {})", step.id, kind_of(plan, step), subject);
}

std::vector<std::pair<int, const GeneratedKernel*>> kernels_of(const Plan& plan) {
  std::vector<std::pair<int, const GeneratedKernel*>> kernels;
  for (int position = 0; position < std::ssize(plan.steps); ++position) {
    if (const auto* kernel = std::get_if<GeneratedKernel>(&plan.steps[position].work)) {
      kernels.emplace_back(position, kernel);
    }
  }
  return kernels;
}

}  // namespace meshfuse
