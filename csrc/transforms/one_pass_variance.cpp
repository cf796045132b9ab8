#include <unordered_map>

#include "ir/dim_mapping.h"
#include "ir/op_info.h"
#include "transforms/simplify.h"
#include "transforms/spread_along.h"

namespace meshfuse::transforms {
namespace {

/// The operands of a tensor that is this pointwise op, or else nothing.
std::span<const ir::TensorId> operands_of(const ir::Tensor& tensor, ir::PointwiseKind kind) {
  return ir::is_pointwise(tensor, kind) ? std::span(tensor.operands) : std::span<const ir::TensorId>();
}

bool is_count(const ir::Graph& graph, ir::TensorId id, const Expr& count) {
  while (graph[id].is_number && !operands_of(graph[id], ir::PointwiseKind::Cast).empty())
    id = graph[id].operands[0];
  if (const auto* size = graph[id].as<ir::SizeValue>()) return size->size == count;
  const auto* constant = graph[id].as<ir::Constant>();
  return constant != nullptr && count.constant() &&
         constant->value == Number(static_cast<double>(count.value()));
}

/// The `x` of `sum(c * c)`, where `c = x - sum(x) / count` and each element meets the mean of its own row.
std::optional<ir::TensorId> centred_operand(const ir::Graph& graph, const ir::Tensor& total) {
  const ir::Op plain_sum = ir::Reduce{.dims = total.as<ir::Reduce>()->dims};
  const auto factors = operands_of(graph[total.operands[0]], ir::PointwiseKind::Mul);
  if (total.op != plain_sum || !total.hand_schedule.empty() || factors.empty() || factors[0] != factors[1])
    return std::nullopt;
  const auto terms = operands_of(graph[factors[0]], ir::PointwiseKind::Sub);
  if (terms.empty() || graph[factors[0]].dtype != total.dtype) return std::nullopt;
  const std::vector<int>& dims = total.as<ir::Reduce>()->dims;
  const std::optional<ir::TensorId> mean = spread_along(graph, terms[1], dims);
  const auto quotient =
      mean ? operands_of(graph[*mean], ir::PointwiseKind::Div) : std::span<const ir::TensorId>();
  if (quotient.empty() || graph[*mean].dtype != total.dtype) return std::nullopt;
  const ir::Tensor& sum = graph[quotient[0]];
  const bool matches = sum.op == plain_sum && sum.operands[0] == terms[0] &&
                       is_count(graph, quotient[1], product(ir::entries_at(graph[terms[0]].shape, dims)));
  return matches ? std::optional(terms[0]) : std::nullopt;
}

}  // namespace

ir::Graph fuse_variances(ir::Graph graph, int64_t longest_kept_row, Guards& guards) {
  std::unordered_map<ir::TensorId, ir::TensorId> centred;
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    const auto* reduce = graph[id].as<ir::Reduce>();
    const auto x = reduce != nullptr ? centred_operand(graph, graph[id]) : std::nullopt;
    if (x && guards.holds(lt(longest_kept_row, product(ir::entries_at(graph[*x].shape, reduce->dims)))))
      centred[id] = *x;
  }
  if (centred.empty()) return graph;

  constexpr ir::ReduceKind kMoments = ir::ReduceKind::Moments;
  ir::Graph result = graph.without_tensors();
  std::vector<ir::TensorId> new_ids(graph.size());
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    ir::Tensor tensor = graph[id];
    for (ir::TensorId& operand : tensor.operands) operand = new_ids[operand];
    if (const auto x = centred.find(id); x != centred.end()) {
      ir::Tensor state{.op = ir::Reduce{.kind = kMoments, .dims = tensor.as<ir::Reduce>()->dims},
                       .operands = {new_ids[x->second]},
                       .dtype = tensor.dtype,
                       .shape = tensor.shape,
                       .origin = tensor.origin};
      state.shape.emplace_back(ir::field_count(kMoments));
      tensor.op = ir::Fields{kMoments};
      tensor.operands = {result.add(std::move(state))};
      tensor.result = 2;
    }
    new_ids[id] = result.add(std::move(tensor));
  }
  result.redirect(new_ids);
  return remove_redundancy(result);
}

}  // namespace meshfuse::transforms
