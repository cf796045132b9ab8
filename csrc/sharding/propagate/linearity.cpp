#include "sharding/propagate/linearity.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "sharding/reshard/layout.h"
#include "support/dtype.h"
#include "support/overloaded.h"

namespace meshfuse::sharding {
namespace {

using Carriers = std::vector<std::vector<int>>;

Linearity arithmetic(const ir::Graph& graph, const ir::Tensor& tensor, Carriers carriers) {
  if (tensor.dtype == DType::Bool) return {};
  Linearity linearity{
      .carriers = std::move(carriers), .keeps_precision = !is_narrow_float(tensor.dtype), .exact = false};
  for (const ir::TensorId operand : tensor.operands) {
    const bool index = graph[operand].dtype == DType::I64 && tensor.as<ir::ScatterAdd>() != nullptr;
    if (!index && graph[operand].dtype != tensor.dtype) linearity.keeps_precision = false;
  }
  return linearity;
}

Linearity pointwise_linearity(const ir::Graph& graph, const ir::Tensor& tensor, ir::PointwiseKind kind) {
  using enum ir::PointwiseKind;
  const bool converts = graph[tensor.operands.back()].dtype != tensor.dtype;
  switch (kind) {
    case Copy:
    case Neg: return {.carriers = {{0}}, .keeps_precision = !converts};
    case Where:
      return {.carriers = {{1, 2}},
              .keeps_precision = !converts && graph[tensor.operands[1]].dtype == tensor.dtype};
    case Add:
    case Sub: return arithmetic(graph, tensor, {{0, 1}});
    case Mul: return arithmetic(graph, tensor, {{0}, {1}});
    case Div: return is_floating(tensor.dtype) ? arithmetic(graph, tensor, {{0}}) : Linearity{};
    case Cast:
      if (converts && !(is_floating(tensor.dtype) && is_floating(graph[tensor.operands[0]].dtype))) return {};
      return {.carriers = {{0}}, .keeps_precision = !converts};
    default: return {};
  }
}

}  // namespace

Linearity linearity_of(const ir::Graph& graph, ir::TensorId id) {
  const ir::Tensor& tensor = graph[id];
  const auto of_first = [] { return Linearity{.carriers = {{0}}}; };
  return std::visit(
      Overloaded{
          [&](const ir::Pointwise& pointwise) { return pointwise_linearity(graph, tensor, pointwise.kind); },
          [&](const ir::Broadcast&) {
            return graph[tensor.operands[0]].is_number ? Linearity{} : of_first();
          },
          [&](const ir::Reshape&) { return of_first(); },
          [&](const ir::Permute&) { return of_first(); },
          [&](const ir::Slice&) { return of_first(); },
          [&](const ir::Gather&) { return of_first(); },
          [&](const ir::Concat&) {
            std::vector<int> all(tensor.operands.size());
            std::iota(all.begin(), all.end(), 0);
            return Linearity{.carriers = {all}};
          },
          [&](const ir::ScatterAdd&) { return arithmetic(graph, tensor, {{0, 2}}); },
          [&](const ir::Reduce& reduce) {
            return reduce.kind == ir::ReduceKind::Sum ? arithmetic(graph, tensor, {{0}}) : Linearity{};
          },
          [&](const ir::Matmul&) {
            return arithmetic(graph, tensor,
                              tensor.operands.size() == 3 ? Carriers{{0, 2}, {1, 2}} : Carriers{{0}, {1}});
          },
          [](const auto&) { return Linearity{}; },
      },
      tensor.op);
}

std::vector<layout::Sharding> demanded_addends(const ir::Graph& graph) {
  std::vector<layout::Sharding> demanded(graph.size());
  std::vector<bool> used(graph.size());
  for (ir::TensorId id = graph.size(); id-- > 0;) {
    const ir::Tensor& tensor = graph[id];
    const bool pinned = tensor.as<ir::Reshard>() != nullptr && tensor.sharding;
    const Carriers carriers = demanded[id].partial.empty() ? Carriers{} : linearity_of(graph, id).carriers;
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
