// Reductions, library calls, collectives and outputs must be stored. Any other tensor is inlined into its
// users, unless that makes their expressions too large, or it has several users and is dear to repeat. With
// two users of t, and all tensors of one size and dtype:
//
//   t = exp(a)       is inlined: the second user reads a, where storing would write t and read it
//   t = a * b + c    is stored: the second user would read three tensors
#include "fuse/materialization.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/factored_call.h"
#include "ir/op_info.h"

namespace meshfuse::fuse {
namespace {

using ir::TensorId;

constexpr int64_t kMaxRecomputedOps = 32;
// Past these, one expression would make a kernel slow to compile, or overflow its parameters.
constexpr int64_t kMaxInlinedOps = 200;
constexpr size_t kMaxInlinedLoads = 24;
/// Each adds its check to the predicate of every load behind it.
constexpr int kMaxNestedGathers = 8;
/// A reshape after a permute wraps the index in more quotients and remainders. Past this many, computing it
/// costs more than another pass over memory would.
constexpr int kMaxShuffles = 8;

/// With room for rounding.
constexpr double kOneUser = 1.001;

/// What it takes to compute one element inline.
struct Recipe {
  int64_t ops = 0;
  int nested_gathers = 0;
  int shuffles = 0;
  bool permuted = false;        ///< since the last reshape
  bool has_sine = false;        ///< or a cosine, either of which takes dozens of instructions
  std::vector<TensorId> loads;  ///< ascending
  /// Set where a `cat` has too many operands for one kernel. It will be stored piece by piece along this dim,
  /// and the rest describes its largest piece.
  std::optional<int> in_pieces_along;
};

/// Storing such a tensor is never better than storing its operand.
bool is_view_of_operand(const ir::Graph& graph, const ir::Tensor& tensor) {
  return ir::widens(graph, tensor) || ir::execution_of(tensor) == ir::Execution::View;
}

/// How many users read each element, on average: two slices that each take a half count as one.
std::vector<double> count_users(const ir::Graph& graph, const std::vector<bool>& materialized,
                                const Guards& guards) {
  std::vector<double> users(graph.size());
  for (TensorId id = graph.size(); id-- > 0;) {
    const ir::Tensor& tensor = graph[id];
    if (ir::is_later_result(tensor)) continue;
    double reads = !materialized[id] && is_view_of_operand(graph, tensor) ? users[id] : 1;
    if (const auto* slice = tensor.as<ir::Slice>()) {
      const int64_t whole = guards.hint(graph[tensor.operands[0]].shape[slice->dim]);
      reads *= static_cast<double>(guards.hint(tensor.shape[slice->dim])) /
               static_cast<double>(std::max<int64_t>(whole, 1));
    }
    std::vector<TensorId> operands = tensor.operands;
    operands.erase(std::unique(operands.begin(), operands.end()), operands.end());
    for (const TensorId operand : operands) users[operand] += reads;
  }
  return users;
}

/// What to store so that a matmul's operand is a view of it, if the operand is computed. That is the tensor
/// behind the views, unless a reshape merges dims that a permute has moved, as when heads become columns: the
/// order in which that tensor is computed would then not do.
std::optional<TensorId> stored_for_view(const ir::Graph& graph, TensorId view) {
  const auto only_rearranges = [&](const ir::Tensor& tensor) {
    return tensor.as<ir::Reshape>() != nullptr || tensor.as<ir::Permute>() != nullptr ||
           (tensor.as<ir::Broadcast>() != nullptr && !graph[tensor.operands[0]].is_number &&
            product(tensor.shape) == product(graph[tensor.operands[0]].shape));
  };
  std::optional<TensorId> reshape, shuffle;
  for (; only_rearranges(graph[view]); view = graph[view].operands[0]) {
    if (graph[view].as<ir::Reshape>() != nullptr) reshape = view;
    if (graph[view].as<ir::Permute>() != nullptr && !shuffle) shuffle = reshape;
  }
  const bool is_computed = graph[view].as<ir::Concat>() != nullptr ||
                           (graph[view].as<ir::Pointwise>() != nullptr && !ir::widens(graph, graph[view]));
  return is_computed ? std::optional(shuffle.value_or(view)) : std::nullopt;
}

/// By tensor: whether libraries take several views of it, as a gradient goes to one matmul as it is and to
/// another transposed. Each view would else be computed into a copy of its own.
std::vector<bool> viewed_by_libraries_in_several_ways(const ir::Graph& graph) {
  std::vector<bool> several(graph.size());
  using Use = std::pair<TensorId, size_t>;  // the view, and which operand it is
  std::unordered_map<TensorId, Use> first_use;
  for (const ir::Tensor& call : graph.tensors) {
    for (size_t i = 0; call.as<ir::Matmul>() != nullptr && i < call.operands.size(); ++i) {
      const Use use{call.operands[i], i};
      const std::optional<TensorId> base = stored_for_view(graph, use.first);
      if (base && first_use.try_emplace(*base, use).first->second != use) several[*base] = true;
    }
  }
  return several;
}

/// By tensor: whether a broadcast repeats each of its elements many times.
std::vector<bool> find_widely_broadcast(const ir::Graph& graph, const Guards& guards) {
  constexpr int64_t kManyTimes = 8;
  std::vector<bool> found(graph.size());
  for (TensorId id = graph.size(); id-- > 0;) {
    if (!is_view_of_operand(graph, graph[id])) continue;
    const TensorId operand = graph[id].operands[0];
    const int64_t own = guards.hint(product(graph[id].shape));
    if (found[id] || own / kManyTimes >= guards.hint(product(graph[operand].shape))) found[operand] = true;
  }
  return found;
}

class Materializer {
 public:
  Materializer(const ir::Graph& graph, const Guards& guards)
      : graph_(graph), guards_(guards), materialized_(graph.size()), recipes_(graph.size()) {}

  std::vector<bool> run(std::span<const TensorId> demanded) {
    for (TensorId id = 0; id < graph_.size(); ++id)
      materialized_[id] = !can_be_inlined(graph_[id]) || !graph_[id].hand_schedule.empty() ||
                          graph_[id].is_member_of_peer_kernel() || graph_[id].pass == ir::Pass::Saved;
    for (const ir::OutputDeclaration& output : graph_.outputs) {
      materialized_[output.tensor] = true;
      if (output.into) overwritten_.insert(graph_.inputs[*output.into].tensor);
      if (!(output.into ? graph_.inputs[*output.into].steps : output.steps).empty())
        by_other_axes_.insert(output.tensor);
    }
    for (const TensorId id : demanded) materialized_[id] = true;
    const std::vector<bool> viewed = viewed_by_libraries_in_several_ways(graph_);
    for (TensorId id = 0; id < graph_.size(); ++id) materialized_[id] = materialized_[id] || viewed[id];
    const std::vector<double> users = count_users(graph_, materialized_, guards_);
    const std::vector<bool> widely_broadcast = find_widely_broadcast(graph_, guards_);
    for (TensorId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].is_number) {
        materialized_[id] = false;
        continue;
      }
      std::optional<int> in_pieces_along;
      for (const TensorId operand : graph_[id].operands) {
        const std::optional<int> dim = recipes_[operand].in_pieces_along;
        if (!dim || materialized_[operand]) continue;
        materialized_[operand] =
            users[operand] > kOneUser || !keeps_pieces(id, *dim) || in_pieces_along.value_or(*dim) != dim;
        if (!materialized_[operand]) in_pieces_along = dim;
      }
      if (graph_[id].as<ir::Scatter>() != nullptr) read_before_scattering(id);
      recipes_[id] = bounded_recipe(id);
      if (recipes_[id].nested_gathers == kMaxNestedGathers || recipes_[id].shuffles == kMaxShuffles ||
          picks_from_overwritten_input(id) || keeps_first_keys(id))
        materialized_[id] = true;
      // The table of a rotary embedding is small, but each head of each layer would compute it again.
      const bool is_slow_table = recipes_[id].has_sine && widely_broadcast[id];
      if (users[id] > kOneUser && !is_view_of_operand(graph_, graph_[id]) &&
          (is_slow_table || !cheap_to_repeat(id)))
        materialized_[id] = true;
      if (narrows_many_sums(id, users)) materialized_[id] = true;
    }
    for (TensorId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].in_peer_kernel) materialized_[id] = graph_[id].is_member_of_peer_kernel();
    }
    return materialized_;
  }

 private:
  /// Whether a kernel that computes the tensor could take the parts of a dim of its operands one by one.
  bool keeps_pieces(TensorId id, int dim) const {
    const ir::Tensor& tensor = graph_[id];
    const auto* concat = tensor.as<ir::Concat>();
    return (tensor.as<ir::Pointwise>() != nullptr || (concat != nullptr && concat->dim == dim)) &&
           tensor.hand_schedule.empty() && !tensor.allocation && !by_other_axes_.contains(id) &&
           (!tensor.sharding || tensor.sharding->dims[dim].empty());
  }

  Recipe recipe(TensorId id) const {
    Recipe whole = recipe_of_all_operands(id);
    const auto* concat = graph_[id].as<ir::Concat>();
    if (concat == nullptr || !keeps_pieces(id, concat->dim) ||
        (is_within_limits(whole) && !whole.in_pieces_along))
      return whole;
    Recipe largest{.ops = 1};
    for (const TensorId operand : graph_[id].operands) {
      if (!materialized_[operand] && recipes_[operand].ops > largest.ops) largest = recipes_[operand];
    }
    largest.in_pieces_along = concat->dim;
    return largest;
  }

  static bool is_within_limits(const Recipe& recipe) {
    return recipe.ops <= kMaxInlinedOps && recipe.loads.size() <= kMaxInlinedLoads;
  }

  Recipe recipe_of_all_operands(TensorId id) const {
    Recipe whole{.ops = 1};
    std::vector<TensorId> operands = graph_[id].operands;
    if (graph_[id].as<ir::Pointwise>() != nullptr)
      operands.erase(std::unique(operands.begin(), operands.end()), operands.end());
    for (const TensorId operand : operands) {
      if (materialized_[operand]) {
        whole.loads.push_back(operand);
      } else {
        whole.ops += recipes_[operand].ops;
        whole.nested_gathers = std::max(whole.nested_gathers, recipes_[operand].nested_gathers);
        whole.shuffles = std::max(whole.shuffles, recipes_[operand].shuffles);
        whole.permuted = whole.permuted || recipes_[operand].permuted;
        whole.has_sine = whole.has_sine || recipes_[operand].has_sine;
        if (recipes_[operand].in_pieces_along) whole.in_pieces_along = recipes_[operand].in_pieces_along;
        std::ranges::copy(recipes_[operand].loads, std::back_inserter(whole.loads));
      }
    }
    if (const auto* op = graph_[id].as<ir::Pointwise>())
      whole.has_sine =
          whole.has_sine || op->kind == ir::PointwiseKind::Sin || op->kind == ir::PointwiseKind::Cos;
    if (graph_[id].as<ir::Gather>() != nullptr) ++whole.nested_gathers;
    if (graph_[id].as<ir::Reshape>() != nullptr && std::exchange(whole.permuted, false)) ++whole.shuffles;
    whole.permuted =
        whole.permuted || graph_[id].as<ir::Permute>() != nullptr || graph_[id].as<ir::Slice>() != nullptr;
    std::ranges::sort(whole.loads);
    whole.loads.erase(std::unique(whole.loads.begin(), whole.loads.end()), whole.loads.end());
    return whole;
  }

  /// Materializes the largest operands until the recipe is within the limits.
  Recipe bounded_recipe(TensorId id) {
    while (true) {
      Recipe whole = recipe(id);
      if (is_within_limits(whole)) return whole;
      const auto inlined_ops = [&](TensorId operand) {
        return materialized_[operand] ? 0 : recipes_[operand].ops;
      };
      const TensorId largest = std::ranges::max(graph_[id].operands, {}, inlined_ops);
      if (inlined_ops(largest) == 0) return whole;
      materialized_[largest] = true;
    }
  }

  double elements(TensorId id) const {
    return static_cast<double>(guards_.hint(graph_[id].layout().element_count()));
  }

  /// Inlined into a later kernel, as a label's logit would be into the mean of the losses, it would keep the
  /// whole input from being overwritten.
  bool picks_from_overwritten_input(TensorId id) const {
    return graph_[id].as<ir::Gather>() != nullptr &&
           std::ranges::any_of(recipes_[id].loads,
                               [&](TensorId load) { return overwritten_.contains(load); }) &&
           graph_[id].shape[graph_[id].as<ir::Gather>()->dim] == 1;
  }

  /// A scatter may write any element of its target. If it is to do so in place, what its index and source
  /// take from there must be read by an earlier kernel, as when rows of a cache are moved within it.
  void read_before_scattering(TensorId id) {
    const TensorId target = graph_[id].operands[0];
    if (!overwritten_.contains(target)) return;
    for (const TensorId operand : std::span(graph_[id].operands).subspan(1)) {
      if (std::ranges::count(recipes_[operand].loads, target) > 0) materialized_[operand] = true;
    }
  }

  /// Inlined into a later kernel, it would have the sort store the keys that it drops too.
  bool keeps_first_keys(TensorId id) const {
    const ir::Tensor& tensor = graph_[id];
    return tensor.as<ir::ResizePiece>() != nullptr && tensor.operands.size() == 1 &&
           graph_[tensor.operands[0]].as<ir::SortKeys>() != nullptr;
  }

  /// Inlined into a later kernel, the cast would have a short reduction store its many results twice as wide.
  bool narrows_many_sums(TensorId id, std::span<const double> users) const {
    constexpr double kLongestShortRow = 32;
    const auto* op = graph_[id].as<ir::Pointwise>();
    if (op == nullptr || op->kind != ir::PointwiseKind::Cast) return false;
    const TensorId sums = graph_[id].operands[0];
    return graph_[sums].as<ir::Reduce>() != nullptr && users[sums] <= kOneUser &&
           size_of(graph_[id].dtype) < size_of(graph_[sums].dtype) &&
           elements(graph_[sums].operands[0]) <= kLongestShortRow * elements(sums);
  }

  /// A second user costs one more read of the loads, or else a write and a read of the tensor.
  bool cheap_to_repeat(TensorId id) const {
    const double own = elements(id);
    double bytes_read = 0;
    for (const TensorId load : recipes_[id].loads) {
      const auto* ring = graph_[load].as<ir::Ring>();
      const bool holds_addends = ring != nullptr && ring->kind == ir::Ring::Kind::Scatter;
      bytes_read +=
          (holds_addends ? elements(load) : std::min(own, elements(load))) * size_of(graph_[load].dtype);
    }
    return recipes_[id].ops <= kMaxRecomputedOps && bytes_read <= 2 * own * size_of(graph_[id].dtype);
  }

  const ir::Graph& graph_;
  const Guards& guards_;
  std::vector<bool> materialized_;
  std::vector<Recipe> recipes_;
  std::unordered_set<TensorId> overwritten_;    ///< inputs
  std::unordered_set<TensorId> by_other_axes_;  ///< outputs that are not stored by their dims
};

}  // namespace

std::vector<bool> choose_materialized(const ir::Graph& graph, std::span<const TensorId> demanded,
                                      const Guards& guards) {
  return Materializer(graph, guards).run(demanded);
}

}  // namespace meshfuse::fuse
