// Whether a node fits a group: the half of Grouping that compares index expressions.
#include <algorithm>

#include "ir/memory_order.h"
#include "schedule/grouping.h"
#include "schedule/reduction_limits.h"
#include "symbolic/linearize.h"

namespace meshfuse {

using Role = Member::Role;

const Member* Grouping::member_in(int group, ir::TensorId id) const {
  const std::vector<Member>& members = groups_[group].segment.members;
  const auto found = std::ranges::find(members, id, &Member::tensor);
  return found == members.end() ? nullptr : &*found;
}

/// The frame's element, or row, at which the member computes its element `at`.
Expr Grouping::position_in(const Member& member, const Coordinates& at) const {
  const ir::Tensor& tensor = graph_[member.tensor];
  const std::vector<ir::LocalDim> dims = tensor.layout().dims;
  Expr position = 0;
  for (const int d : result_order(graph_, member)) {
    if (dims[d].extent() != 1) position = recombine(position * dims[d].extent() + dims[d].to_local(at[d]));
  }
  return position;
}

std::vector<std::vector<int>> Grouping::candidate_orders(const Node& node, int group) const {
  std::vector<std::vector<int>> orders;
  const auto offer = [&](const std::vector<int>& order) {
    if (std::ranges::count(orders, order) == 0) orders.push_back(order);
  };
  offer(node.write_order);
  offer(node.read_order);
  for (const Node::Read& read : node.reads) {
    const Member* member = member_in(group, read.tensor);
    if (member == nullptr) continue;
    const std::vector<int64_t> strides = node.strides_in(position_in(*member, read.at), guards_);
    std::vector<int> order = order_by_stride(strides);
    offer(order);
    const bool rows_first = groups_[group].segment.frame.reduces_innermost();
    std::ranges::stable_partition(order, [&](int d) { return (strides[d] != 0) == rows_first; });
    offer(order);
  }
  offer(ir::row_major_order(node.extents.size()));
  return orders;
}

bool Grouping::reads_in_place(const Node& node, int group, const Member& as, const Frame& frame) const {
  const Expr position = node.position(as.order);
  return std::ranges::all_of(node.reads, [&](const Node::Read& read) {
    const Member* member = member_in(group, read.tensor);
    if (member == nullptr) return true;
    if (const auto* reduce = graph_[read.tensor].as<ir::Reduce>()) {
      if (reduce->per_block || (ir::field_count(reduce->kind) > 1 && !read.at.back().constant()))
        return false;
    }
    if (member->role == Role::Elements)
      return as.role != Role::Rows && position_in(*member, read.at) == position;
    return position_in(*member, read.at) == (as.role == Role::Rows ? position : frame.row_of(position));
  });
}

bool Grouping::can_cross(const Frame& rows, std::span<const ir::TensorId> reductions) {
  const auto is_sum = [&](ir::TensorId id) {
    const auto* reduce = graph_[id].as<ir::Reduce>();
    return reduce->kind == ir::ReduceKind::Sum && !reduce->merges_states;
  };
  int64_t words = 0;
  for (const ir::TensorId id : reductions) words += size_of(graph_[id].dtype) / 4;
  return rows.runs.size() == 2 && rows.reduces_innermost() && std::ssize(reductions) <= kMaxCrossReductions &&
         std::ranges::all_of(reductions, is_sum) &&
         guards_.holds(le(rows.columns() * words, kMaxColumnSumWords));
}

std::optional<Grouping::Fit> Grouping::fit_reduction(const Node& node, int index,
                                                     const std::vector<int>& order) {
  const Group& group = groups_[index];
  const Frame& frame = group.segment.frame;
  const Frame own = node.frame(order);
  Fit fit{index, {node.tensor, Role::RowReduction, order}};
  if (own.elements() != frame.elements() || !reads_in_place(node, index, fit.member, frame))
    return std::nullopt;
  if (!group.reduces()) return group.transposes ? std::nullopt : std::optional(fit);
  if (own == frame) return fit;
  if (own != frame.crossed()) return std::nullopt;

  std::vector<ir::TensorId> crossing;
  for (const Member& member : group.segment.members) {
    if (member.role == (frame.reduces_innermost() ? Role::CrossReduction : Role::RowReduction))
      crossing.push_back(member.tensor);
  }
  if (frame.reduces_innermost()) {
    crossing.push_back(node.tensor);
    fit.member.role = Role::CrossReduction;
    return !group.row_blocks && can_cross(frame, crossing) ? std::optional(fit) : std::nullopt;
  }
  const bool uses_them = std::ranges::any_of(
      node.reads, [&](const Node::Read& read) { return member_in(index, read.tensor) != nullptr; });
  if ((uses_them && !group.row_blocks) || !can_cross(own, crossing)) return std::nullopt;
  fit.turns_frame = true;
  if (group.row_blocks) return fit;
  std::ranges::copy(crossing, std::back_inserter(better_per_block_));
  return std::nullopt;
}

std::optional<Grouping::Fit> Grouping::fit_in_order(const Node& node, int index,
                                                    const std::vector<int>& order) {
  if (graph_[node.tensor].as<ir::Reduce>() != nullptr) return fit_reduction(node, index, order);
  const Group& group = groups_[index];
  const Frame& frame = group.segment.frame;
  const Expr elements = product(node.extents);
  // A reduction kernel has no tiles to transpose through.
  const bool coalesced = !group.reduces() || !node.transposes_in(order);
  Fit fit{index, {node.tensor, Role::Elements, order}};
  if (elements == frame.elements() && coalesced && reads_in_place(node, index, fit.member, frame)) return fit;
  fit.member.role = Role::Rows;
  if (group.reduces() && !group.row_blocks && elements == frame.rows() &&
      reads_in_place(node, index, fit.member, frame))
    return fit;
  return std::nullopt;
}

}  // namespace meshfuse
