#include "sharding/propagate/demanded_addends.h"

#include <algorithm>

#include "ir/op_info.h"
#include "sharding/reshard/layout.h"

namespace meshfuse::sharding {

std::vector<layout::Sharding> demanded_addends(const ir::Graph& graph) {
  std::vector<layout::Sharding> demanded(graph.size());
  std::vector<bool> used(graph.size());
  for (ir::TensorId id = graph.size(); id-- > 0;) {
    const ir::Tensor& tensor = graph[id];
    const bool pinned = tensor.as<ir::Reshard>() != nullptr && tensor.sharding;
    const std::vector<std::vector<int>> carriers =
        demanded[id].partial.empty() ? std::vector<std::vector<int>>() : ir::linearity_of(graph, id).carriers;
    for (int position = 0; position < std::ssize(tensor.operands); ++position) {
      const auto has_position = [&](const std::vector<int>& set) {
        return std::ranges::count(set, position) > 0;
      };
      layout::Sharding wanted;
      if (pinned) wanted = sharding_of(tensor);
      if (!pinned && std::ranges::any_of(carriers, has_position)) wanted = demanded[id];
      const ir::TensorId operand = tensor.operands[position];
      if (used[operand]) {
        wanted.partial = wanted.mesh == demanded[operand].mesh
                             ? common(wanted.partial, demanded[operand].partial)
                             : Axes{};
      }
      demanded[operand] = std::move(wanted);
      used[operand] = true;
    }
  }
  return demanded;
}

}  // namespace meshfuse::sharding
