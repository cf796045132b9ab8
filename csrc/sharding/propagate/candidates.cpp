#include "sharding/propagate/candidates.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "sharding/propagate/evident_shardings.h"
#include "sharding/propagate/ordering_placements.h"

namespace meshfuse::sharding {
namespace {

constexpr size_t kStrategiesKept = 12;
/// How many of a neighbour's best layouts an op tries alone, and how many it combines with others.
constexpr size_t kLayoutsFollowed = 8;
constexpr size_t kLayoutsCombined = 2;
/// A smaller program is searched whole, which takes no time and may find a small gather that saves a launch.
constexpr ir::TensorId kLeastOpsToNarrow = 1000;
// Fractions of a picosecond, which settle ties: do less work, add sums up in the program's order, and
// give outputs plain chunks.
constexpr double kUndividedWork = 0.01;
constexpr double kReorderedSum = 0.06;
constexpr double kCyclicOutput = 0.06;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <typename T>
std::span<const T> best_few(const std::vector<T>& sorted, size_t count) {
  return std::span(sorted).first(std::min(count, sorted.size()));
}

double devices_along(const layout::Mesh* mesh, const Axes& axes) {
  double count = 1;
  for (const int axis : axes) count *= static_cast<double>(mesh->axes[axis].size);
  return count;
}

/// The nearest placement on `mesh` whose sharding a program file could state.
OpPlacement statable(const OpPlacement& placement, const std::shared_ptr<const layout::Mesh>& mesh) {
  OpPlacement plain{layout::Sharding::replicated(mesh, placement.work.dims.size())};
  for (size_t d = 0; mesh && d < plain.work.dims.size(); ++d) {
    const layout::Cuts& cuts = placement.work.dims[d];
    for (const layout::Cut& cut : cuts) {
      const bool stays_cyclic = cuts.size() == 1 && cut.cyclic_block().constant();
      if (cut.axis < std::ssize(mesh->axes))
        plain.work.dims[d].emplace_back(cut.axis, stays_cyclic ? cut.cyclic_block() : 0);
    }
  }
  return {layout::effective(plain.work)};
}

class CandidateFinder {
 public:
  CandidateFinder(const PreparedProgram& program, LayoutTable& layouts, const EdgeCosts& costs)
      : program_(program),
        graph_(program.graph),
        layouts_(layouts),
        costs_(costs),
        world_size_(graph_.world_size()),
        busy_devices_(graph_.size(), 1),
        evident_(graph_.size()),
        has_local_tensors_(std::ranges::any_of(
            graph_.tensors, [](const ir::Tensor& tensor) { return tensor.as<ir::SamePiece>() != nullptr; })) {
    if (graph_.size() >= kLeastOpsToNarrow) evident_ = evident_shardings(graph_);
    rules_.reserve(graph_.size());
    found_.strategies.resize(graph_.size());
    found_.uses.resize(graph_.size());
    for (ir::TensorId id = 0; id < graph_.size(); ++id) {
      rules_.emplace_back(graph_, id, costs.sums(), layouts.traffic().guards());
      if (ir::is_later_result(graph_[id])) continue;
      for (int position = 0; position < std::ssize(graph_[id].operands); ++position) {
        const ir::TensorId operand = graph_[id].operands[position];
        if (!graph_[operand].is_number) found_.uses[operand].push_back({{id, position}});
      }
    }
  }

  Candidates run() && {
    count_sharers();
    for (sweep_ = 0; sweep_ < 2; ++sweep_) {
      for (ir::TensorId id = 0; id < graph_.size(); ++id) {
        if (ir::is_later_result(graph_[id])) continue;
        follow_operands(id);
        keep_best(id);
      }
      for (ir::TensorId id = graph_.size(); id-- > 0;) {
        gather_demands(id);
        follow_demands(id);
        if (!ir::is_later_result(graph_[id])) keep_best(id);
      }
    }
    return std::move(found_);
  }

 private:
  /// Library calls that have one tensor in the same position, such as those for queries, keys and values,
  /// are likely to share its reshard.
  void count_sharers() {
    for (const ir::Tensor& tensor : graph_.tensors) sharers_.emplace_back(tensor.operands.size(), 1);
    for (const std::vector<Use>& uses : found_.uses) {
      const auto in_library_call = [&](const Use& use) {
        return graph_[use.edge.consumer].as<ir::LibraryCall>() != nullptr;
      };
      std::map<int, double> counts;
      for (const Use& use : uses) {
        if (in_library_call(use)) ++counts[use.edge.position];
      }
      for (const Use& use : uses) {
        if (in_library_call(use)) sharers_[use.edge.consumer][use.edge.position] = counts[use.edge.position];
      }
    }
  }

  bool is_settled(ir::TensorId id) const { return graph_[id].is_number || graph_[id].sharding; }

  /// An op whose own loops are cut by device axes. Its operands must come to it.
  bool is_pinned_op(ir::TensorId id) const {
    return graph_[id].sharding && !graph_[id].operands.empty() && !graph_[id].is_number &&
           graph_[id].as<ir::Reshard>() == nullptr;
  }

  /// An op runs on a mesh of its operands, so that the stages of a pipeline stay where they were put.
  bool may_run_on(ir::TensorId id, const std::shared_ptr<const layout::Mesh>& mesh) const {
    if (!program_.home[id] || (mesh && program_.follows_use[id])) return true;
    const auto lives_there = [&](ir::TensorId operand) { return program_.home[operand] == mesh; };
    return mesh && std::ranges::any_of(graph_[id].operands, lives_there);
  }

  /// The result's extents, and those that the op combines away.
  layout::Shape work_shape(ir::TensorId id) const {
    layout::Shape shape = graph_[id].shape;
    for (const ir::DimLink& link : ir::dim_links(graph_, id, 0)) {
      if (link.kind == ir::DimLink::Kind::Reduced)
        shape.push_back(graph_[graph_[id].operands[0]].shape[link.operand_dims[0]]);
    }
    return shape;
  }

  double cost_of(ir::TensorId id, const OpPlacement& placement) const {
    const ir::Tensor& tensor = graph_[id];
    const layout::Sharding& work = placement.work;
    if (tensor.as<ir::Reshard>() != nullptr)
      return std::ranges::all_of(work.dims, layout::gives_intervals) ? 0 : kCyclicOutput;
    if (tensor.as<ir::Permute>() != nullptr || tensor.as<ir::Reshape>() != nullptr) return 0;
    const double devices = devices_along(work.mesh.get(), axes_of(work.dims));
    double cost = kUndividedWork * std::log2(world_size_ / devices) +
                  (!work.partial.empty() && rules_[id].reorders_sums() ? kReorderedSum : 0);
    if (const double bytes = costs_.surroundings(id).bytes_moved; bytes > 0)
      cost += layouts_.prices().memory(layouts_.traffic().elements(work_shape(id)) * bytes *
                                       (1 / devices - 1 / world_size_));
    if (const std::optional<CallRule>& call = rules_[id].call()) {
      const cost::CallWork own = call->forecast(work, layouts_.traffic());
      const double more = layouts_.prices().matmul(own.flops, own.bytes, own.operand_type) -
                          price_of_library_call(graph_, id, busy_devices_[id], layouts_.prices());
      // Less than a picosecond is the rounding of two ways to divide the same work.
      if (more >= 1) cost += more;
    } else if (tensor.as<ir::LibraryCall>() != nullptr && devices < busy_devices_[id]) {
      cost += price_of_library_call(graph_, id, devices, layouts_.prices()) -
              price_of_library_call(graph_, id, busy_devices_[id], layouts_.prices());
    }
    return cost + price_of_ordering_across_devices(graph_, id, placement, layouts_.prices());
  }

  void offer(ir::TensorId id, OpPlacement placement) {
    if (!ir::ordered_dim(graph_[id])) return offer_as_it_is(id, std::move(placement));
    for (OpPlacement& near :
         ordering_placements(graph_, id, std::move(placement), !costs_.is_strict(), layouts_.traffic()))
      offer_as_it_is(id, std::move(near));
  }

  void offer_as_it_is(ir::TensorId id, OpPlacement placement) {
    if (graph_[id].as<ir::Reshard>() != nullptr && !is_settled(id)) {
      placement = statable(placement, program_.home[id]);
    } else if (!is_settled(id) && !may_run_on(id, placement.work.mesh)) {
      return;
    }
    if (std::ranges::count(found_.strategies[id], placement, &Strategy::placement) > 0) return;
    const auto fellows = ir::fellow_results(graph_, id);
    for (const ir::TensorId later : fellows | std::views::drop(1)) add_strategy(later, placement);
    add_strategy(fellows.front(), std::move(placement));
  }

  void add_strategy(ir::TensorId id, OpPlacement placement) {
    Strategy strategy{.result = layouts_.intern(rules_[id].result_of(placement)),
                      .cost = ir::is_later_result(graph_[id]) ? 0 : cost_of(id, placement)};
    for (int position = 0; position < std::ssize(graph_[id].operands); ++position) {
      strategy.needs.push_back(is_settled(id) && !is_pinned_op(id)
                                   ? strategy.result
                                   : layouts_.intern(rules_[id].need_of(placement, position)));
    }
    strategy.placement = std::move(placement);
    found_.strategies[id].push_back(std::move(strategy));
  }

  /// The layouts that a tensor may well exist in: its own, and those that its uses will ask for.
  std::vector<LayoutId> likely_layouts(ir::TensorId id) const {
    std::vector<LayoutId> layouts;
    if (graph_[id].is_number) return layouts;
    for (const Strategy& own : found_.strategies[id]) {
      if (layouts.size() < kLayoutsFollowed && std::ranges::count(layouts, own.result) == 0)
        layouts.push_back(own.result);
    }
    if (has_local_tensors_) return layouts;
    for (const Use& use : best_few(found_.uses[id], kLayoutsFollowed)) {
      for (const Demand& demand : best_few(use.demands, kLayoutsCombined)) {
        if (std::ranges::count(layouts, demand.need) == 0) layouts.push_back(demand.need);
      }
    }
    return layouts;
  }

  void follow_operands(ir::TensorId id) {
    const ir::Tensor& tensor = graph_[id];
    if (sweep_ > 0 && (is_settled(id) || evident_[id] != nullptr)) return;
    if (evident_[id] != nullptr && !is_settled(id)) return offer(id, {layout::effective(*evident_[id])});
    if (is_pinned_op(id)) return offer(id, rules_[id].yielding({layout::effective(sharding_of(tensor))}));
    if (is_settled(id))
      return offer(id, {tensor.is_number ? layout::Sharding{} : layout::effective(sharding_of(tensor))});
    // Each operand's placements, and the few of them that those of the others are combined with.
    std::vector<OpPlacement> all, leading;
    for (int position = 0; position < std::ssize(tensor.operands); ++position) {
      size_t rank = 0;
      for (const LayoutId layout : likely_layouts(tensor.operands[position])) {
        for (OpPlacement& placement : rules_[id].following_operand(position, layouts_[layout])) {
          const bool leads = rank < kLayoutsCombined && leading.size() < kStrategiesKept;
          if (leads && std::ranges::count(leading, placement) == 0) leading.push_back(placement);
          if (std::ranges::count(all, placement) == 0) all.push_back(std::move(placement));
        }
        ++rank;
      }
    }
    if (found_.strategies[id].empty() && tensor.as<ir::LibraryCall>() != nullptr) count_busy_devices(id);
    for (const OpPlacement& placement : all) {
      for (const OpPlacement& other :
           tensor.operands.size() > 1 ? std::span(leading) : std::span<OpPlacement>()) {
        offer(id, filled_from(placement, other));
        offer(id, filled_from(other, placement));
      }
      offer(id, placement);
    }
    // New layouts wait for the second sweep, when the estimates know what follows. Else they would
    // crowd out the program's own, which may win only later.
    if (sweep_ > 0 && tensor.as<ir::LibraryCall>() != nullptr && !operands_agree(id)) {
      for (OpPlacement& placement : rules_[id].over_batches(leading.front())) offer(id, std::move(placement));
    }
    // With several meshes, what depends on no input can be made on every rank and so serve them all.
    const bool one_mesh = graph_.meshes.size() == 1;
    if (found_.strategies[id].empty())
      offer(id, rules_[id].replicated_on(one_mesh ? graph_.meshes.front() : program_.home[id]));
  }

  /// Whether some strategy of the op needs no communication for any operand.
  bool operands_agree(ir::TensorId id) const {
    return std::ranges::any_of(found_.strategies[id], [&](const Strategy& strategy) {
      for (int position = 0; position < std::ssize(strategy.needs); ++position) {
        if (EdgeCosts::communicates(price_of_operand({id, position}, strategy.needs[position]))) return false;
      }
      return true;
    });
  }

  /// How many devices a matmul's operands are spread over before any use has had its say.
  void count_busy_devices(ir::TensorId id) {
    Axes axes;
    for (const ir::TensorId operand : graph_[id].operands) {
      const layout::Sharding& sharding = layouts_[found_.strategies[operand].front().result].sharding;
      if (sharding.mesh == program_.home[id]) axes = joined(axes, axes_of(sharding.dims));
    }
    busy_devices_[id] = devices_along(program_.home[id].get(), axes);
  }

  void follow_demands(ir::TensorId id) {
    if (is_settled(id) || evident_[id] != nullptr || has_local_tensors_) return;
    std::vector<OpPlacement> leading;
    for (const Strategy& strategy : best_few(found_.strategies[id], kLayoutsCombined))
      leading.push_back(strategy.placement);
    std::vector<LayoutId> followed;
    for (const Use& use : found_.uses[id]) {
      for (const Demand& demand : best_few(use.demands, kLayoutsFollowed)) {
        if (followed.size() == kStrategiesKept || std::ranges::count(followed, demand.need) > 0) continue;
        followed.push_back(demand.need);
        const OpPlacement wanted = rules_[id].yielding(layouts_[demand.need]);
        offer(id, wanted);
        for (const OpPlacement& placement : leading) {
          offer(id, filled_from(wanted, placement));
          offer(id, filled_from(placement, wanted));
        }
      }
    }
  }

  /// The estimate for having an operand in the layout `need`.
  double price_of_operand(Edge edge, LayoutId need) const {
    double least = kInfinity;
    for (const Strategy& offered : found_.strategies[graph_[edge.consumer].operands[edge.position]]) {
      if (offered.upstream < least)
        least = std::min(least, offered.upstream + costs_.cost(edge, offered.result, need) /
                                                       sharers_[edge.consumer][edge.position]);
    }
    return least;
  }

  void gather_demands(ir::TensorId id) {
    for (Use& use : found_.uses[id]) {
      use.demands.clear();
      for (const Strategy& strategy : found_.strategies[use.edge.consumer]) {
        const LayoutId need = strategy.needs[use.edge.position];
        const double rest = strategy.upstream + strategy.downstream - price_of_operand(use.edge, need);
        const auto known = std::ranges::find(use.demands, need, &Demand::need);
        if (known == use.demands.end()) {
          use.demands.push_back({need, rest});
        } else {
          known->rest = std::min(known->rest, rest);
        }
      }
      // The best of the tensor's own layouts has an outlook of 0.
      double least = kInfinity;
      for (const Strategy& own : found_.strategies[id])
        least = std::min(least, outlook(use, {&own.result, 1}, costs_));
      for (Demand& demand : use.demands) demand.rest -= least;
    }
  }

  /// Uses share reshards and lead to the same later ops, so their outlooks do not add up.
  double downstream_of(ir::TensorId id, size_t strategy) const {
    double worst = -kInfinity;
    for (const ir::TensorId result : ir::fellow_results(graph_, id)) {
      for (const Use& use : found_.uses[result])
        worst = std::max(worst, outlook(use, {&found_.strategies[result][strategy].result, 1}, costs_));
    }
    return worst == -kInfinity ? 0 : worst;
  }

  /// For a factored call, `id` is the first result.
  void keep_best(ir::TensorId id) {
    std::vector<Strategy>& strategies = found_.strategies[id];
    double least = kInfinity;
    for (size_t i = 0; i < strategies.size(); ++i) {
      Strategy& strategy = strategies[i];
      strategy.upstream = strategy.cost;
      for (int position = 0; position < std::ssize(strategy.needs); ++position) {
        strategy.upstream += price_of_operand({id, position}, strategy.needs[position]);
      }
      least = std::min(least, strategy.upstream);
      strategy.downstream = downstream_of(id, i);
    }
    for (Strategy& strategy : strategies) strategy.upstream -= least;
    if (strategies.size() == 1) return;
    for (const ir::TensorId result : ir::fellow_results(graph_, id) | std::views::reverse) {
      std::vector<Strategy>& own = found_.strategies[result];
      for (size_t i = 0; i < own.size(); ++i) {
        own[i].upstream = strategies[i].upstream;
        own[i].downstream = strategies[i].downstream;
      }
      std::ranges::stable_sort(own, {}, [](const Strategy& s) { return s.upstream + s.downstream; });
      if (own.size() > kStrategiesKept) own.resize(kStrategiesKept);
    }
  }

  const PreparedProgram& program_;
  const ir::Graph& graph_;
  LayoutTable& layouts_;
  const EdgeCosts& costs_;
  std::vector<OpRule> rules_;
  int sweep_ = 0;
  std::vector<std::vector<double>> sharers_;  ///< by consumer and position
  double world_size_;
  std::vector<double> busy_devices_;  ///< by library call: see `count_busy_devices`
  std::vector<const layout::Sharding*> evident_;
  /// A replicated tensor may then differ between devices, so they cannot share the work of computing it. Ops
  /// follow their operands, and never their uses.
  bool has_local_tensors_;
  Candidates found_;
};

}  // namespace

double outlook(const Use& use, std::span<const LayoutId> held, const EdgeCosts& costs) {
  double least = use.demands.empty() ? 0 : kInfinity;
  for (const Demand& demand : use.demands) {
    if (demand.rest < least) least = std::min(least, demand.rest + costs.cost(use.edge, held, demand.need));
  }
  return least;
}

Candidates find_candidates(const PreparedProgram& program, LayoutTable& layouts, const EdgeCosts& costs) {
  return CandidateFinder(program, layouts, costs).run();
}

}  // namespace meshfuse::sharding
