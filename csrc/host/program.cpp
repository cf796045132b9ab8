#include "host/program.h"

#include <fmt/core.h>

#include "ir/op_info.h"
#include "support/overloaded.h"

namespace meshfuse::host {
namespace {

/// Nothing for a kernel, which may compute many.
std::optional<ir::TensorId> tensor_of(const Step& step) {
  using Found = std::optional<ir::TensorId>;
  return std::visit(Overloaded{[](const Launch&) { return Found(); },
                               [](const LibraryCall& call) { return Found(call.tensor); },
                               [](const Collective& collective) { return Found(collective.tensor); }},
                    step.work);
}

}  // namespace

Region Program::region_of(ir::TensorId id) const {
  const layout::Reach reach = graph[id].layout(memory[id].allocation).reach();
  const int element_bytes = size_of(graph[id].dtype);
  return {memory[id].buffer.value(), reach.first * element_bytes, reach.count * element_bytes};
}

std::string_view Program::kind_of(StepId step) const {
  const auto tensor = tensor_of(steps[step]);
  return tensor ? ir::op_name(graph[*tensor]) : "kernel";
}

std::string Program::label_of(StepId step) const {
  const auto tensor = tensor_of(steps[step]);
  return fmt::format("step {} ({} {})", step, kind_of(step),
                     tensor ? "of " + graph.label(*tensor) : steps[step].as<Launch>()->kernel.name);
}

std::vector<std::pair<StepId, const codegen::GeneratedKernel*>> Program::kernels() const {
  std::vector<std::pair<StepId, const codegen::GeneratedKernel*>> found;
  for (StepId id = 0; id < std::ssize(steps); ++id) {
    if (const auto* launch = steps[id].as<Launch>()) found.emplace_back(id, &launch->kernel);
  }
  return found;
}

}  // namespace meshfuse::host
