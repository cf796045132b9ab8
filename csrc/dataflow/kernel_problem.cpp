#include "dataflow/kernel_problem.h"

#include <algorithm>
#include <numeric>

#include "dataflow/interleavings.h"
#include "ir/dim_mapping.h"
#include "ir/op_info.h"
#include "layout/memory_order.h"
#include "symbolic/linearize.h"

namespace meshfuse::dataflow {
namespace {

using Role = Member::Role;

/// A scan, a sort or a reduction says which roots are reduced; otherwise the finest division of the frame is
/// best.
const Member* reference_of(const ir::Graph& graph, const MemoryMap& memory, const KernelSegment& segment) {
  return &*std::ranges::max_element(segment.members, {}, [&](const Member& member) {
    const bool has_own_axes =
        member.role == Role::Elements && !segment.peers && memory.is_stored_by_other_axes(member.tensor);
    return std::tuple(ir::ordered_dim(graph[member.tensor]) && !member.padding,
                      member.role == Role::RowReduction && !member.frame,
                      member.role != Role::Rows && member.role != Role::Merge, has_own_axes,
                      member.order.size());
  });
}

const Member* hand_scheduled(const ir::Graph& graph, const KernelSegment& segment) {
  const Member& last = segment.members.back();
  return graph[last.tensor].hand_schedule.empty() ? nullptr : &last;
}

layout::Shape extents_of(const layout::Domain& domain, std::span<const layout::AxisId> axes) {
  layout::Shape extents;
  for (const layout::AxisId axis : axes) extents.push_back(domain[axis].extent);
  return extents;
}

}  // namespace

KernelProblem::KernelProblem(const ir::Graph& graph, const MemoryMap& memory, const KernelSegment& segment)
    : graph(graph),
      memory(memory),
      segment(segment),
      reference(reference_of(graph, memory, segment)),
      by_hand(hand_scheduled(graph, segment)),
      iterated(iterated_tensor(graph, reference->tensor, reference->role == Role::Scatter)),
      start(graph[iterated].layout(memory.contains(iterated) ? memory[iterated].allocation
                                                             : layout::Allocation{})),
      flow(graph, [&memory](ir::TensorId id) { return memory.contains(id); }) {
  for (const ir::TensorId id : segment.never_loaded) flow.rule_out(id);
  choose_roots();
  if (segment.merges()) add_root_of_states();
  if (segment.peers) place = Expr::variable("place", segment.peers->rows_per_tile * segment.peers->pitch);
  for (const Member& member : segment.members) {
    if (member.reduces()) add_reduction(member);
    for (size_t copy = 0; !member.reduces() && copy < copies_.size(); ++copy)
      add_member(member, copies_[copy]);
  }
  list_accesses();
  interleavings = find_interleavings(accesses, domain, flow);

  for (ValueId id = 0; id < flow.size(); ++id) {
    const Value& value = flow[id];
    layout::RootSet varies = domain.roots_in(value.expr);
    if (value.kind == Value::Kind::Load) varies |= domain.roots_in(load_access(id).offset);
    for (const ValueId input : flow.inputs_of(id)) varies |= value_roots_[input];
    const layout::RootSet all = (layout::RootSet{1} << domain.root_count()) - 1;
    const layout::RootSet kept = all & ~value.reduced & ~(states ? reduced : 0);
    const bool has_own_roots = value.kind == Value::Kind::Reduction || value.kind == Value::Kind::Received;
    const bool has_whole_rows = value.kind == Value::Kind::Reduction && is_ordering(id);
    value_roots_.push_back(has_whole_rows ? all : has_own_roots ? kept : varies);
  }
}

// Roots start as the reference's dims, in its order, or as its stored axes. A factor that is written out is
// then taken off its root, a window shortens its root, and each copy is indexed back to the tensor's dims.
void KernelProblem::choose_roots() {
  const bool by_stored_axes = reference->role == Role::Elements && by_hand == nullptr && !segment.peers &&
                              !segment.orders_rows && memory.is_stored_by_other_axes(iterated);
  for (const int d : reference->order) frame_axes_.push_back(start.local[d]);
  if (segment.second_frame() != nullptr || segment.merges()) {
    split_at_runs();
    reduced = segment.frame.reduced_among(extents_of(start.domain, frame_axes_));
  } else if (const std::optional<int> dim = ir::ordered_dim(graph[reference->tensor])) {
    reduced = layout::RootSet{1} << (std::ranges::find(reference->order, *dim) - reference->order.begin());
  } else if (reference->reduces()) {
    for (size_t root = 0; root < frame_axes_.size(); ++root) {
      if (std::ranges::count(graph[reference->tensor].as<ir::Reduce>()->dims, reference->order[root]) > 0)
        reduced |= layout::RootSet{1} << root;
    }
  }
  if (by_stored_axes) {
    for (const int axis : layout::explicit_order(memory[iterated].allocation.order, start.stored.size()))
      root_axes.push_back(start.stored[axis]);
  } else {
    root_axes = frame_axes_;
  }
  std::vector<layout::AxisId> without_loops;
  int64_t copies = 1;
  for (const auto& [root, ways, inner] : segment.written_out) {
    const layout::SplitAxes runs = start.domain.split(root_axes[root], inner, true);
    const layout::SplitAxes turns = start.domain.split(runs.outer, ways, true);
    root_axes[root] = start.domain.merge(turns.outer, runs.inner);
    without_loops.push_back(turns.inner);
    copies *= ways;
  }
  std::vector<Expr> indices;
  for (int root = 0; root < std::ssize(root_axes); ++root) {
    const auto found = std::ranges::find(segment.windows, root, &Window::root);
    const Window window =
        found != segment.windows.end() ? *found : Window{root, 0, start.domain[root_axes[root]].extent};
    indices.push_back(segment.peers ? add_root_among_peers(window.extent)
                                    : window.start + domain[domain.add_root(window.extent)].index);
  }
  stores_in_part = !segment.windows.empty();
  without_loops.insert(without_loops.begin(), root_axes.begin(), root_axes.end());
  for (int64_t copy = 0; copy < copies; ++copy) {
    indices.resize(root_axes.size());
    int64_t others = copies;
    for (const WrittenOut& factor : segment.written_out)
      indices.emplace_back(copy / (others /= factor.ways) % factor.ways);
    layout::LoopIndexing& indexing =
        copies_.emplace_back(start.domain.index(without_loops, indices)).of_start;
    // Only stored axes have padding. Windows lie within their dims, even where their ranges do not show it.
    if (!by_stored_axes) indexing.predicates.clear();
  }
}

// Peers that only exchange the states of rows need not agree on the columns, which can then be peeled.
Expr KernelProblem::add_root_among_peers(const Expr& own_extent) {
  const bool is_column = (reduced >> domain.root_count() & 1) != 0;
  const Expr extent =
      is_column && !sends_elements() ? own_extent : segment.peers->group.on_fullest_device(own_extent);
  Expr index = domain[domain.add_root(extent)].index;
  // A root of at most one element vanishes from offsets, so its bound has to hold for every access.
  const Expr is_held = extent.range().max <= 1 ? lt(0, own_extent) : lt(index, own_extent);
  if (is_held != 1) {
    element_bounds.push_back({is_held, domain.roots_in(is_held)});
    if (!is_column) row_bounds.push_back(element_bounds.back());
  }
  if (extent == own_extent || index.constant()) return index;
  Expr own = Expr::variable("own", own_extent);
  if (!own.constant()) padded_roots_[own] = index;
  return own;
}

// Rows of [32, 40] and subrows of [320, 4], over dims of [2, 16, 40], give axes of [2, 16, 10, 4]. Where the
// dims do not suit the runs, they give way: the runs alone always have common axes.
void KernelProblem::split_at_runs() {
  layout::Shape runs = segment.frame.extents();
  for (const Member& member : segment.members) {
    if (member.frame) runs = common_axes(runs, member.frame->extents()).value();
  }
  layout::Shape dims = extents_of(start.domain, frame_axes_);
  const layout::Shape axes = common_axes(dims, runs).value_or(runs);
  std::erase(dims, 1);
  if (axes == dims) return;
  layout::AxisId rest = start.domain.merge(frame_axes_);
  frame_axes_.resize(axes.size());
  for (size_t i = axes.size(); i-- > 1;) {
    const layout::SplitAxes parts = start.domain.split(rest, axes[i], true);
    frame_axes_[i] = parts.inner;
    rest = parts.outer;
  }
  frame_axes_.front() = rest;
}

void KernelProblem::add_root_of_states() {
  const ir::Tensor& merge = graph[std::ranges::find(segment.members, Role::Merge, &Member::role)->tensor];
  const Expr count =
      product(ir::entries_at(graph[merge.operands[0]].layout().extents(), merge.as<ir::Reduce>()->dims));
  states = domain.add_root(count);
  root_axes.push_back(start.domain.merge({}));  // it is no axis of the tensor
}

layout::RootSet KernelProblem::along_rows_of(const Member& member) const {
  return member.frame ? member.frame->reduced_among(extents_of(start.domain, frame_axes_)) : reduced;
}

Expr KernelProblem::position_over(const Copy& copy, layout::RootSet roots) const {
  Expr position = 0;
  for (size_t i = 0; i < frame_axes_.size(); ++i) {
    const layout::AxisId axis = frame_axes_[i];
    if ((roots >> i & 1) != 0)
      position = position * start.domain[axis].extent + copy.of_start.by_axis.at(axis);
  }
  return position;
}

Coordinates KernelProblem::coordinates_of(const Member& member, const Copy& copy) const {
  const ir::Tensor& tensor = graph[member.tensor];
  const std::vector<layout::LocalDim> dims =
      iterated_dims(graph, member.tensor, member.role == Role::Scatter);
  Coordinates at(dims.size());
  // Gives the member's dims, or those that it does or does not reduce, a row-major position.
  const auto spread = [&](const Expr& position, std::optional<bool> only_reduced = std::nullopt) {
    std::vector<int> chosen;
    layout::Shape extents;
    for (const int d : member.order) {
      if (only_reduced && (std::ranges::count(tensor.as<ir::Reduce>()->dims, d) > 0) != *only_reduced)
        continue;
      chosen.push_back(d);
      extents.push_back(member.padding && member.padding->dim == d ? member.padding->extent
                                                                   : dims[d].extent());
    }
    const std::vector<Expr> local = delinearize(position, extents);
    for (size_t i = 0; i < chosen.size(); ++i) at[chosen[i]] = dims[chosen[i]].to_global(local[i]);
  };
  const layout::RootSet along_rows = along_rows_of(member);
  if (&member == reference) {
    for (int d = 0; d < std::ssize(at); ++d) at[d] = copy.of_start.by_axis.at(d);
  } else if (member.reduces()) {
    spread(member.role == Role::Merge ? domain[*states].index : position_over(copy, along_rows), true);
    spread(position_over(copy, ~along_rows), false);
  } else {
    spread(position_over(copy, member.role == Role::Rows ? ~along_rows : ~layout::RootSet{0}));
  }
  for (size_t d = 0; d < at.size() && !padded_roots_.empty(); ++d) at[d] = substitute(at[d], padded_roots_);
  return at;
}

Expr KernelProblem::has_element(const Member& member, const Coordinates& at) const {
  if (!member.padding) return 1;
  const layout::LocalDim dim = iterated_dims(graph, member.tensor, false)[member.padding->dim];
  return lt(dim.to_local(at[member.padding->dim]), dim.extent());
}

// The two words of a sort's keys are two members with one state.
ValueId KernelProblem::add_ordering(const Member& member, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = graph[member.tensor];
  const std::vector<ValueId> operands = flow.ordered_operands(member.tensor, at, mask);
  const auto sibling = std::ranges::find_if(reductions, [&](ValueId id) {
    return graph[flow[id].tensor].op == tensor.op && flow[id].operands == operands &&
           flow[id].expr == negation(mask);
  });
  if (sibling != reductions.end()) return flow.field(*sibling, tensor.result);
  reductions.push_back(flow.state_of(member.tensor, operands, 1, reduced, mask));
  return flow.field(reductions.back(), tensor.result);
}

void KernelProblem::enter(const Copy& copy) {
  for (const auto& [tensor, value] : copy.members) flow.define(tensor, value);
}

void KernelProblem::add_member(const Member& member, Copy& copy) {
  if (graph[member.tensor].as<ir::PeerReshard>() != nullptr) return add_peer_reshard(member, copy);
  const Coordinates at = coordinates_of(member, copy);
  enter(copy);
  if (member.role == Role::Scatter) {
    const Dataflow::Addend target = flow.scatter(member.tensor, at);
    stores.push_back({member.tensor, member.role, target.value, target.at, target.mask,
                      graph[member.tensor].as<ir::Scatter>()->adds});
    return;
  }
  const Expr is_not_padding = both(copy.of_start.in_range(), has_element(member, at));
  const ValueId value = ir::ordered_dim(graph[member.tensor])
                            ? add_ordering(member, at, is_not_padding)
                            : flow.compute(member.tensor, at, is_not_padding);
  copy.members.emplace_back(member.tensor, value);
  add_store({member.tensor, member.role, value, at, is_not_padding});
}

void KernelProblem::add_reduction(const Member& member) {
  const ir::Tensor& tensor = graph[member.tensor];
  const auto& op = std::get<ir::Reduce>(tensor.op);
  if (op.per_block && !block) block = Expr::variable("block", tensor.shape[0]);
  struct Result {
    Coordinates at;
    std::vector<Copy*> copies;  ///< that differ only in what is reduced
    std::vector<ValueId> operands;
    Expr mask;  ///< a kernel that pads has just one copy
  };
  std::vector<Result> results;
  for (Copy& copy : copies_) {
    const Coordinates at = coordinates_of(member, copy);
    Coordinates kept;
    if (op.per_block) kept.push_back(*block);
    for (int d = 0; d < std::ssize(at); ++d) {
      if (std::ranges::count(op.dims, d) == 0) kept.push_back(at[d]);
    }
    auto result = std::ranges::find(results, kept, &Result::at);
    if (result == results.end()) result = results.insert(result, {std::move(kept)});
    result->copies.push_back(&copy);
    enter(copy);
    result->mask = has_element(member, at);
    std::ranges::copy(flow.addends(member.tensor, at, result->mask), std::back_inserter(result->operands));
  }
  const int fields = ir::field_count(op.kind);
  for (Result& result : results) {
    const ValueId state = flow.state_of(
        member.tensor, std::move(result.operands), std::ssize(result.copies),
        member.role == Role::Merge ? domain[*states].roots : along_rows_of(member), result.mask);
    for (Copy* copy : result.copies) copy->members.emplace_back(member.tensor, state);
    if (std::ranges::count(reductions, state) == 0) reductions.push_back(state);
    for (int field = 0; field < fields && memory[member.tensor].buffer; ++field) {
      Coordinates at = result.at;
      if (fields > 1) at.emplace_back(field);
      add_store({member.tensor, member.role, flow.field(state, field), std::move(at)});
    }
  }
}

void KernelProblem::add_peer_reshard(const Member& member, Copy& copy) {
  PeerPoint point{coordinates_of(member, copy), 1, place, member.role == Role::Rows, reduced};
  for (const auto& bound : point.is_row ? row_bounds : element_bounds)
    point.is_held = both(point.is_held, bound.condition);
  enter(copy);
  add_messages(graph, member.tensor, point, flow, messages);
  const int last = static_cast<int>(messages.size()) - 1;
  for (const Message::Delivery& delivery : messages[last].deliveries)
    add_store({member.tensor, Role::Delivery, delivery.value, delivery.at, delivery.mask, false, last});
  if (!messages[last].arrival) return;
  copy.members.emplace_back(member.tensor, *messages[last].arrival);
  enter(copy);
  const int fields = ir::field_count(graph[member.tensor]);
  for (int field = 0; field < fields; ++field) {
    Coordinates at = point.at;
    if (fields > 1) at.emplace_back(field);
    add_store({member.tensor, member.role, flow.read(member.tensor, at), at});
  }
}

void KernelProblem::add_store(Store store) {
  const Storage& storage = memory[store.tensor];
  const auto is_same = [&](const Store& other) {
    return other.tensor == store.tensor && other.at == store.at && store.role != Role::Delivery;
  };
  if (!storage.buffer || std::ranges::any_of(stores, is_same)) return;
  const Value& value = flow[store.value];
  const bool changes_nothing =
      storage.overwrites && value.kind == Value::Kind::Load && value.expr == store.mask &&
      memory[value.tensor].buffer == storage.overwrites &&
      memory.offset(graph, value.tensor, value.coordinates) == memory.offset(graph, store.tensor, store.at);
  if (changes_nothing) {
    stores_in_part = true;
  } else {
    stores.push_back(std::move(store));
  }
}

void KernelProblem::list_accesses() {
  const auto add = [&](ir::TensorId tensor, const Coordinates& at, const Expr& mask) -> Access& {
    return accesses.emplace_back(Access{.tensor = tensor,
                                        .dtype = graph[tensor].dtype,
                                        .at = at,
                                        .offset = memory.offset(graph, tensor, at),
                                        .mask = mask,
                                        .address = memory[tensor].address});
  };
  for (ValueId id = 0; id < flow.size(); ++id) {
    if (flow[id].kind == Value::Kind::Load)
      add(flow[id].tensor, flow[id].coordinates, flow[id].expr).load = id;
  }
  for (const int store : all_stores()) {
    Access& access = add(stores[store].tensor, stores[store].at, stores[store].mask);
    access.is_store = true;
    access.store = store;
  }
}

const Access& KernelProblem::load_access(ValueId load) const {
  return *std::ranges::find(accesses, load, &Access::load);
}

const Interleaving* KernelProblem::interleaving_of(const Access& access) const {
  const auto has_it = [&](const Interleaving& interleaving) {
    return std::ranges::any_of(interleaving.accesses, [&](int position) {
      const Access& other = accesses[position];
      return other.is_store == access.is_store && other.load == access.load && other.store == access.store;
    });
  };
  const auto found = std::ranges::find_if(interleavings, has_it);
  return found == interleavings.end() ? nullptr : &*found;
}

ir::Reduce KernelProblem::op_of(ValueId reduction) const {
  const ir::Tensor& tensor = graph[flow[reduction].tensor];
  if (!spans_mesh(reduction)) return *tensor.as<ir::Reduce>();
  return {.kind = tensor.as<ir::PeerReshard>()->combines.value(), .merges_states = true};
}

bool KernelProblem::is_ordering(ValueId reduction) const {
  return ir::ordered_dim(graph[flow[reduction].tensor]).has_value();
}

bool KernelProblem::sends_elements() const {
  return std::ranges::any_of(segment.members, [&](const Member& member) {
    return member.role == Role::Elements && graph[member.tensor].as<ir::PeerReshard>() != nullptr;
  });
}

std::vector<ValueId> KernelProblem::loads_behind(std::span<const int> some_stores) const {
  std::vector<ValueId> targets;
  for (const int store : some_stores) {
    targets.push_back(stores[store].value);
    for (const Expr& e : stores[store].at) std::ranges::copy(flow.bounded_in(e), std::back_inserter(targets));
  }
  std::vector<ValueId> loads = flow.needed_by(targets, [](ValueId) { return false; });
  std::erase_if(loads, [&](ValueId id) { return flow[id].kind != Value::Kind::Load; });
  return loads;
}

std::vector<int> KernelProblem::all_stores() const {
  std::vector<int> positions(stores.size());
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

std::vector<int> KernelProblem::stores_with_role(std::initializer_list<Role> roles) const {
  std::vector<int> chosen = all_stores();
  std::erase_if(chosen, [&](int store) { return std::ranges::count(roles, stores[store].role) == 0; });
  return chosen;
}

std::vector<layout::AxisId> KernelProblem::roots(bool want_reduced) const {
  std::vector<layout::AxisId> chosen;
  for (layout::AxisId root = 0; root < domain.root_count(); ++root) {
    if (root != states && domain[root].extent != 1 && ((domain[root].roots & reduced) != 0) == want_reduced)
      chosen.push_back(root);
  }
  return chosen;
}

layout::RootSet KernelProblem::roots_of(const Expr& e) const {
  layout::RootSet varies = domain.roots_in(e);
  for (const ValueId index : flow.bounded_in(e)) varies |= value_roots_[index];
  return varies;
}

Expr KernelProblem::is_empty() const {
  if (segment.peers) return 0;   // its peers wait for it all the same
  if (stores.empty()) return 1;  // this rank needs none of what it would compute
  if (reductions.empty()) return eq(segment.frame.elements(), 0);
  Expr empty = 1;
  for (const Store& store : stores) {
    const Expr count =
        store.role == Role::Scatter ? segment.frame.elements() : graph[store.tensor].layout().element_count();
    empty = both(empty, eq(count, 0));
  }
  return empty;
}

}  // namespace meshfuse::dataflow
