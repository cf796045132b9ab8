#include "schedule/tile_work.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "schedule/tile_walk.h"

namespace meshfuse::schedule {
namespace {

/// A reduced dim takes lanes only if it is a multiple of this.
constexpr int64_t kFewestReducedLanes = 4;

/// When a stage runs. Loads in other walks than the first are in round -1, and each level of reductions takes
/// another round.
struct Moment {
  int round = 0, walk = 0;
  auto operator<=>(const Moment&) const = default;

  /// The first moment of another walk that is not before this one.
  Moment next_in(int other) const { return {other >= walk ? round : round + 1, other}; }
};

class TileWorkPlanner {
  using ValueId = dataflow::ValueId;
  using Kind = dataflow::Value::Kind;

 public:
  TileWorkPlanner(const dataflow::KernelProblem& problem, const layout::Domain& domain,
                  const AccessOrders& found)
      : problem_(problem), flow_(problem.flow), domain_(domain), dims_(found.dims) {
    for (const AccessOrder& order : found.orders) {
      for (const int position : order.accesses) {
        const dataflow::Access& access = problem.accesses[position];
        (access.is_store ? walk_of_store_[access.store] : walk_of_[access.load]) =
            static_cast<int>(work_.walks.size());
      }
      work_.walks.push_back({order.dims, order.accesses});
    }
  }

  TileWork run(bool may_add_walks) && {
    for (const ValueId reduction : problem_.reductions) {
      if (!spans_tiles(problem_, reduction)) walk_of_[reduction] = walk_for(reduction, may_add_walks);
    }
    for (ValueId id = 0; id < flow_.size(); ++id) find_origin(id);
    std::map<int, TileWork::Step> states;  // by walk
    for (const int store : problem_.all_stores()) place_store(store, states);
    find_uses();
    for (const auto& [value, users] : users_) keep(value, users);
    list_steps();
    for (auto& [walk, step] : states) work_.steps.push_back(std::move(step));
    return std::move(work_);
  }

 private:
  /// Best is a walk whose lanes run along what is reduced: they leave one state, where lanes across it would
  /// each have their own to pass from thread to thread. A few elements are better left to one thread.
  int walk_for(ValueId reduction, bool may_add_walks) {
    const auto is_reduced = [&](int dim) {
      return (domain_[dims_[dim]].roots & flow_[reduction].reduced) != 0;
    };
    const auto runs_across = [&](const TileWork::Walk& walk) { return !is_reduced(walk.order.front()); };
    const auto runs_along = [&](const TileWork::Walk& walk) {
      return !runs_across(walk) && domain_[dims_[walk.order.front()]].extent % kFewestReducedLanes == 0;
    };
    std::vector<TileWork::Walk>& walks = work_.walks;
    TileWork::Walk own{walks.front().order};
    int64_t elements = 1;
    for (const int dim : own.order) elements *= is_reduced(dim) ? domain_[dims_[dim]].extent.value() : 1;
    std::ranges::stable_partition(own.order, is_reduced);

    const bool is_for_one_thread = elements <= kLongestDimInThread;
    if (is_for_one_thread && runs_across(walks.front())) return 0;
    auto chosen = std::ranges::find_if(walks, runs_along);
    if (chosen == walks.end() && may_add_walks && runs_along(own))
      chosen = walks.insert(chosen, std::move(own));
    if (chosen == walks.end()) chosen = std::ranges::find_if(walks, runs_across);
    return chosen == walks.end() ? 0 : static_cast<int>(chosen - walks.begin());
  }

  void find_origin(ValueId id) {
    const Kind kind = flow_[id].kind;
    const std::vector<ValueId> inputs = flow_.inputs_of(id);
    std::optional<Moment> origin;
    bool streams = kind == Kind::Load && walk_of_.contains(id);
    for (const ValueId input : inputs) {
      if (origins_[input]) origin = std::max({origin.value_or(Moment{}), *origins_[input], Moment{}});
      streams = streams || streams_[input];
    }
    if (kind == Kind::Reduction) {
      const Moment ready = origin.value_or(Moment{});
      origin = ready.next_in(walk_of_.try_emplace(id, ready.walk).first->second);
      stages_[*origin].reductions.push_back(id);
      work_.walks[origin->walk].reductions.push_back(id);
    } else if (kind == Kind::Field) {
      ++origin->round;
      streams = false;
    } else if (streams && !origin) {
      const int walk = inputs.empty() ? walk_of_.at(id) : 0;
      origin = {walk == 0 ? 0 : -1, walk};
    }
    origins_.push_back(origin);
    streams_.push_back(streams);
  }

  /// Such as a widening or an `abs`. Keeping its operand is no larger, and may serve other users too.
  bool is_cheap_function_of_one_value(const dataflow::Value& value) const {
    using enum ir::PointwiseKind;
    const ir::PointwiseKind op = value.op.kind;
    if (value.kind != Kind::Compute || (op != Cast && op != Abs && op != Neg && op != Mul)) return false;
    std::set<ValueId> varying(value.operands.begin(), value.operands.end());
    std::erase_if(varying, [&](ValueId id) { return flow_[id].kind == Kind::Number; });
    return varying.size() == 1 && size_of(flow_[*varying.begin()].dtype) <= size_of(value.dtype);
  }

  /// Whether the stage at `now` takes the value from an earlier one, rather than computing it.
  bool is_taken(ValueId id, Moment now) const {
    const Kind kind = flow_[id].kind;
    const std::optional<Moment>& origin = origins_[id];
    if (!origin || *origin >= now || kind == Kind::Bounded || kind == Kind::Index) return false;
    return (origin->walk != now.walk || streams_[id]) && !is_cheap_function_of_one_value(flow_[id]);
  }

  /// Last stage first, since each adds to the work of those before it.
  void find_uses() {
    std::map<Moment, std::vector<ValueId>> owed;
    for (auto stage = stages_.end(); stage != stages_.begin();) {
      const Moment now = (--stage)->first;
      std::vector<ValueId> targets = owed[now];
      std::ranges::copy(stage->second.reductions, std::back_inserter(targets));
      for (const int store : stage->second.stores) targets.push_back(problem_.stores[store].value);
      const auto stops = [&](ValueId id) { return flow_[id].kind == Kind::Field || is_taken(id, now); };
      for (const ValueId id : flow_.needed_by(targets, stops)) {
        if (!is_taken(id, now)) continue;
        users_[id].insert(now);
        owed[*origins_[id]].push_back(id);
        stages_.try_emplace(*origins_[id]);
      }
    }
  }

  /// The first user in each walk takes it from shared memory, and leaves it in registers for the others.
  void keep(ValueId value, const std::set<Moment>& users) {
    const Moment origin = *origins_[value];
    const auto add = [&](Moment filler) {
      work_.kept.push_back({value, {filler.walk}});
      return stages_[filler].fills.emplace_back(static_cast<int>(work_.kept.size()) - 1);
    };
    std::optional<int> shared;
    std::map<int, Moment> first_in{{origin.walk, origin}};
    std::map<int, int> registers_in;
    for (const Moment user : users) {
      if (first_in.try_emplace(user.walk, user).second) {
        if (!shared) shared = add(origin);
        std::vector<int>& walks = work_.kept[*shared].walks;
        walks.insert(std::ranges::upper_bound(walks, user.walk), user.walk);
        stages_[user].uses.push_back(*shared);
      } else {
        if (!registers_in.contains(user.walk)) registers_in[user.walk] = add(first_in.at(user.walk));
        stages_[user].uses.push_back(registers_in[user.walk]);
      }
    }
  }

  static std::string purpose_of(Moment moment, const Stage& stage) {
    const char* verb = moment.round < 0                           ? "read"
                       : !stage.reductions.empty()                ? "reduce"
                       : moment.walk == 0 || stage.stores.empty() ? "work"
                                                                  : "write";
    return std::string(verb) + (moment.walk == 0 ? " along the tile" : " across the tile");
  }

  /// One that the store is made of, or else the widest that keeps all that tells its elements apart.
  ValueId reduction_behind(int store) const {
    const ValueId value = problem_.stores[store].value;
    for (const ValueId id :
         flow_.needed_by({&value, 1}, [&](ValueId v) { return flow_[v].kind == Kind::Field; })) {
      if (flow_[id].kind == Kind::Field) return flow_[id].operands[0];
    }
    const layout::RootSet kept = problem_.domain.roots_in(problem_.store_access(store).offset);
    return std::ranges::max(problem_.reductions, {}, [&](ValueId id) {
      return std::pair((flow_[id].reduced & kept) == 0, std::popcount(flow_[id].reduced));
    });
  }

  /// A result of a reduction is stored by the first of the threads that hold it. That is in the stage that
  /// uses it for the elements, so that a scale is computed once.
  void place_store(int store, std::map<int, TileWork::Step>& states) {
    const Moment ready = origins_[problem_.stores[store].value].value_or(Moment{});
    if (const auto walk = walk_of_store_.find(store); walk != walk_of_store_.end())
      return stages_[ready.next_in(walk->second)].stores.push_back(store);
    const ValueId reduction = reduction_behind(store);
    const int walk = walk_of_.at(reduction);
    if (spans_tiles(problem_, reduction)) {
      const TileWork::Step none{walk, {.purpose = "this block's states"}, reduction};
      return states.try_emplace(walk, none).first->second.stage.stores.push_back(store);
    }
    Expr is_first = 1;
    for (const layout::AxisId dim : dims_) {
      if ((domain_[dim].roots & flow_[reduction].reduced) != 0)
        is_first = both(is_first, lt(domain_[dim].index, 1));
    }
    Stage& stage = stages_[ready.next_in(walk)];
    stage.stores.push_back(store);
    stage.stores_only_where[store] = is_first;
  }

  /// A walk goes on for as long as it has what it needs, which frees its registers sooner.
  void list_steps() {
    std::set<int> filled;
    const auto is_filled = [&](int kept) { return filled.contains(kept); };
    for (auto next = stages_.begin(); next != stages_.end();) {
      const Moment now = next->first;
      next->second.purpose = purpose_of(now, next->second);
      filled.insert(next->second.fills.begin(), next->second.fills.end());
      work_.steps.push_back({now.walk, std::move(next->second)});
      stages_.erase(next);
      next = std::ranges::find(stages_, now.walk, [](const auto& stage) { return stage.first.walk; });
      if (now.round < 0 || next == stages_.end() || !std::ranges::all_of(next->second.uses, is_filled))
        next = stages_.begin();
    }
  }

  const dataflow::KernelProblem& problem_;
  const dataflow::Dataflow& flow_;
  const layout::Domain& domain_;
  const std::vector<layout::AxisId>& dims_;
  std::map<ValueId, int> walk_of_;  ///< of the reductions, and of the loads that have an order
  std::map<int, int> walk_of_store_;
  /// By value: the stage that makes it. None if any stage can, as for a bias.
  std::vector<std::optional<Moment>> origins_;
  /// By value: whether it needs the tile's loads, other than through a reduction.
  std::vector<bool> streams_;
  std::map<ValueId, std::set<Moment>> users_;  ///< the stages that take a value from an earlier one
  std::map<Moment, Stage> stages_;
  TileWork work_;
};

}  // namespace

int64_t TileWork::shared_bytes_per_element(const dataflow::KernelProblem& problem) const {
  int64_t bytes = 0;
  for (const Kept& one : kept) bytes += one.walks.size() > 1 ? size_of(problem.flow[one.value].dtype) : 0;
  return bytes;
}

bool spans_tiles(const dataflow::KernelProblem& problem, dataflow::ValueId reduction) {
  return problem.graph[problem.flow[reduction].tensor].as<ir::Reduce>()->per_block;
}

TileWork plan_tile_work(const dataflow::KernelProblem& problem, const layout::Domain& domain,
                        const AccessOrders& found, bool may_add_walks) {
  return TileWorkPlanner(problem, domain, found).run(may_add_walks);
}

}  // namespace meshfuse::schedule
