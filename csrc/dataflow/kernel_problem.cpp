#include "dataflow/kernel_problem.h"

#include <algorithm>
#include <numeric>

#include "layout/memory_order.h"
#include "symbolic/linearize.h"

namespace meshfuse::dataflow {
namespace {

using Role = Member::Role;

bool is_stored_by_other_axes(const MemoryMap& memory, ir::TensorId id) {
  return memory.contains(id) && !memory[id].allocation.steps.empty();
}

/// A reduction says which roots are reduced; otherwise the finest division of the frame is best.
const Member* reference_of(const MemoryMap& memory, const KernelSegment& segment) {
  return &*std::ranges::max_element(segment.members, {}, [&](const Member& member) {
    const bool is_blocked = member.role == Role::Elements && is_stored_by_other_axes(memory, member.tensor);
    return std::tuple(member.role == Role::RowReduction, member.role != Role::Rows, is_blocked,
                      member.order.size());
  });
}

const Member* hand_scheduled(const ir::Graph& graph, const KernelSegment& segment) {
  const Member& last = segment.members.back();
  return graph[last.tensor].hand_schedule.empty() ? nullptr : &last;
}

}  // namespace

KernelProblem::KernelProblem(const ir::Graph& graph, const MemoryMap& memory, const KernelSegment& segment)
    : graph(graph),
      memory(memory),
      segment(segment),
      reference(reference_of(memory, segment)),
      by_hand(hand_scheduled(graph, segment)),
      iterated(iterated_tensor(graph, reference->tensor, reference->role == Role::Scatter)),
      start(graph[iterated].layout(memory.contains(iterated) ? memory[iterated].allocation
                                                             : layout::Allocation{})),
      flow(graph, [&memory](ir::TensorId id) { return memory.contains(id); }) {
  choose_roots();
  for (const Member& member : segment.members) add_member(member);
  list_accesses();

  for (ValueId id = 0; id < flow.size(); ++id) {
    const Value& value = flow[id];
    layout::RootSet varies = domain.roots_in(value.expr);
    if (value.kind == Value::Kind::Load) varies |= domain.roots_in(load_access(id).offset);
    for (const ValueId input : flow.inputs_of(id)) varies |= value_roots_[input];
    const layout::RootSet all = (layout::RootSet{1} << domain.root_count()) - 1;
    value_roots_.push_back(value.kind == Value::Kind::Reduction ? all & ~value.reduced : varies);
  }
}

void KernelProblem::choose_roots() {
  if (reference->role == Role::Elements && by_hand == nullptr && is_stored_by_other_axes(memory, iterated)) {
    for (const int axis : layout::explicit_order(memory[iterated].allocation.order, start.stored.size()))
      root_axes.push_back(start.stored[axis]);
  } else {
    for (const int d : reference->order) root_axes.push_back(start.local[d]);
  }
  std::vector<Expr> indices;
  for (const layout::AxisId axis : root_axes)
    indices.push_back(domain[domain.add_root(start.domain[axis].extent)].index);
  of_start_ = start.domain.index(root_axes, indices);
  for (int root = 0; reference->reduces() && root < domain.root_count(); ++root) {
    if (std::ranges::count(graph[reference->tensor].as<ir::Reduce>()->dims, reference->order[root]) > 0)
      reduced |= domain[root].roots;
  }
}

Expr KernelProblem::position_over(layout::RootSet roots) const {
  Expr position = 0;
  for (size_t i = 0; i < reference->order.size(); ++i) {
    const layout::AxisId dim = start.local[reference->order[i]];
    if ((roots >> i & 1) != 0) position = position * start.domain[dim].extent + of_start_.by_axis.at(dim);
  }
  return position;
}

void KernelProblem::add_member(const Member& member) {
  const ir::Tensor& tensor = graph[member.tensor];
  const std::vector<layout::LocalDim> dims =
      iterated_dims(graph, member.tensor, member.role == Role::Scatter);
  Coordinates at(dims.size());
  // Gives the member's dims, or those that it does or does not reduce, the position over some roots.
  const auto spread = [&](layout::RootSet roots, std::optional<bool> only_reduced = std::nullopt) {
    std::vector<int> chosen;
    layout::Shape extents;
    for (const int d : member.order) {
      if (only_reduced && (std::ranges::count(tensor.as<ir::Reduce>()->dims, d) > 0) != *only_reduced)
        continue;
      chosen.push_back(d);
      extents.push_back(dims[d].extent());
    }
    const std::vector<Expr> local = delinearize(position_over(roots), extents);
    for (size_t i = 0; i < chosen.size(); ++i) at[chosen[i]] = dims[chosen[i]].to_global(local[i]);
  };
  if (&member == reference) {
    for (int d = 0; d < std::ssize(at); ++d) at[d] = of_start_.by_axis.at(d);
  } else if (member.reduces()) {
    spread(reduced, member.role == Role::RowReduction);
    spread(~reduced, member.role != Role::RowReduction);
  } else {
    spread(member.role == Role::Rows ? ~reduced : ~layout::RootSet{0});
  }

  if (member.reduces()) return add_reduction(member, at);
  if (member.role == Role::Scatter) {
    const Dataflow::Addend target = flow.scatter(member.tensor, at);
    stores.push_back({member.tensor, member.role, target.value, target.at, target.mask});
    return;
  }
  const Expr is_not_padding = of_start_.in_range();
  const ValueId value = flow.compute(member.tensor, at, is_not_padding);
  flow.define(member.tensor, value);
  if (memory[member.tensor].buffer) stores.push_back({member.tensor, member.role, value, at, is_not_padding});
}

void KernelProblem::add_reduction(const Member& member, const Coordinates& at) {
  const ir::Tensor& tensor = graph[member.tensor];
  const auto& op = std::get<ir::Reduce>(tensor.op);
  const ValueId state =
      flow.reduce(member.tensor, at, member.role == Role::RowReduction ? reduced : ~reduced);
  flow.define(member.tensor, state);
  reductions.push_back(state);
  if (!memory[member.tensor].buffer) return;
  Coordinates kept;
  if (op.per_block) {
    if (!block) block = Expr::variable("block", tensor.shape[0]);
    kept.push_back(*block);
  }
  for (int d = 0; d < std::ssize(at); ++d) {
    if (std::ranges::count(op.dims, d) == 0) kept.push_back(at[d]);
  }
  const int fields = ir::field_count(op.kind);
  for (int field = 0; field < fields; ++field) {
    stores.push_back({member.tensor, member.role, flow.field(state, field), kept});
    if (fields > 1) stores.back().at.emplace_back(field);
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
    if (domain[root].extent != 1 && ((domain[root].roots & reduced) != 0) == want_reduced)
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
  if (stores.empty()) return 1;  // this rank needs none of what it would compute
  if (reductions.empty()) return eq(segment.frame.elements(), 0);
  Expr empty = 1;
  for (const Store& store : stores) empty = both(empty, eq(graph[store.tensor].layout().element_count(), 0));
  return empty;
}

}  // namespace meshfuse::dataflow
