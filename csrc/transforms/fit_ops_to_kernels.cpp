#include "ir/factored_call.h"
#include "ir/op_info.h"
#include "support/check.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

constexpr size_t kMaxConcatOperands = 24;

void shorten_concat(ir::Graph& graph, ir::Tensor& concat, int dim) {
  while (concat.operands.size() > kMaxConcatOperands) {
    std::vector<ir::TensorId> parts;
    for (size_t first = 0; first < concat.operands.size(); first += kMaxConcatOperands) {
      ir::Tensor part{.op = concat.op, .dtype = concat.dtype, .shape = concat.shape, .origin = concat.origin};
      part.shape[dim] = 0;
      for (size_t i = first; i < std::min(first + kMaxConcatOperands, concat.operands.size()); ++i) {
        part.operands.push_back(concat.operands[i]);
        part.shape[dim] = part.shape[dim] + graph[concat.operands[i]].shape[dim];
      }
      parts.push_back(graph.add(std::move(part)));
    }
    concat.operands = std::move(parts);
  }
}

/// The op that must follow a tensor's own, and take over what the program has asked of it.
std::optional<ir::Op> follower_of(const ir::Tensor& tensor) {
  const ir::Execution execution = ir::execution_of(tensor);
  if (tensor.hand_schedule.empty()) {
    const bool has_device_axes = tensor.sharding && execution != ir::Execution::Given &&
                                 tensor.as<ir::Reshard>() == nullptr && tensor.as<ir::SamePiece>() == nullptr;
    return has_device_axes ? std::optional<ir::Op>(ir::Reshard{}) : std::nullopt;
  }
  if (execution == ir::Execution::Given) {
    const std::string message = fmt::format(
        "no kernel computes an input; end these steps with set_allocation or a mesh axis, or schedule "
        "clone({})",
        tensor.name);
    fail("{}", ir::located(tensor.hand_schedule.back().origin, message));
  }
  const bool has_own_loops = ir::can_be_inlined(tensor) || execution == ir::Execution::Reduction;
  return has_own_loops ? std::nullopt : std::optional<ir::Op>(ir::Pointwise{});
}

}  // namespace

ir::Graph fit_ops_to_kernels(ir::Graph graph) {
  std::vector<ir::TensorId> new_ids;
  // With the old ids that they take over. They wait for the last result of a library call.
  std::vector<std::pair<size_t, ir::Tensor>> followers;
  for (ir::Tensor& tensor : graph.take_tensors()) {
    for (ir::TensorId& operand : tensor.operands) operand = new_ids[operand];
    if (const auto* concat = tensor.as<ir::Concat>()) shorten_concat(graph, tensor, concat->dim);
    if (std::optional<ir::Op> op = follower_of(tensor)) {
      ir::Tensor& follower = followers.emplace_back(new_ids.size(), tensor).second;
      follower.op = std::move(*op);
      follower.result = 0;
      follower.operands = {graph.size()};
      tensor.hand_schedule.clear();
      tensor.sharding.reset();
      tensor.allocation.reset();
    }
    new_ids.push_back(graph.add(std::move(tensor)));
    if (ir::fellow_results(graph, new_ids.back()).back() != new_ids.back()) continue;
    for (auto& [old_id, follower] : followers) new_ids[old_id] = graph.add(std::move(follower));
    followers.clear();
  }
  graph.redirect(new_ids);
  return graph;
}

}  // namespace meshfuse::transforms
