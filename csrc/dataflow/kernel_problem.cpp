#include "dataflow/kernel_problem.h"

#include <algorithm>
#include <numeric>

#include "symbolic/linearize.h"

namespace meshfuse::dataflow {
namespace {

using Role = Member::Role;

/// A reduction says which roots are reduced; otherwise the finest division of the frame is best.
const Member* reference_of(const KernelSegment& segment) {
  return &*std::ranges::max_element(segment.members, {}, [](const Member& member) {
    return std::tuple(member.role == Role::RowReduction, member.role != Role::Rows, member.order.size());
  });
}

}  // namespace

KernelProblem::KernelProblem(const ir::Graph& graph, const MemoryMap& memory, const KernelSegment& segment)
    : graph(graph),
      memory(memory),
      segment(segment),
      reference(reference_of(segment)),
      flow(graph, [&memory](ir::TensorId id) { return memory.contains(id); }) {
  const std::vector<layout::LocalDim> dims =
      iterated_dims(graph, reference->tensor, reference->role == Role::Scatter);
  for (const int d : reference->order) {
    const layout::AxisId root = domain.add_root(dims[d].extent());
    if (reference->reduces() && std::ranges::count(graph[reference->tensor].as<ir::Reduce>()->dims, d) > 0)
      reduced |= domain[root].roots;
  }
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

Expr KernelProblem::position_over(layout::RootSet roots) const {
  Expr position = 0;
  for (layout::AxisId root = 0; root < domain.root_count(); ++root) {
    if ((domain[root].roots & roots) != 0) position = position * domain[root].extent + domain[root].index;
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
    for (int root = 0; root < domain.root_count(); ++root)
      at[member.order[root]] = dims[member.order[root]].to_global(domain[root].index);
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
  const ValueId value = flow.compute(member.tensor, at);
  flow.define(member.tensor, value);
  if (memory[member.tensor].buffer) stores.push_back({member.tensor, member.role, value, at});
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
