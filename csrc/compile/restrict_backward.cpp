#include <algorithm>
#include <utility>

#include "compile/pass_program.h"
#include "meshfuse/passes.h"
#include "ops/fusion_access.h"
#include "support/check.h"

namespace meshfuse {
namespace {

using ir::TensorId;

/// By tensor: whether it is one of the named inputs, or is computed from one.
std::vector<bool> reached_from(const ir::Graph& graph, const std::vector<std::string>& inputs) {
  std::vector<bool> reached(graph.size());
  for (const std::string& name : inputs) {
    const auto input = std::ranges::find(graph.inputs, name, &ir::InputDeclaration::name);
    if (input == graph.inputs.end()) fail("restrict_backward: the pass has no input named '{}'", name);
    reached[input->tensor] = true;
  }
  for (TensorId id = 0; id < graph.size(); ++id) {
    if (std::ranges::any_of(graph[id].operands, [&](TensorId x) { return reached[x]; })) reached[id] = true;
  }
  return reached;
}

TensorId add_zeros_like(ir::Graph& graph, const ir::Tensor& like) {
  TensorId zero = graph.add({.op = ir::Constant{0.0}, .dtype = DType::F64, .is_number = true});
  if (like.dtype != DType::F64) {
    zero = graph.add({.op = ir::Pointwise{ir::PointwiseKind::Cast},
                      .operands = {zero},
                      .dtype = like.dtype,
                      .is_number = true});
  }
  return graph.add({.op = ir::Broadcast{},
                    .operands = {zero},
                    .dtype = like.dtype,
                    .shape = like.shape,
                    .origin = like.origin,
                    .pass = ir::Pass::Backward});
}

/// The users of the tensors that `is_zero` marks read constants instead, and a sum with one is its other
/// term.
ir::Graph with_zeros(ir::Graph graph, const std::vector<bool>& is_zero) {
  std::vector<ir::Tensor> tensors = graph.take_tensors();
  std::vector<TensorId> new_ids(tensors.size()), read_as(tensors.size());
  for (size_t id = 0; id < tensors.size(); ++id) {
    ir::Tensor& tensor = tensors[id];
    const auto* pointwise = tensor.as<ir::Pointwise>();
    if (pointwise != nullptr && pointwise->kind == ir::PointwiseKind::Add && !is_zero[id]) {
      const TensorId left = tensor.operands[0], right = tensor.operands[1];
      const TensorId other = read_as[is_zero[left] ? right : left];
      if ((is_zero[left] || is_zero[right]) && graph[other].dtype == tensor.dtype &&
          graph[other].shape == tensor.shape) {
        new_ids[id] = read_as[id] = other;
        continue;
      }
    }
    for (TensorId& operand : tensor.operands) operand = read_as[operand];
    if (!is_zero[id] || tensor.as<ir::Input>() != nullptr) new_ids[id] = read_as[id] = graph.add(tensor);
    if (is_zero[id]) read_as[id] = add_zeros_like(graph, tensor);
  }
  graph.redirect(new_ids);
  return graph;
}

}  // namespace

// A backward pass is linear in its cotangents, so what only absent ones reach is zero. It must not be
// computed: where the derivative of an unused result is infinite, zero times that would be NaN.
Fusion restrict_backward(const Fusion& backward, const std::vector<std::string>& given,
                         const std::vector<std::string>& absent) {
  ir::Graph graph = graph_of(backward);
  const std::vector<bool> is_reached = reached_from(graph, given);
  std::vector<bool> is_zero = reached_from(graph, absent);
  for (TensorId id = 0; id < graph.size(); ++id) is_zero[id] = is_zero[id] && !is_reached[id];
  std::erase_if(graph.outputs, [&](const auto& output) { return !is_reached[output.tensor]; });
  return compile::pass_program(backward, "backward", with_zeros(std::move(graph), is_zero));
}

}  // namespace meshfuse
