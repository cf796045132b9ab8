#include "compile/step_queries.h"

#include <fmt/core.h>

#include "support/overloaded.h"

namespace meshfuse::compile {

std::string_view kind_of(const Plan& plan, const PlanStep& step) {
  if (const auto* communication = std::get_if<host::CommunicationStep>(&step.work)) {
    return ir::name_of(std::get<ir::Communicate>(plan.graph[communication->tensor].op).kind);
  }
  return std::holds_alternative<host::MatmulStep>(step.work) ? "matmul" : "kernel";
}

std::vector<BufferUse> buffers_used_by(const PlanStep& step) {
  std::vector<BufferUse> uses;
  std::visit(Overloaded{[&](const codegen::GeneratedKernel& kernel) {
                          for (const lower::KernelParameter& p : kernel.parameters) {
                            if (p.kind == lower::KernelParameter::Kind::Pointer)
                              uses.push_back({p.buffer, p.written});
                          }
                        },
                        [&](const host::MatmulStep& matmul) {
                          uses = {{matmul.a.start.buffer}, {matmul.b.start.buffer}};
                          if (matmul.bias) uses.push_back({matmul.bias->buffer});
                          uses.push_back({matmul.result.start.buffer, true});
                        },
                        [&](const host::CommunicationStep& communication) {
                          if (communication.source) uses.push_back({communication.source->buffer});
                          if (communication.target) uses.push_back({communication.target->buffer, true});
                        }},
             step.work);
  return uses;
}

std::string step_label(const Plan& plan, const PlanStep& step) {
  const std::string subject =
      std::visit(Overloaded{[](const codegen::GeneratedKernel& kernel) { return kernel.name; },
                            [&](const auto& other) { return "of " + plan.graph.label(other.tensor); }},
                 step.work);
  return fmt::format("step {} ({} {})", step.id, kind_of(plan, step), subject);
}

std::vector<std::pair<int, const codegen::GeneratedKernel*>> kernels_of(const Plan& plan) {
  std::vector<std::pair<int, const codegen::GeneratedKernel*>> kernels;
  for (int position = 0; position < std::ssize(plan.steps); ++position) {
    if (const auto* kernel = std::get_if<codegen::GeneratedKernel>(&plan.steps[position].work)) {
      kernels.emplace_back(position, kernel);
    }
  }
  return kernels;
}

}  // namespace meshfuse::compile
