#include <algorithm>
#include <unordered_map>

#include "ir/dim_mapping.h"
#include "ir/op_info.h"
#include "transforms/simplify.h"
#include "transforms/spread_along.h"

namespace meshfuse::transforms {
namespace {

using ir::PointwiseKind;
using ir::TensorId;

bool is_plain_reduce(const ir::Tensor& tensor, ir::ReduceKind kind) {
  const auto* op = tensor.as<ir::Reduce>();
  return op != nullptr && op->kind == kind && !op->merges_states && tensor.hand_schedule.empty();
}

/// The `m = amax(x)` of `total = sum(exp(x - m))`, if each element meets the maximum of its own row.
std::optional<TensorId> subtracted_maximum(const ir::Graph& graph, TensorId total) {
  if (!is_plain_reduce(graph[total], ir::ReduceKind::Sum)) return std::nullopt;
  const ir::Tensor& power = graph[graph[total].operands[0]];
  if (!ir::is_pointwise(power, PointwiseKind::Exp) ||
      !ir::is_pointwise(graph[power.operands[0]], PointwiseKind::Sub))
    return std::nullopt;
  const ir::Tensor& difference = graph[power.operands[0]];
  const std::vector<int>& dims = graph[total].as<ir::Reduce>()->dims;
  const std::optional<TensorId> subtracted = spread_along(graph, difference.operands[1], dims);
  if (!subtracted) return std::nullopt;
  const ir::Tensor& maximum = graph[*subtracted];
  const bool matches = is_plain_reduce(maximum, ir::ReduceKind::Max) &&
                       maximum.as<ir::Reduce>()->dims == dims &&
                       maximum.operands[0] == difference.operands[0];
  return matches ? subtracted : std::nullopt;
}

/// The tensor that is field `number` of `state`, not yet in the graph.
ir::Tensor field_tensor(TensorId state, int number, ir::Tensor like) {
  like.op = ir::Fields{ir::ReduceKind::LogSumExp};
  like.operands = {state};
  like.result = number;
  return like;
}

/// A row of nothing but -inf sums to NaN, where the state says 0. Adding `m - m` sees to that.
ir::Tensor total_of(ir::Graph& graph, TensorId state, TensorId maximum, ir::Tensor total) {
  ir::Tensor part{.dtype = total.dtype, .shape = total.shape, .origin = total.origin};
  const TensorId sum = graph.add(field_tensor(state, 1, part));
  part.op = ir::Pointwise{PointwiseKind::Sub};
  part.operands = {maximum, maximum};
  total.op = ir::Pointwise{PointwiseKind::Add};
  total.operands = {sum, graph.add(std::move(part))};
  return total;
}

/// Nothing unless `is_worth_it` accepts the maximum of some softmax.
template <typename Predicate>
std::optional<ir::Graph> fuse_where(const ir::Graph& graph, const Predicate& is_worth_it) {
  std::unordered_map<TensorId, TensorId> maximum_of;
  std::unordered_map<TensorId, TensorId> total_for;
  for (TensorId id = 0; id < graph.size(); ++id) {
    const auto maximum = subtracted_maximum(graph, id);
    if (maximum && is_worth_it(graph[*maximum]) && total_for.emplace(*maximum, id).second)
      maximum_of[id] = *maximum;
  }
  if (maximum_of.empty()) return std::nullopt;

  ir::Graph result = graph.without_tensors();
  std::vector<TensorId> new_ids(graph.size());
  std::unordered_map<TensorId, TensorId> state_of;
  for (TensorId id = 0; id < graph.size(); ++id) {
    ir::Tensor tensor = graph[id];
    for (TensorId& operand : tensor.operands) operand = new_ids[operand];
    if (const auto total = total_for.find(id); total != total_for.end()) {
      ir::Tensor state{
          .op = ir::Reduce{.kind = ir::ReduceKind::LogSumExp, .dims = tensor.as<ir::Reduce>()->dims},
          .operands = tensor.operands,
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .origin = tensor.origin};
      state.shape.emplace_back(2);
      state_of[id] = result.add(std::move(state));
      tensor = field_tensor(state_of[id], 0, std::move(tensor));
    } else if (const auto maximum = maximum_of.find(id); maximum != maximum_of.end()) {
      tensor = total_of(result, state_of[maximum->second], new_ids[maximum->second], std::move(tensor));
    }
    new_ids[id] = result.add(std::move(tensor));
  }
  result.redirect(new_ids);
  return remove_redundancy(std::move(result));
}

}  // namespace

ir::Graph fuse_online_softmax(ir::Graph graph, int64_t longest_kept_row, Guards& guards) {
  const auto is_long = [&](const ir::Tensor& maximum) {
    const Expr length =
        product(ir::entries_at(graph[maximum.operands[0]].shape, maximum.as<ir::Reduce>()->dims));
    return guards.holds(lt(longest_kept_row, length));
  };
  if (auto fused = fuse_where(graph, is_long)) return std::move(*fused);
  return graph;
}

// Propagation renumbers the tensors, so a maximum is known again by what it goes over. A second softmax of
// the same shape is fused too, which does no harm.
std::optional<ir::Graph> fuse_softmax_across_devices(const ir::Graph& graph, const ir::Graph& sharded) {
  std::vector<std::pair<layout::Shape, std::vector<int>>> crossing;
  for (const ir::Tensor& tensor : sharded.tensors) {
    if (is_plain_reduce(tensor, ir::ReduceKind::Max) && tensor.sharding && !tensor.sharding->partial.empty())
      crossing.emplace_back(sharded[tensor.operands[0]].shape, tensor.as<ir::Reduce>()->dims);
  }
  if (crossing.empty()) return std::nullopt;
  return fuse_where(graph, [&](const ir::Tensor& maximum) {
    return std::ranges::count(
               crossing, std::pair(graph[maximum.operands[0]].shape, maximum.as<ir::Reduce>()->dims)) > 0;
  });
}

}  // namespace meshfuse::transforms
