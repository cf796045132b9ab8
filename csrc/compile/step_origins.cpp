#include "compile/step_origins.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "ir/op_info.h"

namespace meshfuse::compile {
namespace {

std::vector<ir::TensorId> tensors_with_origins(const host::Program& plan, host::StepId step) {
  std::vector<ir::TensorId> tensors = plan.results_of(step);
  if (const auto* launch = plan.steps[step].as<host::Launch>()) {
    for (const host::Launch& part : launch->parts())
      tensors.insert(tensors.end(), part.kernel.computes.begin(), part.kernel.computes.end());
  }
  std::erase_if(tensors, [&](ir::TensorId id) { return plan.graph[id].origin.empty(); });
  const auto computes_nothing = [&](ir::TensorId id) {
    return plan.graph[id].is_number || ir::execution_of(plan.graph[id]) == ir::Execution::View;
  };
  if (!std::ranges::all_of(tensors, computes_nothing)) std::erase_if(tensors, computes_nothing);
  std::ranges::sort(tensors);
  return tensors;
}

}  // namespace

StepOrigins origins_of_step(const host::Program& plan, host::StepId step, bool show_origins) {
  const std::string label = plan.label_of(step);
  StepOrigins origins{.label = label, .title = label};
  if (!show_origins) return origins;
  const std::vector<ir::TensorId> tensors = tensors_with_origins(plan, step);
  if (tensors.empty()) return origins;

  std::unordered_set<std::string_view> seen;
  for (const ir::TensorId id : tensors) {
    if (seen.insert(plan.graph[id].origin).second) origins.all.push_back(plan.graph[id].origin);
  }
  // A kernel is built around its reduction, if it has one, and else around what it stores last.
  const auto anchor =
      std::ranges::find_if(tensors, [&](ir::TensorId id) { return !ir::can_be_inlined(plan.graph[id]); });
  origins.title += " from " + plan.graph[anchor != tensors.end() ? *anchor : tensors.back()].origin;
  if (origins.all.size() > 1) origins.title += fmt::format(" and {} more", origins.all.size() - 1);
  return origins;
}

}  // namespace meshfuse::compile
