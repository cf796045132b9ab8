#include "dataflow/kernel_segment.h"

#include <algorithm>

#include "ir/op_info.h"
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

layout::Shape Frame::extents() const {
  layout::Shape all(runs.size());
  std::ranges::transform(runs, all.begin(), &Run::extent);
  return all;
}

Expr Frame::row_of(const Expr& position) const {
  const std::vector<Expr> coordinates = delinearize(position, extents());
  Expr row = 0;
  for (size_t i = 0; i < runs.size(); ++i)
    row = runs[i].reduced ? row : row * runs[i].extent + coordinates[i];
  return recombine(row);
}

layout::RootSet Frame::reduced_among(const layout::Shape& axes) const {
  layout::RootSet reduced = 0;
  auto run = runs.rbegin();
  Expr covered = 1;
  for (size_t i = axes.size(); i-- > 0 && run != runs.rend();) {
    if (run->reduced) reduced |= layout::RootSet{1} << i;
    covered = covered * axes[i];
    if (covered != run->extent) continue;
    covered = 1;
    ++run;
  }
  return reduced;
}

Frame Frame::crossed() const {
  Frame other = *this;
  for (Run& run : other.runs) run.reduced = !run.reduced;
  return other;
}

std::optional<Expr> Frame::batches_crossed_by(const Frame& other) const {
  if (runs.size() != 2 || !reduces_innermost() || other.reduces_innermost()) return std::nullopt;
  if (other == crossed()) return 1;
  if (other.elements() != elements() || other.runs.size() < 2 ||
      !divides(columns(), other.runs.back().extent))
    return std::nullopt;
  return other.rows() / columns();
}

std::optional<Expr> Frame::subrows_in(const Frame& other) const {
  const bool are_rows =
      runs.size() <= 2 && reduces_innermost() && other.runs.size() == 2 && other.reduces_innermost();
  if (!are_rows || other.elements() != elements() || !divides(other.columns(), columns()))
    return std::nullopt;
  return columns() / other.columns();
}

bool divides(const Expr& part, const Expr& whole) { return part != 0 && whole / part * part == whole; }

std::optional<layout::Shape> common_axes(layout::Shape a, layout::Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  layout::Shape axes;
  while (!a.empty() && !b.empty()) {
    if (a.back() == 0 || b.back() == 0) return std::nullopt;
    if (a.back() != b.back() && !divides(a.back(), b.back())) {
      if (!divides(b.back(), a.back())) return std::nullopt;
      std::swap(a, b);
    }
    axes.insert(axes.begin(), a.back());
    if (a.back() == b.back()) {
      b.pop_back();
    } else {
      b.back() = b.back() / a.back();
    }
    a.pop_back();
  }
  return a.empty() && b.empty() ? std::optional(axes) : std::nullopt;
}

const Member* KernelSegment::member_for(ir::TensorId id) const {
  const auto found = std::ranges::find(members, id, &Member::tensor);
  return found == members.end() ? nullptr : &*found;
}

bool KernelSegment::merges() const {
  return std::ranges::count(members, Member::Role::Merge, &Member::role) > 0;
}

Expr KernelSegment::batches() const {
  const auto cross = std::ranges::find(members, Member::Role::CrossReduction, &Member::role);
  return cross == members.end() ? 1 : frame.batches_crossed_by(frame_of(*cross)).value();
}

const Frame* KernelSegment::second_frame() const {
  const auto found =
      std::ranges::find_if(members, [](const Member& member) { return member.frame.has_value(); });
  return found == members.end() ? nullptr : &*found->frame;
}

ir::TensorId iterated_tensor(const ir::Graph& graph, ir::TensorId id, bool scatters) {
  if (scatters) return graph[id].operands[2];
  const auto* reshard = graph[id].as<ir::PeerReshard>();
  const bool over_operand =
      graph[id].as<ir::Reduce>() != nullptr || (reshard != nullptr && reshard->is_outgoing);
  return over_operand ? graph[id].operands[0] : id;
}

std::vector<layout::LocalDim> iterated_dims(const ir::Graph& graph, ir::TensorId id, bool scatters) {
  std::vector<layout::LocalDim> dims = graph[iterated_tensor(graph, id, scatters)].layout().dims;
  const auto* reduce = graph[id].as<ir::Reduce>();
  if ((reduce == nullptr || reduce->merges_states) && ir::field_count(graph[id]) > 1) dims.pop_back();
  return dims;
}

Frame row_major_frame(const ir::Graph& graph, ir::TensorId id) {
  const auto* reduce = graph[id].as<ir::Reduce>();
  const std::vector<layout::LocalDim> dims = iterated_dims(graph, id, false);
  Frame frame;
  for (int d = 0; d < std::ssize(dims); ++d)
    frame.append(dims[d].extent(), reduce != nullptr && std::ranges::count(reduce->dims, d) > 0);
  return frame;
}

Expr position_in(const ir::Graph& graph, const Member& member, const std::vector<Expr>& at) {
  const std::vector<layout::LocalDim> dims = graph[member.tensor].layout().dims;
  Expr position = 0;
  for (const int d : result_order(graph, member)) {
    // Every device reads a sharded dim of 1 at 0, which is the first element on the device that holds it.
    const Expr local = dims[d].extent().range().max <= 1 ? 0 : dims[d].to_local(at[d]);
    const bool is_padded = member.padding && !member.reduces() && member.padding->dim == d;
    const Expr& extent = is_padded ? member.padding->extent : dims[d].extent();
    if (extent != 1) position = recombine(position * extent + local);
  }
  return position;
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
