#include "fuse/grouping.h"

#include <algorithm>
#include <utility>

#include "layout/memory_order.h"
#include "schedule/scopes.h"
#include "schedule/tile_scopes.h"
#include "symbolic/linearize.h"

namespace meshfuse::fuse {
namespace {

using Role = dataflow::Member::Role;

// Past these a kernel runs out of registers or parameters, and is slow to compile.
constexpr int kMaxValuesInKernel = 400;
constexpr size_t kMaxTensorsInKernel = 40;
constexpr int kMaxReductionsInKernel = 8;
constexpr size_t kFellowReadersTried = 3;
constexpr size_t kMostDimsPermuted = 4;
/// With fewer, a second read costs less than the launch that merges states.
constexpr int64_t kFewestElementsAcrossTiles = 1 << 18;

layout::Shape extents_in_order(const Node& node, const std::vector<int>& order) {
  layout::Shape extents;
  for (const int d : order) extents.push_back(node.extents[d]);
  return extents;
}

}  // namespace

bool Group::has_room(int more_values, size_t more_tensors) const {
  return open && values + more_values <= kMaxValuesInKernel &&
         reads.size() + segment.members.size() + more_tensors <= kMaxTensorsInKernel &&
         count(Role::RowReduction) < kMaxReductionsInKernel;
}

int Group::count(Role role) const {
  return static_cast<int>(std::ranges::count(segment.members, role, &dataflow::Member::role));
}

std::vector<dataflow::Frame> Group::reduced_frames() const {
  std::vector<dataflow::Frame> frames;
  if (reduces()) frames.push_back(segment.frame);
  for (const dataflow::Member& member : segment.members) {
    if (member.reduces() && std::ranges::count(frames, segment.frame_of(member)) == 0)
      frames.push_back(segment.frame_of(member));
  }
  return frames;
}

std::optional<dataflow::Frame> Group::frame_of_states(const ir::Graph& graph) const {
  for (const dataflow::Member& member : segment.members) {
    if (member.reduces() && graph[member.tensor].as<ir::Reduce>()->per_block) return segment.frame_of(member);
  }
  return std::nullopt;
}

std::vector<int> Grouping::producers(const Node& node) const {
  std::vector<int> found;
  for (const Node::Read& read : node.reads) {
    const auto producer = group_of_.find(read.tensor);
    if (producer != group_of_.end() && std::ranges::count(found, producer->second) == 0)
      found.push_back(producer->second);
  }
  std::ranges::sort(found, std::greater(), [&](int group) { return groups_[group].time; });
  return found;
}

std::vector<int> Grouping::fellow_readers(const Node& node) const {
  const auto* reduce = graph_[node.tensor].as<ir::Reduce>();
  const bool merges_states = reduce != nullptr && reduce->merges_states;
  std::vector<int> found;
  for (const Node::Read& read : node.reads) {
    // The merges of one kernel's states belong together too.
    if (merges_states && graph_[read.tensor].as<ir::Reduce>() != nullptr && group_of_.contains(read.tensor)) {
      for (const dataflow::Member& sibling : groups_[group_of_.at(read.tensor)].segment.members) {
        if (sibling.reduces() && readers_.contains(sibling.tensor))
          found.push_back(readers_.at(sibling.tensor).back());
      }
    }
    const auto readers = readers_.find(read.tensor);
    if (readers == readers_.end() || !node.steps_through(read)) continue;
    std::copy_n(readers->second.rbegin(), std::min(kFellowReadersTried, readers->second.size()),
                std::back_inserter(found));
  }
  return found;
}

std::optional<Grouping::Fit> Grouping::find_fit(const Node& node) {
  const std::vector<int> makers = producers(node);
  std::vector<int> candidates = makers;
  // A reduction can absorb the node's other producers, even those of one element a row.
  std::ranges::stable_partition(candidates, [&](int group) { return groups_[group].reduces(); });
  // A reduction leaves a pointwise kernel free to merge states, if it can join another reduction.
  std::vector<int> fellows = fellow_readers(node);
  if (graph_[node.tensor].as<ir::Reduce>() != nullptr && !node.keeps_rows_on_chip())
    std::ranges::stable_partition(fellows, [&](int group) { return groups_[group].reduces(); });
  std::ranges::copy(fellows, std::back_inserter(candidates));
  // One element of each row is best picked by the kernel that has the row, and may overwrite it.
  const auto* gather = graph_[node.tensor].as<ir::Gather>();
  const bool picks = gather != nullptr && graph_[node.tensor].shape[gather->dim] == 1;
  if (picks) std::ranges::stable_partition(candidates, [&](int group) { return groups_[group].reduces(); });
  const auto is_producer = [&](int group) { return std::ranges::count(makers, group) > 0; };
  std::vector<int> left_for_tiles;
  for (const int candidate : candidates) {
    const Group& group = groups_[candidate];
    const bool late_enough =
        makers.empty() || group.time >= groups_[makers.front()].time || group.first_reader == Group::kNever;
    if (!late_enough || !group.has_room(node.values, node.reads.size())) continue;
    if (node.avoids_row_kernels && group.reduces_rows()) continue;
    // In a kernel of the forward pass, it would take up memory from then until the backward pass.
    if (graph_[node.tensor].is_in_backward_pass() && !graph_[group.starter].is_in_backward_pass() &&
        group.time < last_library_time_)
      continue;
    if (node.orders || group.segment.orders_rows) {
      if (auto fit = fit_in_ordered_rows(node, candidate, is_producer(candidate))) return fit;
      continue;
    }
    // Across the group's rows, a normalization would have to wait for a later kernel to merge its states.
    const bool crosses = node.keeps_rows_on_chip() && group.reduces() &&
                         node.frame(node.write_order).reduces_innermost() != group.reduces_rows();
    if (!group.segment.reduces_in_tiles && !crosses) {
      left_for_tiles.push_back(candidate);
    } else if (auto fit = fit_in_tiles(node, candidate, is_producer(candidate))) {
      return fit;
    }
    if (group.segment.reduces_in_tiles) continue;
    if (is_producer(candidate)) {
      for (const std::vector<int>& order : candidate_orders(node, candidate)) {
        if (auto fit = fit_in_order(node, candidate, order)) return fit;
      }
    } else if (group.extents == extents_in_order(node, node.write_order) ||
               (!group.transposes && node.write_order == node.read_order)) {
      auto fit = fit_in_order(node, candidate, node.write_order);
      if (fit && (picks || fit->member.role != Role::Rows)) return fit;
    }
  }
  for (const int group : left_for_tiles) {
    if (auto fit = fit_in_tiles(node, group, is_producer(group))) return fit;
  }
  return std::nullopt;
}

std::optional<Grouping::Fit> Grouping::find_fit_of_scatter(const Node& node) const {
  const ir::TensorId target = graph_[node.tensor].operands[0];
  for (const int index : producers(node)) {
    const Group& group = groups_[index];
    const dataflow::KernelSegment& segment = group.segment;
    const bool has_plain_rows = group.reduces_rows() && !group.row_blocks && !segment.orders_rows &&
                                !segment.reduces_in_tiles && segment.second_frame() == nullptr;
    // It will run after the kernel that fills the result, which in place must be the last to read the target.
    const bool can_wait = group.first_reader == Group::kNever && !group.reads.contains(target);
    if (!has_plain_rows || !can_wait || !group.has_room(node.values, node.reads.size())) continue;
    const dataflow::Member member{node.tensor, Role::Scatter, node.read_order};
    if (product(node.extents) == segment.frame.elements() &&
        reads_in_place(node, index, member, segment.frame))
      return Fit{index, member};
  }
  return std::nullopt;
}

Separation Grouping::why_apart(const Node& node) const {
  if (node.stands_alone) return {.reason = "it is scheduled by hand, scatters, or is a subtotal"};
  if (node.avoids_row_kernels)
    return {.reason = "its rows do not fit on chip, and a reduction of columns reads them anyway"};
  const std::vector<int> makers = producers(node);
  if (makers.empty()) return {.reason = "no earlier kernel goes over the same elements"};
  const Group& latest = groups_[makers.front()];
  const auto is_from_it = [&](const Node::Read& read) {
    return group_of_.contains(read.tensor) && group_of_.at(read.tensor) == makers.front();
  };
  const ir::TensorId needed = std::ranges::find_if(node.reads, is_from_it)->tensor;
  if (latest.segment.members.empty()) return {needed, ", which comes from a matmul or a collective"};
  if (!latest.open) return {needed, ", whose kernel stands alone"};
  if (!latest.has_room(node.values, node.reads.size())) return {needed, ", whose kernel is full"};
  return {needed, " at elements that other threads or blocks compute, or in another memory order"};
}

Grouping::Fit Grouping::new_group(const Node& node, bool open) {
  groups_.push_back({.segment = {.frame = node.frame(node.write_order)},
                     .open = open,
                     .time = ++now_,
                     .extents = extents_in_order(node, node.write_order),
                     .starter = node.tensor,
                     .separation = why_apart(node)});
  const Role role = node.scatters                                     ? Role::Scatter
                    : graph_[node.tensor].as<ir::Reduce>() != nullptr ? Role::RowReduction
                                                                      : Role::Elements;
  return {static_cast<int>(groups_.size()) - 1, {node.tensor, role, node.write_order}};
}

// Moves another producer of the node into its group, if that runs over the same frame. With `a = -x` and `b =
// abs(z)` in two groups, `c = a * b` joins the later one, and would read `a` back from memory. So it takes in
// `a`'s group, the guest, provided that
//   - no step before the host reads the guest, which will now run later;
//   - both have as many elements, or the guest has one for each of the host's rows;
//   - the node reads the guest's tensors where its own thread would compute them.
void Grouping::absorb(const Node& node, const Fit& fit, int other) {
  Group& host = groups_[fit.group];
  Group& guest = groups_[other];
  if (node.avoids_row_kernels && guest.reduces_rows()) return;
  const bool as_rows = fit.member.role == Role::Rows && !guest.reduces();
  if (!guest.open || guest.first_reader <= host.time || guest.row_blocks || guest.cross_blocks ||
      host.row_blocks || !host.has_room(guest.values, guest.reads.size() + guest.segment.members.size())) {
    return;
  }
  if (guest.reduces() && host.reduces()
          ? guest.segment.frame != host.segment.frame
          : guest.segment.frame.elements() !=
                (as_rows ? host.segment.frame_of(fit.member).rows() : host.segment.frame.elements())) {
    return;
  }
  if (host.segment.reduces_in_tiles
          ? guest.reduces()
          : guest.segment.reduces_in_tiles ||
                (guest.reduces() != host.reduces() && (guest.transposes || host.transposes)))
    return;
  if (const dataflow::Frame *own = host.segment.second_frame(), *brought = guest.segment.second_frame();
      own != nullptr && brought != nullptr && *own != *brought)
    return;
  const bool orders_rows = host.segment.orders_rows || guest.segment.orders_rows;
  if (orders_rows && (host.segment.second_frame() != nullptr || guest.segment.second_frame() != nullptr))
    return;
  dataflow::Member as = fit.member;
  if (as_rows) as.role = Role::Elements;
  if (!reads_in_place(node, other, as, guest.segment.frame)) return;

  if (guest.reduces()) host.segment.frame = guest.segment.frame;
  host.segment.orders_rows = orders_rows;
  for (dataflow::Member& member : guest.segment.members) {
    group_of_[member.tensor] = fit.group;
    if (!as_rows) continue;
    member.role = Role::Rows;
    member.frame = fit.member.frame;
  }
  host.segment.members.insert(host.segment.members.begin(), guest.segment.members.begin(),
                              guest.segment.members.end());
  host.reads.merge(guest.reads);
  for (const dataflow::Member& member : guest.segment.members) host.reads.erase(member.tensor);
  host.values += guest.values;
  host.transposes = host.transposes || guest.transposes;
  host.first_reader = std::min(host.first_reader, guest.first_reader);
  guest = {};
}

void Grouping::join(const Node& node, const Fit& fit) {
  Group& group = groups_[fit.group];
  const std::vector<int> makers = producers(node);
  if (node.scatters || (!makers.empty() && groups_[makers.front()].time > group.time)) group.time = ++now_;
  if (node.scatters) group.open = false;  // any thread may have written any element
  for (dataflow::Member& member : group.segment.members) {
    if (fit.rows == Fit::Rows::Stay || member.role == Role::Elements) continue;
    if (fit.rows == Fit::Rows::Cross) member.role = Role::CrossReduction;
    member.frame = group.segment.frame;
  }
  if (fit.rows == Fit::Rows::Cross) group.cross_blocks = std::exchange(group.row_blocks, std::nullopt);
  const bool has_rows = node.orders || fit.member.role == Role::RowReduction;
  if (has_rows && !fit.member.frame && !fit.member.padding)
    group.segment.frame = node.frame(fit.member.order);
  group.segment.orders_rows = group.segment.orders_rows || node.orders;
  group.normalizes = group.normalizes || node.normalizes;
  group.segment.members.push_back(fit.member);
  if (group.open) nodes_.insert_or_assign(fit.member.tensor, node);
  if (fit.in_tiles && !std::exchange(group.segment.reduces_in_tiles, true) && group.cross_blocks) {
    // In tiles no direction is that of the rows.
    group.row_blocks = std::exchange(group.cross_blocks, std::nullopt);
    for (dataflow::Member& member : group.segment.members) {
      if (member.reduces()) member.role = Role::RowReduction;
    }
  }
  group.values += node.values;
  if (fit.member.role == Role::Elements && node.transposes_in(fit.member.order)) group.transposes = true;
  group_of_[fit.member.tensor] = fit.group;
  for (const int maker : makers) {
    if (maker != fit.group && group.open) absorb(node, fit, maker);
  }
  std::vector<ir::TensorId> reads(node.reads.size());
  std::ranges::transform(node.reads, reads.begin(), &Node::Read::tensor);
  record_reads(fit.group, reads);
}

int Grouping::add_library_call(std::span<const ir::TensorId> results, std::span<const ir::TensorId> reads) {
  groups_.push_back({.time = ++now_});
  const int group = static_cast<int>(groups_.size()) - 1;
  for (const ir::TensorId result : results) {
    group_of_[result] = group;
    if (graph_[result].as<ir::LibraryCall>() != nullptr) last_library_time_ = now_;
  }
  record_reads(group, reads);
  return group;
}

void Grouping::record_reads(int group, std::span<const ir::TensorId> reads) {
  for (const ir::TensorId read : reads) {
    const auto producer = group_of_.find(read);
    if (producer != group_of_.end() && producer->second == group) continue;
    if (groups_[group].reads.insert(read).second && groups_[group].open) readers_[read].push_back(group);
    if (producer == group_of_.end()) continue;
    int& first_reader = groups_[producer->second].first_reader;
    first_reader = std::min(first_reader, groups_[group].time);
  }
}

std::vector<std::vector<int>> Grouping::candidate_orders(const Node& node, int group) const {
  std::vector<std::vector<int>> orders;
  const auto offer = [&](const std::vector<int>& order) {
    if (std::ranges::count(orders, order) == 0) orders.push_back(order);
  };
  offer(node.write_order);
  offer(node.read_order);
  for (const Node::Read& read : node.reads) {
    const dataflow::Member* member = groups_[group].segment.member_for(read.tensor);
    if (member == nullptr) continue;
    const std::vector<int64_t> strides = node.strides_in(position_in(graph_, *member, read.at), guards_);
    std::vector<int> order = dataflow::order_by_stride(strides);
    offer(order);
    const bool rows_first = groups_[group].segment.frame.reduces_innermost();
    std::ranges::stable_partition(order, [&](int d) { return (strides[d] != 0) == rows_first; });
    offer(order);
  }
  offer(layout::row_major_order(node.extents.size()));
  return orders;
}

bool Grouping::reads_in_place(const Node& node, int group, const dataflow::Member& as,
                              const dataflow::Frame& frame) const {
  const Expr position = as.padding ? node.padded(*as.padding).position(as.order) : node.position(as.order);
  return std::ranges::all_of(node.reads, [&](const Node::Read& read) {
    const dataflow::Member* member = groups_[group].segment.member_for(read.tensor);
    if (member == nullptr) return true;
    if (const auto* reduce = graph_[read.tensor].as<ir::Reduce>()) {
      if (reduce->per_block || (ir::field_count(reduce->kind) > 1 && !read.at.back().constant()))
        return false;
    }
    if (member->role == Role::Elements)
      return as.role != Role::Rows && position_in(graph_, *member, read.at) == position;
    const dataflow::Frame& rows = member->frame ? *member->frame : frame;
    if (as.role != Role::Rows) return position_in(graph_, *member, read.at) == rows.row_of(position);
    const dataflow::Frame& own = as.frame ? *as.frame : frame;
    const std::optional<Expr> subrows = rows == own ? Expr(1) : rows.subrows_in(own);
    return subrows && position_in(graph_, *member, read.at) == position / *subrows;
  });
}

std::optional<Grouping::Fit> Grouping::fit_reduction(const Node& node, int index,
                                                     const std::vector<int>& order) {
  const Group& group = groups_[index];
  const dataflow::Frame& frame = group.segment.frame;
  const dataflow::Frame own = node.frame(order);
  Fit fit{index, {node.tensor, Role::RowReduction, order}};
  if (own.elements() != frame.elements() || !reads_in_place(node, index, fit.member, frame))
    return std::nullopt;
  if (!group.reduces()) return group.transposes ? std::nullopt : std::optional(fit);
  if (own == frame) return fit;
  const bool in_block_rows = own.reduces_innermost() && frame.reduces_innermost() && !group.row_blocks;
  if (own.reduces_innermost() != frame.reduces_innermost() || in_block_rows) {
    if (auto whole = in_block_rows ? fit_along_rows(node, fit) : fit_across_rows(node, fit)) return whole;
  }
  if (node.keeps_rows_on_chip()) return std::nullopt;
  fit.first_step = node.first_step(graph_, order, frame, guards_);
  if (fit.first_step) return fit;
  if (in_block_rows) fit.first_step = node.first_step_within(graph_, order, frame, guards_);
  return fit.first_step ? fit_along_rows(*fit.first_step, fit) : std::nullopt;
}

std::optional<Grouping::Fit> Grouping::fit_along_rows(const Node& node, Fit fit) {
  const dataflow::KernelSegment& segment = groups_[fit.group].segment;
  const dataflow::Frame own = node.frame(fit.member.order);
  if (own == segment.frame) return fit;
  const dataflow::Frame* second = segment.second_frame();
  if (second != nullptr ? own == *second : schedule::can_reduce_subrows(segment.frame, own, guards_)) {
    fit.member.frame = own;
    return fit;
  }
  // Longer rows make fewer blocks, which only a second pass over them is worth.
  fit.rows = Fit::Rows::Divide;
  const bool takes_over = second == nullptr && node.keeps_rows_on_chip() &&
                          schedule::can_reduce_subrows(own, segment.frame, guards_);
  return takes_over ? std::optional(fit) : std::nullopt;
}

std::optional<Grouping::Fit> Grouping::fit_across_rows(const Node& node, Fit fit) {
  const Group& group = groups_[fit.group];
  const dataflow::Frame& frame = group.segment.frame;
  std::vector<ir::TensorId> crossing;
  for (const dataflow::Member& member : group.segment.members) {
    if (member.role == (frame.reduces_innermost() ? Role::CrossReduction : Role::RowReduction))
      crossing.push_back(member.tensor);
  }
  dataflow::Frame own = node.frame(fit.member.order);
  if (!frame.reduces_innermost()) {
    fit.rows = Fit::Rows::Cross;
    return group.row_blocks && schedule::can_reduce_across(own, frame, graph_, crossing, target_, guards_)
               ? std::optional(fit)
               : std::nullopt;
  }
  if (const dataflow::Frame* second = group.segment.second_frame(); second != nullptr && own != *second) {
    fit.first_step = node.first_step(graph_, fit.member.order, *second, guards_);
    if (!fit.first_step) return std::nullopt;
    own = *second;
  }
  crossing.push_back(node.tensor);
  fit.member.role = Role::CrossReduction;
  fit.member.frame = own;
  return !group.row_blocks && schedule::can_reduce_across(frame, own, graph_, crossing, target_, guards_)
             ? std::optional(fit)
             : std::nullopt;
}

std::optional<Grouping::Fit> Grouping::fit_in_order(const Node& node, int index,
                                                    const std::vector<int>& order) {
  if (graph_[node.tensor].as<ir::Reduce>() != nullptr) return fit_reduction(node, index, order);
  const Group& group = groups_[index];
  const dataflow::Frame& frame = group.segment.frame;
  const Expr elements = product(node.extents);
  // A reduction kernel transposes only if it goes by tiles.
  const bool coalesced = !group.reduces() || !node.transposes_in(order);
  Fit fit{index, {node.tensor, Role::Elements, order}};
  if (elements == frame.elements() && coalesced && reads_in_place(node, index, fit.member, frame)) return fit;
  fit.member.role = Role::Rows;
  if (!group.reduces() || group.row_blocks) return std::nullopt;
  if (elements != frame.rows()) {
    const dataflow::Frame* second = group.segment.second_frame();
    if (second == nullptr || group.cross_blocks || elements != second->rows()) return std::nullopt;
    fit.member.frame = *second;
  }
  return reads_in_place(node, index, fit.member, frame) ? std::optional(fit) : std::nullopt;
}

bool Grouping::fits_ordered_rows(const Node& node, int index, const dataflow::Member& as) const {
  const Group& group = groups_[index];
  const dataflow::Frame& frame = group.segment.frame;
  const dataflow::Frame own = as.padding ? node.padded(*as.padding).frame(as.order) : node.frame(as.order);
  const bool has_rows = node.orders || as.reduces();
  const bool has_shape = has_rows && group.reduces()
                             ? own == frame
                             : own.elements() == (as.role == Role::Rows ? frame.rows() : frame.elements());
  return has_shape && (as.role != Role::Elements || !node.transposes_in(as.order)) &&
         reads_in_place(node, index, as, frame);
}

std::optional<Grouping::Fit> Grouping::fit_in_ordered_rows(const Node& node, int index, bool is_producer) {
  const Group& group = groups_[index];
  const dataflow::KernelSegment& segment = group.segment;
  const auto* reduce = graph_[node.tensor].as<ir::Reduce>();
  if (!segment.orders_rows) {
    // The scan of a long row's runs stays out of the kernel for their totals, so that it can add its carry.
    const bool has_plain_rows = !group.transposes && !group.row_blocks && !segment.reduces_in_tiles &&
                                segment.second_frame() == nullptr;
    if (!is_producer || !has_plain_rows) return std::nullopt;
  }
  if (reduce != nullptr && std::ranges::count(node.reduced, true) < std::ssize(reduce->dims))
    return std::nullopt;
  const bool has_rows = node.orders || reduce != nullptr;
  const auto reads_elements = [&](const Node::Read& read) {
    const dataflow::Member* member = segment.member_for(read.tensor);
    return member != nullptr && member->role == Role::Elements;
  };
  const bool may_pad = segment.orders_rows && std::ranges::any_of(node.reads, reads_elements);
  for (const std::vector<int>& order :
       is_producer ? candidate_orders(node, index) : std::vector(1, node.write_order)) {
    dataflow::Member as{node.tensor, reduce != nullptr ? Role::RowReduction : Role::Elements, order};
    if (fits_ordered_rows(node, index, as)) return Fit{index, as};
    if (const dataflow::Member once{node.tensor, Role::Rows, order};
        is_producer && !has_rows && fits_ordered_rows(node, index, once))
      return Fit{index, once};
    for (int d = 0; may_pad && d < std::ssize(order); ++d) {
      const Expr others = product(node.padded({d, 1}).extents);
      if ((has_rows && !node.reduced[d]) || !dataflow::divides(others, segment.frame.elements())) continue;
      as.padding = {d, segment.frame.elements() / others};
      if (fits_ordered_rows(node, index, as) && guards_.holds(le(node.extents[d], as.padding->extent)))
        return Fit{index, as};
    }
  }
  return std::nullopt;
}

/// The orders in which the node would read the same element of a tensor as some member does at the same time.
std::vector<std::vector<int>> Grouping::orders_in_step(const Node& node, int index) const {
  const Group& group = groups_[index];
  std::vector<std::vector<int>> orders{node.read_order};
  std::vector<int> other = layout::row_major_order(node.extents.size());
  // Unless it transposes, the group goes through what it reads as that lies in memory.
  for (bool more = group.transposes && other.size() <= kMostDimsPermuted; more;
       more = std::ranges::next_permutation(other).found) {
    if (other != node.read_order) orders.push_back(other);
  }
  std::erase_if(orders, [&](const std::vector<int>& order) {
    return std::ranges::none_of(group.segment.members, [&](const dataflow::Member& member) {
      return member.role != Role::Rows &&
             node.shares_a_read(graph_, order, nodes_.at(member.tensor), member.order);
    });
  });
  return orders;
}

std::optional<Grouping::Fit> Grouping::fit_in_tiles(const Node& node, int index, bool is_producer) {
  const Group& group = groups_[index];
  const auto merges_states = [&](ir::TensorId id) {
    return graph_[id].as<ir::Reduce>() != nullptr && graph_[id].as<ir::Reduce>()->merges_states;
  };
  if (target_.max_tile_elements == 0 || merges_states(node.tensor) ||
      std::ranges::any_of(group.segment.members, merges_states, &dataflow::Member::tensor))
    return std::nullopt;
  std::vector<std::vector<int>> orders;
  if (product(node.extents) == group.segment.frame.elements()) orders = orders_in_step(node, index);
  if (is_producer) std::ranges::copy(candidate_orders(node, index), std::back_inserter(orders));
  for (const std::vector<int>& order : orders) {
    auto fit = graph_[node.tensor].as<ir::Reduce>() != nullptr ? fit_reduction_in_tiles(node, index, order)
                                                               : fit_tensor_in_tiles(node, index, order);
    if (fit) return fit;
  }
  return std::nullopt;
}

std::optional<Grouping::Fit> Grouping::fit_reduction_in_tiles(const Node& node, int index,
                                                              const std::vector<int>& order) {
  const Group& group = groups_[index];
  const bool has_tiles = group.transposes || group.segment.reduces_in_tiles;
  Fit fit{.group = index, .member = {node.tensor, Role::RowReduction, order}, .in_tiles = true};
  dataflow::Frame own = node.frame(order);
  if ((!has_tiles && !(group.reduces() && node.keeps_rows_on_chip())) ||
      own.elements() != group.segment.frame.elements() ||
      !reads_in_place(node, index, fit.member, group.segment.frame))
    return std::nullopt;
  const auto fits_with = [&](const std::optional<dataflow::Frame>& across) {
    std::vector<dataflow::Frame> frames = group.reduced_frames();
    if (!frames.empty() && own != frames.front()) fit.member.frame = own;
    frames.push_back(own);
    return schedule::can_reduce_in_tiles(frames, across, target_, guards_);
  };
  const std::optional<dataflow::Frame> across = group.frame_of_states(graph_);
  if (own != across && fits_with(across)) return fit;

  if (!has_tiles || node.keeps_rows_on_chip() ||
      (!across && std::ranges::count(group.reduced_frames(), own) > 0) ||
      (node.scope != dataflow::Scope::Grid && !guards_.holds(le(kFewestElementsAcrossTiles, own.elements()))))
    return std::nullopt;
  if (across && own != across) {
    fit.first_step = node.first_step(graph_, order, *across, guards_);
    if (!fit.first_step) return std::nullopt;
    own = *across;
  }
  fit.member.frame.reset();
  fit.across_tiles = true;
  return fits_with(own) ? std::optional(fit) : std::nullopt;
}

std::optional<Grouping::Fit> Grouping::fit_tensor_in_tiles(const Node& node, int index,
                                                           const std::vector<int>& order) {
  const Group& group = groups_[index];
  const dataflow::Frame& frame = group.segment.frame;
  const std::vector<dataflow::Frame> frames = group.reduced_frames();
  const std::optional<dataflow::Frame> across = group.frame_of_states(graph_);
  const bool has_tiles = group.segment.reduces_in_tiles;
  const Expr elements = product(node.extents);
  Fit fit{.group = index, .member = {node.tensor, Role::Elements, order}, .in_tiles = group.reduces()};
  if (elements == frame.elements()) {
    // The pieces of a cat do better in a kernel of their own.
    const bool fits =
        has_tiles || (!node.concatenates && (group.transposes || node.transposes_in(order)) &&
                      (frames.empty() || schedule::can_reduce_in_tiles(frames, across, target_, guards_)));
    return fits && reads_in_place(node, index, fit.member, frame) ? std::optional(fit) : std::nullopt;
  }
  fit.member.role = Role::Rows;
  for (const dataflow::Frame& rows : frames) {
    fit.member.frame = rows == frame ? std::nullopt : std::optional(rows);
    if (has_tiles && rows != across && elements == rows.rows() &&
        reads_in_place(node, index, fit.member, frame))
      return fit;
  }
  return std::nullopt;
}

}  // namespace meshfuse::fuse
