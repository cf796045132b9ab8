#include "dataflow/overwrites.h"

#include <algorithm>

namespace meshfuse::dataflow {
namespace {

bool needs_a_reduction(const KernelProblem& problem, ValueId value) {
  const auto is_field = [&](ValueId id) { return problem.flow[id].kind == Value::Kind::Field; };
  return std::ranges::any_of(problem.flow.needed_by({&value, 1}, is_field), is_field);
}

bool is_needed_in_a_pass(const KernelProblem& problem, ValueId load) {
  std::vector<ValueId> in_passes = problem.reductions;
  for (const int store : problem.stores_with_role({Member::Role::Elements}))
    in_passes.push_back(problem.stores[store].value);
  return std::ranges::count(problem.flow.needed_by(in_passes, [](ValueId) { return false; }), load) > 0;
}

/// By a row's result itself, and not by way of a reduction.
bool is_needed_after_the_passes(const KernelProblem& problem, ValueId load) {
  std::vector<ValueId> results;
  for (const int store : problem.stores_with_role({Member::Role::Rows}))
    results.push_back(problem.stores[store].value);
  const auto is_field = [&](ValueId id) { return problem.flow[id].kind == Value::Kind::Field; };
  return std::ranges::count(problem.flow.needed_by(results, is_field), load) > 0;
}

/// One thread stores all of a row's results, in one stage, unless some are those of subrows.
bool updates_own_row(const KernelProblem& problem, const Access& load, const Access& store) {
  const Frame* second = problem.segment.second_frame();
  return problem.stores[store.store].role == Member::Role::Rows && load.offset == store.offset &&
         problem.by_hand == nullptr && !problem.segment.reduces_in_tiles &&
         (second == nullptr || !second->reduces_innermost()) && !is_needed_in_a_pass(problem, load.load);
}

bool is_one_for_its_row(const KernelProblem& problem, const Access& load, const Access& store) {
  const auto is_of_rows = [&](ValueId reduction) {
    return problem.flow[reduction].reduced == problem.reduced;
  };
  if (problem.block || problem.by_hand != nullptr || problem.segment.reduces_in_tiles ||
      !std::ranges::all_of(problem.reductions, is_of_rows) ||
      (problem.roots_of(load.load) & problem.reduced) != 0 || needs_a_reduction(problem, load.load) ||
      !needs_a_reduction(problem, problem.stores[store.store].value))
    return false;
  for (size_t d = 0; d < load.at.size(); ++d) {
    const bool picks_the_row = (problem.roots_of(store.at[d]) & ~problem.reduced) != 0;
    if (picks_the_row && load.at[d] != store.at[d]) return false;
  }
  return !is_needed_in_a_pass(problem, load.load);
}

/// Among peers, rows are sent and tiles delivered in stages of their own, so only the plain case is safe.
bool only_loads_what_it_replaces(const KernelProblem& problem, BufferId old, std::span<const Access> stores) {
  return std::ranges::all_of(problem.accesses, [&](const Access& load) {
    if (load.is_store || stores.empty() || problem.memory[load.tensor].buffer != old) return true;
    const bool is_of_a_row = problem.reduced != 0 && (problem.roots_of(load.load) & problem.reduced) == 0;
    return problem.stores[stores.front().store].role == Member::Role::Elements && !is_of_a_row &&
           load.offset == stores.front().offset;
  });
}

}  // namespace

std::optional<std::vector<ValueId>> loads_before_overwriting(const KernelProblem& problem,
                                                             ir::TensorId result, BufferId old) {
  std::vector<Access> stores = problem.accesses;
  std::erase_if(stores, [&](const Access& access) { return !access.is_store || access.tensor != result; });
  std::vector<ValueId> early;
  if (problem.segment.peers)
    return only_loads_what_it_replaces(problem, old, stores) ? std::optional(early) : std::nullopt;
  // Where another window stores, this one may not read.
  if (stores.empty() && problem.segment.windows.empty()) return early;
  for (const ValueId id : problem.loads_behind(problem.all_stores())) {
    const Access& load = problem.load_access(id);
    if (problem.memory[load.tensor].buffer != old) continue;
    if (stores.size() == 1 && updates_own_row(problem, load, stores.front())) continue;
    if (stores.empty() || problem.stores[stores.front().store].role != Member::Role::Elements)
      return std::nullopt;
    if (std::ranges::count(stores, load.offset, &Access::offset) > 0) {
      // In rows of one element a row's result may read just that place, but only once it is overwritten.
      if (is_needed_after_the_passes(problem, id)) return std::nullopt;
      continue;
    }
    if (!is_one_for_its_row(problem, load, stores.front())) return std::nullopt;
    early.push_back(id);
  }
  return early;
}

std::vector<ValueId> loads_before_overwriting(const KernelProblem& problem) {
  std::vector<ValueId> early;
  for (const Member& member : problem.segment.members) {
    if (problem.reductions.empty()) continue;
    const std::optional<BufferId> old = problem.memory[member.tensor].overwrites;
    if (!old) continue;
    const std::vector<ValueId> loads = loads_before_overwriting(problem, member.tensor, *old).value();
    early.insert(early.end(), loads.begin(), loads.end());
  }
  return early;
}

}  // namespace meshfuse::dataflow
