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

}  // namespace

ir::Graph fit_ops_to_kernels(const ir::Graph& graph) {
  ir::Graph result = graph.without_tensors();
  std::vector<ir::TensorId> new_ids(graph.size());
  std::vector<ir::TensorId> definitions(graph.size());
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    ir::Tensor tensor = graph[id];
    for (ir::TensorId& operand : tensor.operands) operand = new_ids[operand];
    if (const auto* concat = tensor.as<ir::Concat>()) shorten_concat(result, tensor, concat->dim);
    if (tensor.hand_schedule.empty() || can_be_inlined(tensor)) {
      definitions[id] = new_ids[id] = result.add(std::move(tensor));
      continue;
    }
    ir::Tensor copy = tensor;
    tensor.hand_schedule.clear();
    definitions[id] = result.add(std::move(tensor));
    copy.op = ir::Pointwise{};
    copy.operands = {definitions[id]};
    new_ids[id] = result.add(std::move(copy));
  }
  result.redirect(new_ids);
  for (size_t i = 0; i < graph.inputs.size(); ++i)
    result.inputs[i].tensor = definitions[graph.inputs[i].tensor];
  return result;
}

}  // namespace meshfuse::transforms
