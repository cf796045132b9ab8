// The search takes the ops in order. A *state* is one choice of strategies for the ops so far, and the *beam*
// is the best few states. All that later ops can see of a state is the layouts in which each live tensor
// exists:
//
//   y = matmul(x, w)     state 1   y is partial                  cost 0
//                        state 2   y is [a, None]                cost 9, for moving x and w
//   z = relu(y)          from 1    y is dead, z is [a, None]     cost 4, with a reduce-scatter
//                        from 2    y is dead, z is [a, None]     cost 9: looks the same, so it is dropped
//
// States are ranked by their cost so far plus their outlook, or the beam would fill with those that have only
// put a move off. They agree on most tensors, so a state lists only the others, each in a numbered *slot*.
#include "sharding/propagate/search.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>

#include "ir/factored_call.h"
#include "meshfuse/interrupt.h"

namespace meshfuse::sharding {
namespace {

constexpr size_t kBeamWidth = 32;
/// How many of a tensor's remaining uses its outlook covers.
constexpr size_t kUsesAhead = 3;
/// A backward pass that starts within this many ops is not far.
constexpr ir::TensorId kNearOps = 64;

/// Numbers the sets of layouts that tensors exist in. 0 is the empty set.
class HeldSets {
 public:
  const std::vector<LayoutId>& operator[](int set) const { return *sets_[set]; }

  int with(int set, LayoutId layout) {
    const auto [known, added] = unions_.try_emplace({set, layout});
    if (!added) return known->second;
    std::vector<LayoutId> layouts = *sets_[set];
    layouts.insert(std::ranges::upper_bound(layouts, layout), layout);
    const auto [entry, is_new] = ids_.try_emplace(std::move(layouts), static_cast<int>(sets_.size()));
    if (is_new) sets_.push_back(&entry->first);
    return known->second = entry->second;
  }

 private:
  std::map<std::vector<LayoutId>, int> ids_{{{}, 0}};
  std::vector<const std::vector<LayoutId>*> sets_{&ids_.begin()->first};
  std::map<std::pair<int, LayoutId>, int> unions_;
};

struct SearchState {
  std::vector<int> held;  ///< by slot: the set of layouts in which that slot's tensor exists
  uint64_t hash = 0;      ///< of `held`, without the tensors that are set aside
  double cost = 0;
  double outlook = 0;  ///< summed over the live tensors
};

/// A state of the beam followed by a strategy of the next op.
struct Extension {
  int parent = 0;
  int strategy = 0;
};

uint64_t slot_hash(int slot, int set) {
  uint64_t bits = (static_cast<uint64_t>(slot) << 32 | static_cast<uint32_t>(set)) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9;
  return set == 0 ? 0 : bits ^ bits >> 29;
}

class BeamSearch {
 public:
  BeamSearch(const ir::Graph& graph, const Candidates& candidates, const EdgeCosts& costs)
      : graph_(graph),
        candidates_(candidates),
        costs_(costs),
        slots_(graph.size(), -1),
        agreed_(graph.size()),
        uses_done_(graph.size()),
        is_set_aside_(graph.size()),
        next_backward_(graph.size() + 1, graph.size()) {
    for (ir::TensorId id = graph.size(); id-- > 0;)
      next_backward_[id] =
          graph[id].is_in_backward_pass() && !graph[id].is_number ? id : next_backward_[id + 1];
  }

  std::vector<Strategy> run() {
    for (ir::TensorId id = 0; id < graph_.size(); ++id) advance(id);
    std::vector<Strategy> chosen(graph_.size());
    int state = 0;
    for (ir::TensorId id = graph_.size(); id-- > 0;) {
      const Extension taken = history_[id].empty() ? Extension{state, 0} : history_[id][state];
      chosen[id] = candidates_.strategies[id][taken.strategy];
      state = taken.parent;
    }
    return chosen;
  }

 private:
  /// An operand of the current op, with the positions that it has there.
  struct Read {
    ir::TensorId tensor;
    std::vector<int> positions;
  };

  /// What one strategy does to the slot of an operand or the result.
  struct Effect {
    int held = 0;
    double cost = 0;
    double outlook = 0;  ///< the change
  };

  double outlook_of(ir::TensorId tensor, size_t uses_done, int set) const {
    const std::span<const Use> left = std::span(candidates_.uses[tensor]).subspan(uses_done);
    double worst = 0;
    for (size_t i = 0; i < std::min(left.size(), kUsesAhead); ++i) {
      const double estimate = outlook(left[i], sets_[set], costs_);
      worst = i == 0 ? estimate : std::max(worst, estimate);
    }
    return worst;
  }

  /// By strategy, for an operand that exists in the layouts of `set`.
  std::vector<Effect> effects_on(ir::TensorId id, const Read& read, int set) {
    const size_t done = uses_done_[read.tensor] + read.positions.size();
    const double before = outlook_of(read.tensor, uses_done_[read.tensor], set);
    std::vector<Effect> effects;
    for (const Strategy& strategy : candidates_.strategies[id]) {
      Effect effect{.held = set};
      for (const int position : read.positions) {
        const double cost = costs_.cost({id, position}, sets_[effect.held], strategy.needs[position]);
        if (EdgeCosts::communicates(cost)) effect.held = sets_.with(effect.held, strategy.needs[position]);
        effect.cost += cost;
      }
      effect.outlook = outlook_of(read.tensor, done, effect.held) - before;
      if (done == candidates_.uses[read.tensor].size()) effect.held = 0;
      effects.push_back(effect);
    }
    return effects;
  }

  std::vector<Read> reads_of(ir::TensorId id) const {
    std::vector<Read> reads;
    if (ir::is_later_result(graph_[id])) return reads;
    for (int position = 0; position < std::ssize(graph_[id].operands); ++position) {
      const ir::TensorId operand = graph_[id].operands[position];
      if (graph_[operand].is_number) continue;
      const auto known = std::ranges::find(reads, operand, &Read::tensor);
      (known != reads.end() ? *known : reads.emplace_back(Read{operand, {}})).positions.push_back(position);
    }
    return reads;
  }

  /// Whether, once op `now` is done, the tensor's next use is in a backward pass far ahead. States that
  /// differ only in such tensors are merged. Else the beam would fill up with variants of the first layer,
  /// and have no room to search the others.
  bool waits_for_backward(ir::TensorId tensor, size_t uses_done, ir::TensorId now) const {
    const std::vector<Use>& uses = candidates_.uses[tensor];
    return uses_done < uses.size() && next_backward_[now] > now + kNearOps &&
           uses[uses_done].edge.consumer >= next_backward_[now];
  }

  uint64_t hash_of(ir::TensorId tensor, int set) const {
    return is_set_aside_[tensor] ? 0 : slot_hash(slots_[tensor], set);
  }

  void set_aside(ir::TensorId tensor, bool is_aside) {
    if (is_set_aside_[tensor] == is_aside) return;
    is_set_aside_[tensor] = is_aside;
    if (slots_[tensor] < 0) return;
    for (SearchState& state : beam_) state.hash ^= slot_hash(slots_[tensor], state.held[slots_[tensor]]);
  }

  int take_slot() {
    if (free_slots_.empty()) {
      free_slots_.push_back(static_cast<int>(beam_.front().held.size()));
      for (SearchState& state : beam_) state.held.push_back(0);
    }
    const int slot = free_slots_.back();
    free_slots_.pop_back();
    return slot;
  }

  /// Gives the tensor a slot, if it has none.
  void let_states_differ_on(ir::TensorId id) {
    if (slots_[id] >= 0) return;
    const int slot = slots_[id] = take_slot();
    for (SearchState& state : beam_) {
      state.held[slot] = agreed_[id];
      state.hash ^= hash_of(id, agreed_[id]);
    }
  }

  /// Frees its slot if all states hold it alike, as they do once it is dead.
  void note_agreement_on(ir::TensorId id) {
    const int slot = slots_[id], set = beam_.front().held[slot];
    if (std::ranges::any_of(beam_, [&](const SearchState& state) { return state.held[slot] != set; })) return;
    for (SearchState& state : beam_) {
      state.held[slot] = 0;
      state.hash ^= hash_of(id, set);
    }
    agreed_[id] = set;
    free_slots_.push_back(std::exchange(slots_[id], -1));
  }

  void advance(ir::TensorId id) {
    check_interrupt();
    const std::vector<Strategy>& strategies = candidates_.strategies[id];
    const std::vector<Read> reads = reads_of(id);
    history_.emplace_back();
    for (const Read& read : reads)
      set_aside(read.tensor,
                waits_for_backward(read.tensor, uses_done_[read.tensor] + read.positions.size(), id));
    set_aside(id, waits_for_backward(id, 0, id));
    const auto is_agreed = [&](const Read& read) { return slots_[read.tensor] < 0; };
    if (strategies.size() == 1 && std::ranges::all_of(reads, is_agreed)) {
      // It does the same to every state, so they keep their order.
      for (const Read& read : reads)
        agreed_[read.tensor] = effects_on(id, read, agreed_[read.tensor])[0].held;
      agreed_[id] = sets_.with(0, strategies[0].result);
    } else {
      for (const Read& read : reads) let_states_differ_on(read.tensor);
      let_states_differ_on(id);
      extend_states(id, reads);
      for (const Read& read : reads) note_agreement_on(read.tensor);
      note_agreement_on(id);
    }
    for (const Read& read : reads) uses_done_[read.tensor] += read.positions.size();
  }

  void extend_states(ir::TensorId id, const std::vector<Read>& reads) {
    const std::vector<Strategy>& strategies = candidates_.strategies[id];
    const bool used = !candidates_.uses[id].empty();
    std::vector<Effect> results;
    for (const Strategy& strategy : strategies) {
      const int set = used ? sets_.with(0, strategy.result) : 0;
      results.push_back({set, strategy.cost, outlook_of(id, 0, set)});
    }
    // A factored call is chosen once, at its first result, and states that differ in that choice stay apart
    // until its last.
    const auto fellows = ir::fellow_results(graph_, id);
    std::vector<std::unordered_map<int, std::vector<Effect>>> effects(reads.size());
    // Calls `apply` with each tensor whose slot an extension changes, and how.
    const auto for_each_effect = [&](Extension extension, const auto& apply) {
      for (size_t i = 0; i < reads.size(); ++i) {
        const int slot = slots_[reads[i].tensor];
        const auto [entry, added] = effects[i].try_emplace(beam_[extension.parent].held[slot]);
        if (added) entry->second = effects_on(id, reads[i], entry->first);
        apply(reads[i].tensor, entry->second[extension.strategy]);
      }
      apply(id, results[extension.strategy]);
    };

    // Only the states that survive get their slots copied.
    std::vector<std::pair<Extension, SearchState>> next;
    std::unordered_map<uint64_t, size_t> by_hash;
    for (int parent = 0; parent < std::ssize(beam_); ++parent) {
      check_interrupt();
      const SearchState& from = beam_[parent];
      for (int strategy = 0; strategy < std::ssize(strategies); ++strategy) {
        if (id != fellows.front() && strategy != history_[id - 1][parent].strategy) continue;
        SearchState state{.hash = from.hash,
                          .cost = from.cost - beam_.front().cost,
                          .outlook = from.outlook - beam_.front().outlook};
        for_each_effect({parent, strategy}, [&](ir::TensorId tensor, const Effect& effect) {
          state.hash ^= hash_of(tensor, from.held[slots_[tensor]]) ^ hash_of(tensor, effect.held);
          state.cost += effect.cost;
          state.outlook += effect.outlook;
        });
        const auto [entry, added] =
            by_hash.try_emplace(state.hash + (id != fellows.back() ? strategy : 0), next.size());
        if (added) next.emplace_back();
        if (added || state.cost < next[entry->second].second.cost)
          next[entry->second] = {{parent, strategy}, state};
      }
    }
    std::ranges::stable_sort(next, {},
                             [](const auto& entry) { return entry.second.cost + entry.second.outlook; });
    next.resize(std::min(next.size(), kBeamWidth));

    std::vector<SearchState> beam;
    for (const auto& [extension, state] : next) {
      history_.back().push_back(extension);
      std::vector<int>& held = beam.emplace_back(state).held;
      held = beam_[extension.parent].held;
      for_each_effect(extension,
                      [&](ir::TensorId tensor, const Effect& effect) { held[slots_[tensor]] = effect.held; });
    }
    beam_ = std::move(beam);
  }

  const ir::Graph& graph_;
  const Candidates& candidates_;
  const EdgeCosts& costs_;
  HeldSets sets_;
  std::vector<int> slots_;   ///< by tensor; -1 if it has none
  std::vector<int> agreed_;  ///< by tensor without a slot: the set that it exists in
  std::vector<int> free_slots_;
  std::vector<size_t> uses_done_;
  std::vector<bool> is_set_aside_;           ///< by tensor: see `waits_for_backward`
  std::vector<ir::TensorId> next_backward_;  ///< by tensor: the first of a backward pass from there on
  std::vector<SearchState> beam_{SearchState{}};
  /// By tensor, then by state of the beam after it. Empty where the op left the beam as it was.
  std::vector<std::vector<Extension>> history_;
};

}  // namespace

std::vector<Strategy> choose_strategies(const ir::Graph& graph, const Candidates& candidates,
                                        const EdgeCosts& costs) {
  return BeamSearch(graph, candidates, costs).run();
}

}  // namespace meshfuse::sharding
