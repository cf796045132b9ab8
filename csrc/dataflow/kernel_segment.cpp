#include "dataflow/kernel_segment.h"

#include <algorithm>

#include "symbolic/linearize.h"

namespace meshfuse::dataflow {

void Frame::append(const Expr& extent, bool reduced) {
  if (extent == 1) return;
  if (runs.empty() || runs.back().reduced != reduced) runs.push_back({1, reduced});
  runs.back().extent = runs.back().extent * extent;
}

Expr Frame::rows() const {
  Expr count = 1;
  for (const Run& run : runs) count = run.reduced ? count : count * run.extent;
  return count;
}

Expr Frame::columns() const { return crossed().rows(); }

Expr Frame::elements() const { return rows() * columns(); }

Expr Frame::row_of(const Expr& position) const {
  std::vector<Expr> extents;
  extents.reserve(runs.size());
  for (const Run& run : runs) extents.push_back(run.extent);
  const std::vector<Expr> coordinates = delinearize(position, extents);
  Expr row = 0;
  for (size_t i = 0; i < runs.size(); ++i) row = runs[i].reduced ? row : row * extents[i] + coordinates[i];
  return recombine(row);
}

Frame Frame::crossed() const {
  Frame other = *this;
  for (Run& run : other.runs) run.reduced = !run.reduced;
  return other;
}

ir::TensorId iterated_tensor(const ir::Graph& graph, ir::TensorId id, bool scatters) {
  if (scatters) return graph[id].operands[2];
  return graph[id].as<ir::Reduce>() != nullptr ? graph[id].operands[0] : id;
}

std::vector<layout::LocalDim> iterated_dims(const ir::Graph& graph, ir::TensorId id, bool scatters) {
  std::vector<layout::LocalDim> dims = graph[iterated_tensor(graph, id, scatters)].layout().dims;
  const auto* reduce = graph[id].as<ir::Reduce>();
  if (reduce != nullptr && reduce->merges_states && ir::field_count(reduce->kind) > 1) dims.pop_back();
  return dims;
}

std::vector<int> result_order(const ir::Graph& graph, const Member& member) {
  if (!member.reduces()) return member.order;
  const auto& reduce = std::get<ir::Reduce>(graph[member.tensor].op);
  std::vector<int> order;
  for (const int d : member.order) {
    const auto reduced_before = std::ranges::lower_bound(reduce.dims, d);
    if (reduced_before != reduce.dims.end() && *reduced_before == d) continue;
    order.push_back(d - static_cast<int>(reduced_before - reduce.dims.begin()) + (reduce.per_block ? 1 : 0));
  }
  return order;
}

}  // namespace meshfuse::dataflow
