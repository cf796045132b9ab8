#include "fuse/node.h"

#include <fmt/core.h>

#include <algorithm>

#include "ir/dim_mapping.h"
#include "ir/op_info.h"
#include "layout/memory_order.h"
#include "symbolic/linearize.h"

namespace meshfuse::fuse {

Node Node::of(const ir::Graph& graph, const dataflow::MemoryMap& memory, const Guards& guards,
              ir::TensorId id, bool scatters) {
  Node node{.tensor = id, .scatters = scatters};
  dataflow::Coordinates at;
  for (const layout::LocalDim& dim : dataflow::iterated_dims(graph, id, scatters)) {
    node.extents.push_back(dim.extent());
    node.variables.push_back(dim.extent().range().max <= 1
                                 ? Expr(0)
                                 : Expr::variable(fmt::format("d{}", at.size()), dim.extent()));
    at.push_back(dim.to_global(node.variables.back()));
  }
  node.reduced.resize(at.size());

  dataflow::Dataflow flow(graph, [&](ir::TensorId other) { return memory.contains(other); });
  const auto* reduce = graph[id].as<ir::Reduce>();
  if (reduce != nullptr) {
    for (const int d : reduce->dims) node.reduced[d] = true;
    flow.reduce(id, at, 0);
  } else if (const std::optional<int> dim = ir::ordered_dim(graph[id])) {
    node.orders = node.reduced[*dim] = true;
    flow.ordered_operands(id, at);
  } else if (scatters) {
    flow.scatter(id, at);
  } else {
    flow.compute(id, at);
  }
  node.values = flow.size();
  node.concatenates = !flow.seams().empty();

  std::vector<int64_t> leading_strides(at.size());
  std::pair<int64_t, int> leading_size;
  for (dataflow::ValueId v = 0; v < flow.size(); ++v) {
    if (flow[v].kind != dataflow::Value::Kind::Load) continue;
    node.reads.push_back({flow[v].tensor, flow[v].coordinates});
    if (at.size() < 2) continue;
    std::vector<int64_t> strides =
        node.strides_in(memory.offset(graph, flow[v].tensor, flow[v].coordinates), guards);
    const std::pair size(std::ssize(strides) - std::ranges::count(strides, 0), size_of(flow[v].dtype));
    if (size <= leading_size) continue;
    leading_size = size;
    leading_strides = std::move(strides);
  }
  node.read_order = dataflow::order_by_stride(leading_strides);
  node.write_order = node.read_order;
  return node;
}

void Node::write_as_placed(const ir::Graph& graph, const dataflow::MemoryMap& memory, const Guards& guards) {
  if (scatters || graph[tensor].as<ir::Reduce>() != nullptr) return;
  const layout::Allocation& allocation = memory[tensor].allocation;
  if (allocation.steps.empty()) {
    write_order = layout::explicit_order(allocation.order, extents.size());
    return;
  }
  dataflow::Coordinates at;
  const layout::LocalLayout piece = graph[tensor].layout();
  for (const layout::LocalDim& dim : piece.dims) at.push_back(dim.to_global(variables[at.size()]));
  write_order = dataflow::order_by_stride(strides_in(memory.offset(graph, tensor, at), guards));
}

Node Node::padded(const dataflow::Member::Padding& padding) const {
  Node longer = *this;
  longer.extents[padding.dim] = padding.extent;
  return longer;
}

std::vector<int> Node::result_order(const ir::Graph& graph, const std::vector<int>& order) const {
  using Role = dataflow::Member::Role;
  const Role role = graph[tensor].as<ir::Reduce>() != nullptr ? Role::RowReduction : Role::Elements;
  std::vector<int> dims = dataflow::result_order(graph, {tensor, role, order});
  if (std::ssize(dims) < graph[tensor].rank()) dims.push_back(graph[tensor].rank() - 1);
  return dims;
}

dataflow::Frame Node::frame(const std::vector<int>& order) const {
  dataflow::Frame frame;
  for (const int d : order) frame.append(extents[d], reduced[d]);
  return frame;
}

std::optional<Node> Node::first_step(const ir::Graph& graph, const std::vector<int>& order,
                                     const dataflow::Frame& goal, Guards& guards) const {
  // An argmax counts its positions over all of its dims at once.
  const ir::Reduce& op = *graph[tensor].as<ir::Reduce>();
  if (op.merges_states || op.kind == ir::ReduceKind::ArgMax) return std::nullopt;
  Node step = *this;
  auto run = goal.runs.begin();
  Expr covered = 1;
  for (const int d : order) {
    if (extents[d] == 1 || run == goal.runs.end()) continue;
    step.reduced[d] = reduced[d] && run->reduced;
    covered = covered * extents[d];
    if (covered != run->extent) continue;
    covered = 1;
    ++run;
  }
  // The states of fewer elements would cost about as much as a second read.
  constexpr int64_t kMinElementsPerState = 16;
  if (step.frame(order) != goal ||
      !guards.holds(both(lt(0, goal.rows()), le(kMinElementsPerState, goal.columns()))))
    return std::nullopt;
  return step;
}

std::optional<Node> Node::first_step_within(const ir::Graph& graph, const std::vector<int>& order,
                                            const dataflow::Frame& rows, Guards& guards) const {
  Expr inner = 1, outer = 1;
  for (size_t i = order.size(); i-- > 0;) {
    const int d = order[i];
    const bool goes_on = outer == 1 && reduced[d] && dataflow::divides(inner * extents[d], rows.columns());
    Expr& part = goes_on ? inner : outer;
    part = part * extents[d];
  }
  dataflow::Frame goal;
  goal.append(outer, false);
  goal.append(inner, true);
  return first_step(graph, order, goal, guards);
}

Expr Node::position(const std::vector<int>& order) const {
  Expr flat = 0;
  for (const int d : order) flat = flat * extents[d] + variables[d];
  return flat;
}

bool Node::steps_through(const Read& read) const {
  return std::ranges::all_of(variables, [&](const Expr& variable) {
    return variable == 0 ||
           std::ranges::any_of(read.at, [&](const Expr& e) { return depends_on(e, variable); });
  });
}

bool Node::shares_a_read(const ir::Graph& graph, const std::vector<int>& order, const Node& other,
                         const std::vector<int>& others_order) const {
  const std::vector<Expr> there = delinearize(position(order), ir::entries_at(other.extents, others_order));
  Substitution in_step;
  for (size_t i = 0; i < there.size(); ++i) {
    if (const Expr& variable = other.variables[others_order[i]]; variable != 0) in_step[variable] = there[i];
  }
  return std::ranges::any_of(reads, [&](const Read& own) {
    const ir::Tensor& read = graph[own.tensor];
    const auto is_same = [&](const Read& theirs) {
      return theirs.tensor == own.tensor &&
             recombine(substitute(linearize(theirs.at, read.shape), in_step)) ==
                 recombine(linearize(own.at, read.shape));
    };
    return steps_through(own) && std::ranges::any_of(other.reads, is_same);
  });
}

std::vector<int64_t> Node::strides_in(const Expr& e, const Guards& guards) const {
  // Parameters that fusion itself made have no value yet, and any large one will do.
  constexpr int64_t kUndecidedExtent = 64;
  Bindings point;
  for (const Expr& symbol : symbols_of(e)) {
    const auto known = guards.call().find(symbol);
    point[symbol] = known != guards.call().end() ? known->second : symbol.is_uniform() ? kUndecidedExtent : 0;
  }
  const int64_t origin = evaluate(e, point);
  std::vector<int64_t> strides(variables.size());
  for (size_t d = 0; d < variables.size(); ++d) {
    if (!point.contains(variables[d])) continue;
    point[variables[d]] = 1;
    strides[d] = evaluate(e, point) - origin;
    point[variables[d]] = 0;
  }
  return strides;
}

bool Node::transposes_in(const std::vector<int>& order) const {
  const auto innermost = [&](const std::vector<int>& dims) {
    const auto found = std::find_if(dims.rbegin(), dims.rend(), [&](int d) { return extents[d] != 1; });
    return found == dims.rend() ? -1 : *found;
  };
  return innermost(order) != innermost(read_order) || innermost(order) != innermost(write_order);
}

}  // namespace meshfuse::fuse
