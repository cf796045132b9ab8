#include "sharding/propagate/rewrite.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "ir/op_info.h"
#include "support/check.h"
#include "support/dtype.h"

namespace meshfuse::sharding {
namespace {

using ir::TensorId;

/// Whether the op works on all that a device holds of an operand, and not only on what it needs.
bool reads_whole_piece(const ir::Tensor& tensor, int position, const layout::Sharding& need) {
  if (const auto* gather = tensor.as<ir::Gather>()) return position == 0 && !need.dims[gather->dim].empty();
  return !ir::can_be_inlined(tensor) || tensor.as<ir::Reshard>() != nullptr;
}

class Rewriter {
 public:
  Rewriter(const PreparedProgram& program, const std::vector<Strategy>& chosen,
           const std::vector<Supply>& supplies, LayoutTable& layouts)
      : program_(program),
        chosen_(chosen),
        supplies_(supplies),
        layouts_(layouts),
        graph_(program.graph.without_tensors()) {}

  ir::Graph run() && {
    for (TensorId id = 0; id < program_.graph.size(); ++id) ids_.push_back(rewritten(id));
    graph_.redirect(ids_);
    return std::move(graph_);
  }

 private:
  /// Adds an op of one operand, which gives it its dtype and origin.
  TensorId derive(ir::Op op, TensorId operand, layout::Shape shape, layout::Sharding sharding) {
    return graph_.add({.op = std::move(op),
                       .operands = {operand},
                       .dtype = graph_[operand].dtype,
                       .shape = std::move(shape),
                       .sharding = std::move(sharding),
                       .origin = graph_[operand].origin});
  }

  TensorId converted(TensorId value, DType dtype) {
    if (graph_[value].dtype == dtype) return value;
    const TensorId cast = derive(ir::Pointwise{ir::PointwiseKind::Cast}, value, graph_[value].shape,
                                 sharding_of(graph_[value]));
    graph_[cast].dtype = dtype;
    return cast;
  }

  /// A ZeroFill step. It gathers by the indices 0, 1, 2, ... along the cut dim, since a Gather gives zeros
  /// for the elements that a device lacks.
  TensorId zero_filled(TensorId value, const layout::Sharding& sharding) {
    const layout::Shape shape = graph_[value].shape;
    const layout::Sharding before = layout::effective(sharding_of(graph_[value]));
    const auto dim =
        static_cast<int>(std::ranges::mismatch(before.dims, sharding.dims).in1 - before.dims.begin());
    TensorId index = graph_.add({.op = ir::Iota{},
                                 .dtype = DType::I64,
                                 .shape = {shape[dim]},
                                 .sharding = layout::Sharding::replicated(sharding.mesh, 1)});
    index = derive(ir::Broadcast{{dim}}, index, shape, {sharding.mesh, sharding.dims});
    const TensorId filled = derive(ir::Gather{dim}, value, shape, sharding);
    graph_[filled].operands.push_back(index);
    return filled;
  }

  /// A Merge step: see `Slots`.
  TensorId merged(TensorId value, const RouteStep& step, ir::ReduceKind pending) {
    const layout::Shape shape = graph_[value].shape;
    const DType dtype = graph_[value].dtype;
    const Slots slots(shape, layout::effective(sharding_of(graph_[value])), step.result);
    std::vector<int> dims(shape.size());
    std::iota(dims.begin(), dims.end(), 1);
    value = derive(ir::Broadcast{std::move(dims)}, value, slots.shape, slots.spread);
    value = derive(ir::Communicate{step.communication}, value, slots.shape, slots.collected);
    value = converted(value, is_floating(dtype) || size_of(dtype) >= 4 ? compute_type(dtype) : DType::I32);
    value =
        derive(ir::Reduce{.kind = pending, .dims = {0}, .merges_states = true}, value, shape, step.result);
    return converted(value, dtype);
  }

  /// The tensor in exactly `layout`.
  TensorId version(TensorId id, LayoutId layout) {
    if (layout == chosen_[id].result) return ids_[id];
    if (const auto known = versions_.find({id, layout}); known != versions_.end()) return known->second;
    const LayoutId from = supplies_[id].at(layout);
    TensorId value = version(id, from);
    const layout::Shape& shape = program_.graph[id].shape;
    const Route& route = layouts_.route(id, from, layout);
    MESHFUSE_ASSERT(route.cost != Route::kImpossible);
    for (const RouteStep& step : route.steps) {
      switch (step.kind) {
        case RouteStep::Kind::Keep: value = derive(ir::Reshard{}, value, shape, step.result); break;
        case RouteStep::Kind::ZeroFill: value = zero_filled(value, step.result); break;
        case RouteStep::Kind::Communicate:
          value = derive(ir::Communicate{step.communication}, value, shape, step.result);
          break;
        case RouteStep::Kind::Merge: value = merged(value, step, layouts_[from].pending); break;
      }
    }
    return versions_[{id, layout}] = value;
  }

  TensorId operand_of(TensorId id, int position) {
    const ir::Tensor& tensor = program_.graph[id];
    const TensorId operand = tensor.operands[position];
    const LayoutId need = chosen_[id].needs[position];
    const layout::Sharding& needed = layouts_[need].sharding;
    if (program_.graph[operand].is_number) {
      if (needed.partial.empty() || tensor.as<ir::Reshard>() != nullptr) return ids_[operand];
      // A number that is added to a pending sum counts once.
      layout::Sharding sharding = layouts_[chosen_[id].result].sharding;
      const TensorId everywhere =
          derive(ir::Broadcast{}, ids_[operand], tensor.shape, {sharding.mesh, sharding.dims});
      return derive(ir::Reshard{}, everywhere, tensor.shape, std::move(sharding));
    }
    const LayoutId from = supplies_[operand].at(need);
    const layout::Sharding& held = layouts_[from].sharding;
    const bool suffices = layouts_.route(operand, from, need).cost == 0 && held.mesh == needed.mesh &&
                          held.partial == needed.partial && !reads_whole_piece(tensor, position, needed);
    return version(operand, suffices ? from : need);
  }

  /// A reshard's operand is in its layout already, so it is needed only to spell the sharding as
  /// the program did, with any axes of size 1.
  bool absorbs(TensorId value, const ir::Tensor& reshard, bool demanded) {
    ir::Tensor& tensor = graph_[value];
    if (tensor.is_number || !reshard.hand_schedule.empty()) return false;
    if (reshard.allocation && !tensor.allocation) tensor.allocation = reshard.allocation;
    if (!demanded) return true;
    if (tensor.sharding != reshard.sharding &&
        (tensor.as<ir::Input>() != nullptr || spelled_.contains(value)))
      return false;
    tensor.sharding = reshard.sharding;
    if (tensor.name.empty()) tensor.name = reshard.name;
    return true;
  }

  TensorId rewritten(TensorId id) {
    ir::Tensor tensor = program_.graph[id];
    for (int position = 0; position < std::ssize(tensor.operands); ++position)
      tensor.operands[position] = operand_of(id, position);
    const bool demanded = tensor.sharding.has_value();
    if (!demanded) tensor.sharding = layouts_[chosen_[id].result].sharding;

    if (tensor.as<ir::Reshard>() != nullptr) {
      const TensorId value = tensor.operands[0];
      return *spelled_.insert(absorbs(value, tensor, demanded) ? value : graph_.add(std::move(tensor))).first;
    }
    // A flat shape that nothing happens to is left out again.
    if (tensor.as<ir::Reshape>() != nullptr && program_.original[id] < 0) {
      const LayoutId need = supplies_[id].begin()->first;
      if (need == chosen_[id].result) return tensor.operands[0];
    }
    if (!program_.follows_use[id]) return graph_.add(std::move(tensor));
    // Copies that came out the same are one tensor again.
    const auto [copy, added] =
        copies_.try_emplace({program_.original[id], chosen_[id].result, tensor.operands});
    if (added) copy->second = graph_.add(std::move(tensor));
    return copy->second;
  }

  const PreparedProgram& program_;
  const std::vector<Strategy>& chosen_;
  const std::vector<Supply>& supplies_;
  LayoutTable& layouts_;
  ir::Graph graph_;
  std::vector<TensorId> ids_;
  std::map<std::pair<TensorId, LayoutId>, TensorId> versions_;
  std::map<std::tuple<TensorId, LayoutId, std::vector<TensorId>>, TensorId> copies_;
  std::set<TensorId> spelled_;  ///< results of reshards, whose shardings are final
};

}  // namespace

ir::Graph apply_strategies(const PreparedProgram& program, const std::vector<Strategy>& chosen,
                           const std::vector<Supply>& supplies, LayoutTable& layouts) {
  return Rewriter(program, chosen, supplies, layouts).run();
}

}  // namespace meshfuse::sharding
