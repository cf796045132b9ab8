// Lets an `index_add` into a large table of a narrow type touch only the rows that it changes.
//
// Its sums are made in f32 and rounded once, so as it stands the whole table is widened and narrowed again.
// Here each row that is named gets one f32 accumulator, among as many as there are indices. For the indices
// [7, 2, 7]:
//
//   winners        each index stores its position to its row, and one stays: winners[7] = 2, winners[2] = 1
//   slots          winners[indices] = [2, 1, 2]
//   accumulators   start as table[indices], and take the addends at `slots`
//   table          row 7 gets accumulators[2], twice, and row 2 gets accumulators[1]
#include <algorithm>

#include "ir/op_info.h"
#include "layout/cuts.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

/// An accumulator costs about as much traffic as two rows of the table do, and the launches count too.
constexpr int64_t kLeastRowsForAnIndex = 4;

/// The parts of `cast(index_add(cast(table), dim, indices, addends))`.
struct NarrowIndexAdd {
  ir::TensorId table;
  ir::TensorId indices;  ///< of any integer type, and perhaps with further dims of extent 1
  ir::TensorId repeated_indices, addends;
  int dim;
};

/// The list that a tensor repeats along all dims but `dim`, if that is what it does and each device has it
/// all.
std::optional<ir::TensorId> repeated_list(const ir::Graph& graph, ir::TensorId id, int dim) {
  const ir::Tensor& tensor = graph[id];
  const auto is_whole = [](const layout::Cuts& cuts) { return cuts.empty(); };
  if (product(tensor.shape) == tensor.shape[dim] &&
      std::ranges::all_of(tensor.layout().sharding.dims, is_whole))
    return id;
  if (ir::execution_of(tensor) != ir::Execution::View && !ir::widens(graph, tensor) &&
      tensor.as<ir::Reshard>() == nullptr)
    return std::nullopt;
  for (const ir::DimLink& link : ir::dim_links(graph, id, 0)) {
    if (link.kind == ir::DimLink::Kind::Same && link.result_dims.front() == dim)
      return repeated_list(graph, tensor.operands[0], link.operand_dims.front());
  }
  return std::nullopt;
}

std::optional<NarrowIndexAdd> worth_compacting(const ir::Graph& graph, const ir::Tensor& result,
                                               Guards& guards) {
  if (!ir::is_pointwise(result, ir::PointwiseKind::Cast) || !result.hand_schedule.empty())
    return std::nullopt;
  const ir::Tensor& sums = graph[result.operands[0]];
  const auto* scatter = sums.as<ir::Scatter>();
  if (scatter == nullptr || !scatter->adds || !ir::widens(graph, graph[sums.operands[0]]))
    return std::nullopt;
  const ir::Tensor& repeated = graph[sums.operands[1]];
  const std::optional<ir::TensorId> list = repeated_list(graph, sums.operands[1], scatter->dim);
  if (!list) return std::nullopt;
  const NarrowIndexAdd parts{graph[sums.operands[0]].operands[0], *list, sums.operands[1], sums.operands[2],
                             scatter->dim};
  const ir::Tensor& table = graph[parts.table];
  // Each device has all the indices, and no addend is left pending.
  const layout::Sharding sharding = sums.layout().sharding;
  if (table.dtype != result.dtype || table.sharding != sums.sharding || result.sharding != sums.sharding ||
      !sharding.partial.empty() || !repeated.layout().sharding.dims[parts.dim].empty())
    return std::nullopt;
  const int64_t devices = layout::part_count(sharding.mesh.get(), sharding.dims[parts.dim]);
  const bool gains =
      guards.holds(le(kLeastRowsForAnIndex * devices * repeated.shape[parts.dim], table.shape[parts.dim]));
  return gains ? std::optional(parts) : std::nullopt;
}

ir::TensorId add_compactly(ir::Graph& graph, const NarrowIndexAdd& parts, ir::Tensor result) {
  const layout::Sharding of_list = layout::Sharding::replicated(result.layout().sharding.mesh, 1);
  layout::Sharding of_rows = result.layout().sharding;
  of_rows.dims[parts.dim].clear();
  const layout::Shape rows = graph[parts.addends].shape, list{rows[parts.dim]};
  const DType wide = graph[parts.addends].dtype;
  const auto add = [&](ir::Op op, std::vector<ir::TensorId> operands, DType dtype, const layout::Shape& shape,
                       const layout::Sharding& sharding) {
    return graph.add({std::move(op), std::move(operands), dtype, shape, sharding, false, "", result.origin});
  };
  const auto of_indices = [&](ir::Op op, std::vector<ir::TensorId> operands) {
    return add(std::move(op), std::move(operands), DType::I64, list, of_list);
  };
  const ir::TensorId one = graph.add({.op = ir::Constant{int64_t{1}},
                                      .dtype = DType::I64,
                                      .sharding = layout::Sharding{},
                                      .is_number = true});

  ir::TensorId indices = parts.indices;
  if (graph[indices].rank() > 1) indices = add(ir::Reshape{}, {indices}, graph[indices].dtype, list, of_list);
  if (graph[indices].dtype != DType::I64)
    indices = of_indices(ir::Pointwise{ir::PointwiseKind::Cast}, {indices});

  // Positions count from 1. An index out of range reads 0, so its slot is out of range too, and it adds
  // nothing.
  const ir::TensorId positions =
      of_indices(ir::Pointwise{ir::PointwiseKind::Add}, {of_indices(ir::Iota{}, {}), one});
  const layout::Shape all_rows{result.shape[parts.dim]};
  const ir::TensorId winners = add(
      ir::Scatter{0, false}, {add(ir::Broadcast{}, {one}, DType::I64, all_rows, of_list), indices, positions},
      DType::I64, all_rows, of_list);
  ir::TensorId slots =
      of_indices(ir::Pointwise{ir::PointwiseKind::Sub}, {of_indices(ir::Gather{0}, {winners, indices}), one});
  slots = add(ir::Broadcast{{parts.dim}}, {slots}, DType::I64, rows, of_rows);

  const ir::Pointwise cast{ir::PointwiseKind::Cast};
  ir::TensorId sums =
      add(ir::Gather{parts.dim}, {parts.table, parts.repeated_indices}, result.dtype, rows, of_rows);
  sums = add(ir::Scatter{parts.dim}, {add(cast, {sums}, wide, rows, of_rows), slots, parts.addends}, wide,
             rows, of_rows);
  sums = add(ir::Gather{parts.dim}, {sums, slots}, wide, rows, of_rows);
  result.operands = {parts.table, parts.repeated_indices, add(cast, {sums}, result.dtype, rows, of_rows)};
  result.op = ir::Scatter{parts.dim, false};
  return graph.add(std::move(result));
}

}  // namespace

ir::Graph compact_accumulators(ir::Graph sharded, Guards& guards) {
  sharded.rewrite([&](ir::Tensor tensor) {
    const std::optional<NarrowIndexAdd> parts = worth_compacting(sharded, tensor, guards);
    return parts ? add_compactly(sharded, *parts, std::move(tensor)) : sharded.add(std::move(tensor));
  });
  return sharded;
}

}  // namespace meshfuse::transforms
