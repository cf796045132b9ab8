// A device may have no addend for an element of a pending sum: its shard is empty, or another device holds
// the row that was looked up. It then stores a zero, which is harmless until an op negates or scales it.
//
//   x = input(f32, [3], shard=[a])    on 4 devices:  1    1    1    nothing
//   s = sum(x)                                       1    1    1    0
//   y = s / 0                                        inf  inf  inf  NaN, and so is their sum
//
// This pass works out where each pending sum has addends, and turns such an op into
// `where(present, s / 0, -0)`. The zero is negative because x + -0 is x for every x, -0 included.
#include "sharding/propagate/absent_addends.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "ir/factored_call.h"
#include "ir/op_info.h"
#include "sharding/reshard/layout.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace meshfuse::sharding {
namespace {

using ir::PointwiseKind;
using ir::TensorId;

/// Where a device has addends of a tensor.
struct Presence {
  Expr on_device = 1;  ///< a condition on its coordinates, where all its elements are alike
  /// Otherwise an i64 tensor that lies as the sum does, and is positive where there is an addend. It comes
  /// from the ops that made the sum, applied to ones.
  std::optional<TensorId> counts;

  bool is_everywhere() const { return !counts && on_device == 1; }
};

bool is_pending(const ir::Tensor& tensor) {
  return is_floating(tensor.dtype) && tensor.sharding && !layout::effective(*tensor.sharding).partial.empty();
}

/// Whether multiplying or dividing -0 by it gives -0.
bool is_positive_constant(const ir::Tensor& tensor) {
  const auto* constant = tensor.as<ir::Constant>();
  const double* value = constant != nullptr ? std::get_if<double>(&constant->value) : nullptr;
  return value != nullptr && *value > 0 && std::isfinite(*value);
}

/// Whether this device has a term of a sum over `dims`. A sum of no terms at all is a real 0 everywhere.
Expr has_terms(const ir::Tensor& operand, std::span<const int> dims) {
  const layout::LocalLayout layout = operand.layout();
  Expr holds_some = 1, none_exist = 0;
  for (const int d : dims) {
    if (!layout::effective_cuts(layout.sharding, d).empty())
      holds_some = both(holds_some, lt(0, layout.dims[d].extent()));
    none_exist = either(none_exist, eq(operand.shape[d], 0));
  }
  return either(holds_some, none_exist);
}

/// `condition` on any of the devices that differ only along axes that are no longer partial.
Expr on_any_summed_device(Expr condition, const layout::Sharding& after) {
  for (int axis = 0; axis < std::ssize(after.mesh->axes); ++axis) {
    const layout::MeshAxis& summed = after.mesh->axes[axis];
    if (std::ranges::count(after.partial, axis) > 0 || !depends_on(condition, summed.coordinate)) continue;
    Expr any = 0;
    for (int64_t at = 0; at < summed.size && any != 1; ++at)
      any = either(any, substitute(condition, {{summed.coordinate, at}}));
    condition = any;
  }
  return condition;
}

class AddendMasker {
 public:
  explicit AddendMasker(ir::Graph graph) : graph_(std::move(graph)) {}

  ir::Graph run() && {
    graph_.rewrite([&](ir::Tensor tensor) {
      if (!is_pending(tensor)) return graph_.add(std::move(tensor));
      const Presence presence = presence_of(tensor);
      const TensorId id = graph_.add(guarded(std::move(tensor), presence));
      presences_[id] = presence;
      return id;
    });
    return std::move(graph_);
  }

 private:
  Presence known(TensorId id) const {
    const auto found = presences_.find(id);
    return found != presences_.end() ? found->second : Presence{};
  }

  TensorId number(ir::Op op, DType dtype, std::vector<TensorId> operands = {}) {
    return graph_.add({.op = std::move(op),
                       .operands = std::move(operands),
                       .dtype = dtype,
                       .sharding = layout::Sharding{},
                       .is_number = true});
  }
  TensorId count_of(const Expr& condition) { return number(ir::SizeValue{condition}, DType::I64); }
  /// An unnamed tensor with the shape and sharding of `like`.
  TensorId beside(const ir::Tensor& like, ir::Op op, std::vector<TensorId> operands,
                  DType dtype = DType::I64) {
    return graph_.add({.op = std::move(op),
                       .operands = std::move(operands),
                       .dtype = dtype,
                       .shape = like.shape,
                       .sharding = like.sharding,
                       .origin = like.origin});
  }
  TensorId counts_of(TensorId id) {
    const Presence presence = known(id);
    if (presence.counts) return *presence.counts;
    const TensorId count = count_of(presence.on_device);
    return beside(graph_[id], ir::Broadcast{}, {count});
  }

  /// The tensor's op on the counts of its floating operands. The others are conditions and indices.
  Presence counted(const ir::Tensor& tensor, ir::Op op) {
    std::vector<TensorId> operands = tensor.operands;
    for (TensorId& operand : operands) {
      if (is_floating(graph_[operand].dtype)) operand = counts_of(operand);
    }
    return {.counts = beside(tensor, std::move(op), std::move(operands))};
  }

  /// For an op that takes each element from one of these operands.
  Presence moved(const ir::Tensor& tensor, std::span<const TensorId> sources) {
    const Presence first = known(sources.front());
    const bool alike = std::ranges::all_of(
        sources, [&](TensorId id) { return !known(id).counts && known(id).on_device == first.on_device; });
    return alike ? first : counted(tensor, tensor.op);
  }

  Presence of_sum(const ir::Tensor& tensor) {
    const Presence a = known(tensor.operands[0]), b = known(tensor.operands[1]);
    if (a.is_everywhere() || b.is_everywhere()) return {};
    if (a.counts || b.counts) return counted(tensor, ir::Pointwise{PointwiseKind::Add});
    return {either(a.on_device, b.on_device)};
  }

  Presence of_pointwise(const ir::Tensor& tensor, PointwiseKind kind) {
    if (kind == PointwiseKind::Add || kind == PointwiseKind::Sub) return of_sum(tensor);
    if (kind == PointwiseKind::Where) return moved(tensor, std::span(tensor.operands).subspan(1));
    return known(is_pending(graph_[tensor.operands[0]]) ? tensor.operands[0] : tensor.operands.back());
  }

  Presence of_reduction(const ir::Tensor& tensor, const ir::Reduce& reduce) {
    const TensorId operand = tensor.operands[0];
    if (!known(operand).counts)
      return {both(known(operand).on_device, has_terms(graph_[operand], reduce.dims))};
    Expr terms = 1;
    for (const int d : reduce.dims) terms = terms * graph_[operand].shape[d];
    const TensorId total = *counted(tensor, ir::Reduce{ir::ReduceKind::Sum, reduce.dims}).counts;
    return {.counts = beside(tensor, ir::Pointwise{PointwiseKind::Add}, {total, count_of(eq(terms, 0))})};
  }

  Expr has_factors(const ir::Tensor& matmul) const {
    return both(known(matmul.operands[0]).on_device, known(matmul.operands[1]).on_device);
  }

  Presence of_matmul(const ir::Tensor& tensor) const {
    const ir::Tensor& left = graph_[tensor.operands[0]];
    const Expr multiplies = both(has_factors(tensor), has_terms(left, std::vector{left.rank() - 1}));
    const bool has_bias = tensor.as<ir::Matmul>() != nullptr && tensor.operands.size() > 2;
    return {has_bias ? either(multiplies, known(tensor.operands[2]).on_device) : multiplies};
  }

  Presence of_factored_call(const ir::Tensor& tensor) const {
    const ir::FactoredCall call = ir::factored_call_of(graph_, tensor);
    Expr has_work = 1;
    for (size_t position = 0; position < call.operands.size(); ++position) {
      const std::vector<int>& factors = call.operands[position].factors;
      std::vector<int> summed;
      for (int d = 0; d < std::ssize(factors); ++d) {
        if (std::ranges::count(call.results[tensor.result].factors, factors[d]) == 0) summed.push_back(d);
      }
      if (!summed.empty()) has_work = both(has_work, has_terms(graph_[tensor.operands[position]], summed));
    }
    return {has_work};
  }

  Presence of_reshard(const ir::Tensor& tensor) {
    Presence presence = known(tensor.operands[0]);
    if (presence.counts) return counted(tensor, tensor.op);
    const layout::Sharding& after = sharding_of(tensor);
    for (const int axis : without(after.partial, sharding_of(graph_[tensor.operands[0]]).partial))
      presence.on_device = both(presence.on_device, eq(after.mesh->axes[axis].coordinate, 0));
    return presence;
  }

  Presence presence_of(const ir::Tensor& tensor) {
    const auto of_view = [&] { return moved(tensor, tensor.operands); };
    const auto never_pending = [] { return Presence{}; };
    return std::visit(
        Overloaded{
            [&](const ir::Input&) { return Presence{}; },
            [&](const ir::Constant&) { return never_pending(); },
            [&](const ir::ScalarParameter&) { return never_pending(); },
            [&](const ir::SizeValue&) { return never_pending(); },
            [&](const ir::Iota&) { return never_pending(); },
            [&](const ir::Random&) { return never_pending(); },
            [&](const ir::Pointwise& op) { return of_pointwise(tensor, op.kind); },
            [&](const ir::Broadcast&) { return of_view(); },
            [&](const ir::Reshape&) { return of_view(); },
            [&](const ir::Permute&) { return of_view(); },
            [&](const ir::Slice&) { return of_view(); },
            [&](const ir::Concat&) { return of_view(); },
            [&](const ir::Gather& op) {
              const bool holds_all =
                  layout::effective_cuts(sharding_of(graph_[tensor.operands[0]]), op.dim).empty();
              return holds_all ? moved(tensor, std::span(tensor.operands).first(1)) : counted(tensor, op);
            },
            [&](const ir::Scatter& op) {
              return known(tensor.operands[0]).is_everywhere() ? Presence{} : counted(tensor, op);
            },
            [&](const ir::Reduce& op) { return of_reduction(tensor, op); },
            [&](const ir::Fields&) { return never_pending(); },
            [&](const ir::Scan&) { return never_pending(); },
            [&](const ir::Sort&) { return never_pending(); },
            [&](const ir::SortKeys&) { return never_pending(); },
            [&](const ir::ResizePiece&) { return never_pending(); },
            [&](const ir::LibraryCall&) {
              return ir::is_factored_call(tensor) ? of_factored_call(tensor) : of_matmul(tensor);
            },
            [&](const ir::Ring&) { return never_pending(); },
            [&](const ir::Reshard&) { return of_reshard(tensor); },
            [&](const ir::SamePiece&) { return Presence{}; },
            [&](const ir::Communicate& op) {
              const Presence before = known(tensor.operands[0]);
              if (before.counts) return counted(tensor, op);
              return Presence{on_any_summed_device(before.on_device, sharding_of(tensor))};
            },
            [&](const ir::PeerReshard&) -> Presence {
              internal_error("a collective is fused before its addends are masked");
            },
        },
        tensor.op);
  }

  /// `tensor` where there is an addend, and -0 elsewhere.
  ir::Tensor masked(ir::Tensor tensor, const Presence& presence) {
    const TensorId value = beside(tensor, tensor.op, tensor.operands, tensor.dtype);
    const ir::Pointwise to_bool{PointwiseKind::Cast};
    const TensorId condition = presence.counts ? beside(tensor, to_bool, {*presence.counts}, DType::Bool)
                                               : number(to_bool, DType::Bool, {count_of(presence.on_device)});
    tensor.op = ir::Pointwise{PointwiseKind::Where};
    tensor.operands = {condition, value, number(ir::Constant{-0.0}, tensor.dtype)};
    return tensor;
  }

  /// `tensor`, in a form that leaves absent addends as they are.
  ir::Tensor guarded(ir::Tensor tensor, const Presence& presence) {
    if (tensor.as<ir::Matmul>() != nullptr)
      return has_factors(tensor) == 1 ? tensor : masked(std::move(tensor), presence);
    auto* op = std::get_if<ir::Pointwise>(&tensor.op);
    if (op == nullptr) return tensor;
    if (const TensorId last = tensor.operands.back(); op->kind == PointwiseKind::Sub) {
      if (known(last).is_everywhere()) return tensor;
      const ir::Tensor negated{.op = ir::Pointwise{PointwiseKind::Neg},
                               .operands = {last},
                               .dtype = graph_[last].dtype,
                               .shape = tensor.shape,
                               .sharding = tensor.sharding,
                               .origin = tensor.origin};
      op->kind = PointwiseKind::Add;
      tensor.operands.back() = graph_.add(masked(negated, known(last)));
      return tensor;
    }
    const bool scales = op->kind == PointwiseKind::Mul || op->kind == PointwiseKind::Div;
    const auto is_harmless = [&](TensorId operand) { return is_positive_constant(graph_[operand]); };
    const bool changes_zero =
        op->kind == PointwiseKind::Neg || (scales && std::ranges::none_of(tensor.operands, is_harmless));
    return changes_zero && !presence.is_everywhere() ? masked(std::move(tensor), presence) : tensor;
  }

  ir::Graph graph_;
  std::unordered_map<TensorId, Presence> presences_;  ///< of the pending sums of `graph_`
};

}  // namespace

ir::Graph mask_absent_addends(ir::Graph graph) { return AddendMasker(std::move(graph)).run(); }

std::vector<bool> may_have_gaps(const ir::Graph& graph) {
  std::vector<bool> gaps(graph.size());
  for (TensorId id = 0; id < graph.size(); ++id) {
    const ir::Tensor& tensor = graph[id];
    if (!is_floating(tensor.dtype) || tensor.as<ir::LibraryCall>() != nullptr) continue;
    gaps[id] = tensor.as<ir::Gather>() != nullptr || tensor.as<ir::Scatter>() != nullptr ||
               tensor.as<ir::Concat>() != nullptr ||
               (tensor.as<ir::Reshard>() != nullptr && is_pending(tensor)) ||
               ir::is_pointwise(tensor, PointwiseKind::Where);
    for (const std::vector<int>& carriers : linearity_of(graph, id).carriers) {
      for (const int position : carriers) gaps[id] = gaps[id] || gaps[tensor.operands[position]];
    }
  }
  return gaps;
}

}  // namespace meshfuse::sharding
