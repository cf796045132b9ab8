// threadIdx.x runs along a subrow, threadIdx.y over the subrows of a row, and threadIdx.z over the rows of a
// block. So a subrow's states meet along x alone, and a row's along x and y. In a cluster, each block takes a
// part of every subrow.
#include <fmt/core.h>

#include <algorithm>

#include "schedule/give_scopes.h"
#include "schedule/row_launch.h"
#include "schedule/schedulers.h"
#include "schedule/scopes.h"
#include "support/integers.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kMinSubrowBlockThreads = 128, kMaxSubrowBlockThreads = 512;
constexpr int64_t kSubrowWordsPerThread = 32;
/// Left free for combining reductions across warps.
constexpr int64_t kSubrowScratchBytes = 8192;
/// In a cluster, a thread of each subrow sends its state to each block, and the states of all must fit the
/// scratch.
constexpr int64_t kMaxSubrowsInCluster = 32, kMinSubrowVectorsInCluster = 32;

struct SubrowLaunch {
  RowHome home = RowHome::Registers;
  int64_t along = 1, across = 1;  ///< threads
  int64_t turns = 1;              ///< subrows for each thread
  int64_t unroll = 1;
  int64_t rounds = 1;  ///< sweeps over a subrow; 0 if that is left to run time
};

/// About `threads` in all, and whole warps unless the row needs less than one. For 224 subrows of 4 vectors
/// and 512 threads, 4 go along and 112 across, in 2 turns.
SubrowLaunch arrange_threads(int64_t threads, int64_t subrows, const Expr& vectors, Guards& guards) {
  const int64_t power_of_two = power_of_two_above(subrows);
  const int64_t for_whole_lines = subrows <= kMaxSubrowBlockThreads ? 8 : 4;
  SubrowLaunch launch{.along =
                          guards.magnitude(vectors, 1, std::max(threads / power_of_two, for_whole_lines))};
  launch.turns = divided_up(subrows * launch.along, std::max(threads, launch.along));
  const int64_t in_warp = std::clamp<int64_t>(kWarpSize / launch.along, 1, power_of_two);
  launch.across = rounded_up(divided_up(subrows, launch.turns), in_warp);
  return launch;
}

int64_t choose_subrow_cluster(const SchedulingContext& context, int64_t subrows, const Expr& vectors) {
  if (subrows > kMaxSubrowsInCluster) return 1;
  const int64_t blocks = choose_cluster(context, false);
  return blocks > 1 && context.guards.holds(le(blocks * kMinSubrowVectorsInCluster, vectors)) ? blocks : 1;
}

SubrowLaunch choose_subrow_launch(const SchedulingContext& context, int64_t subrows, const Expr& vectors,
                                  int64_t lanes, bool in_cluster) {
  const dataflow::KernelProblem& problem = context.problem;
  Guards& guards = context.guards;
  const int64_t words = RowPasses::of(problem, RowHome::Registers).words_per_element(problem) * lanes;
  const int64_t unroll = context.varied_unroll(std::clamp<int64_t>(kSubrowWordsPerThread / words, 2, 4));
  if (!in_cluster && guards.holds(le(subrows * vectors, kMaxRowInRegisters / words))) {
    const int64_t wanted =
        guards.magnitude(ceil_div(subrows * vectors, unroll), kWarpSize, kMaxSubrowBlockThreads);
    SubrowLaunch launch = arrange_threads(std::min(context.varied_threads(wanted), kMaxSubrowBlockThreads),
                                          subrows, vectors, guards);
    launch.unroll = guards.value(ceil_div(vectors, launch.along));
    return launch;
  }
  SubrowLaunch launch = arrange_threads(kMaxSubrowBlockThreads, subrows, vectors, guards);
  // Such a block has its SM to itself, and must keep its memory busy alone.
  if (!in_cluster && launch.along * launch.across < 3 * kMaxSubrowBlockThreads / 4 && launch.turns == 1)
    launch = arrange_threads(2 * kMaxSubrowBlockThreads, subrows, vectors, guards);
  launch.unroll = guards.magnitude(ceil_div(vectors, launch.along), 1, power_of_two_below(unroll));
  const Expr rounds = ceil_div(vectors, launch.along * launch.unroll);
  const int64_t round_bytes = RowPasses::of(problem, RowHome::Shared).kept_bytes_per_element(problem) *
                              launch.turns * launch.across * launch.along * launch.unroll * lanes;
  // In a cluster, another block may send a state at any time, so each reduction needs scratch of its own.
  const int64_t scratch = kSubrowScratchBytes * (in_cluster ? 1 + std::ssize(problem.reductions) : 1);
  const bool fits =
      round_bytes > 0 && guards.holds(le(rounds * round_bytes, context.target.max_shared_bytes - scratch));
  launch.home = fits ? RowHome::Shared : RowHome::Global;
  launch.rounds = fits ? guards.value(rounds) : 0;
  return launch;
}

/// Moves the stores that have an element for each subrow out of the last stage, which has a thread for each
/// row.
void store_by_subrows(const dataflow::KernelProblem& problem, std::vector<layout::AxisId> loops,
                      KernelSchedule& schedule) {
  if (problem.stores_with_role({dataflow::Member::Role::Rows, dataflow::Member::Role::RowReduction}).empty())
    return;
  Stage own{.purpose = "results of each subrow", .loops = std::move(loops)};
  std::vector<int> of_rows;
  for (const int store : schedule.stages.back().stores)
    ((problem.roots_of(problem.store_access(store).offset) & problem.reduced) != 0 ? own.stores : of_rows)
        .push_back(store);
  schedule.stages.back().stores = std::move(of_rows);
  if (schedule.stages.back().stores.empty()) schedule.stages.pop_back();
  if (!own.stores.empty()) schedule.stages.push_back(std::move(own));
}

}  // namespace

Proposal schedule_subrows(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  const dataflow::Frame* second = problem.segment.second_frame();
  if (second == nullptr || !problem.segment.frame.subrows_in(*second))
    return Declined{"it reduces no parts of its rows"};
  KernelSchedule schedule{.domain = problem.domain};
  layout::Domain& domain = schedule.domain;

  layout::RootSet along_subrows = problem.reduced;
  for (const dataflow::ValueId id : problem.reductions) along_subrows &= problem.flow[id].reduced;
  std::vector<layout::AxisId> inner_roots, outer_roots;
  for (const layout::AxisId root : problem.roots(true))
    ((domain[root].roots & along_subrows) != 0 ? inner_roots : outer_roots).push_back(root);
  const layout::AxisId subrows = domain.merge(outer_roots), columns = domain.merge(inner_roots);
  const int64_t lanes = context.guards.alignment(
      domain[columns].extent, vectorize::propose_vectors(context, inner_roots, false).lanes);
  const layout::SplitAxes vectors = domain.split(columns, lanes, true);
  const int64_t count = context.guards.value(domain[subrows].extent);
  const int64_t cluster = choose_subrow_cluster(context, count, domain[vectors.outer].extent);
  std::optional<layout::SplitAxes> shares;
  if (cluster > 1) {
    shares = share_among_blocks(domain, vectors.outer, cluster);
    schedule.cluster = ParallelType::BIDy;
  }
  const layout::AxisId own_vectors = shares ? shares->inner : vectors.outer;
  const SubrowLaunch launch =
      choose_subrow_launch(context, count, domain[own_vectors].extent, lanes, cluster > 1);

  const int64_t row_threads = launch.along * launch.across;
  const int64_t rows_per_block = std::clamp<int64_t>(kMinSubrowBlockThreads / row_threads, 1, 64);
  const layout::SplitAxes rows = domain.split(domain.merge(problem.roots(false)), rows_per_block);
  const std::vector<layout::AxisId> row_loops{domain.parallelize(rows.outer, ParallelType::BIDx),
                                              domain.parallelize(rows.inner, ParallelType::TIDz)};
  const layout::SplitAxes turns = domain.split(subrows, launch.across);
  domain.fix_extent(turns.outer, divided_up(count, launch.across));
  std::vector<layout::AxisId> subrow_loops = row_loops;
  subrow_loops.insert(subrow_loops.end(), {domain.parallelize(turns.inner, ParallelType::TIDy),
                                           domain.parallelize(turns.outer, ParallelType::Unroll)});

  const layout::SplitAxes rounds = domain.split(own_vectors, launch.along * launch.unroll);
  if (launch.rounds > 0) domain.fix_extent(rounds.outer, launch.rounds);
  const layout::SplitAxes threads = domain.split(rounds.inner, launch.along);
  Sweep sweep{.loops = subrow_loops, .home = launch.home};
  if (shares) sweep.loops.push_back(shares->outer);
  // A single round goes outside the turns, so that the loads of all turns are in flight together.
  sweep.loops.insert(launch.home == RowHome::Registers ? sweep.loops.begin() : sweep.loops.end(),
                     rounds.outer);
  sweep.loops.insert(sweep.loops.end(), {domain.parallelize(threads.inner, ParallelType::TIDx),
                                         domain.parallelize(threads.outer, ParallelType::Unroll),
                                         domain.parallelize(vectors.inner, ParallelType::Vectorize)});
  if (launch.home == RowHome::Shared) {
    Expr vector = 0;
    int64_t kept_vectors = 1;
    for (const layout::AxisId axis :
         {turns.outer, rounds.outer, threads.outer, rows.inner, turns.inner, threads.inner}) {
      vector = vector * domain[axis].extent + domain[axis].index;
      kept_vectors *= domain[axis].extent.value();
    }
    sweep.shared_position = place_in_shared(problem, vector, kept_vectors, domain[vectors.inner]);
    sweep.shared_elements = kept_vectors * lanes;
  }
  add_row_stages(problem, {&sweep, 1}, row_loops, 0, schedule);
  store_by_subrows(problem, subrow_loops, schedule);
  give_scopes(problem, schedule);
  schedule.notes.push_back(fmt::format(
      "rows {}; {} subrows at a time, each with {} threads of {} vectors of {}; {} rows a block{}",
      name_of(launch.home), launch.across, launch.along, launch.unroll, lanes, rows_per_block,
      cluster > 1 ? fmt::format("; a cluster of {} blocks", cluster) : ""));
  return schedule;
}

}  // namespace meshfuse::schedule
