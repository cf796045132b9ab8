// The reduced elements lie far apart, so lanes and threadIdx.x run over neighbouring results, and
// threadIdx.y along what is reduced.
#include <fmt/core.h>

#include <algorithm>

#include "schedule/give_scopes.h"
#include "schedule/row_passes.h"
#include "schedule/schedulers.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kColumnBlockThreads = 256;
/// Every lane has a state of its own, in registers and then in shared memory.
constexpr int64_t kMaxStateLanes = 8;
constexpr int64_t kColumnWordsPerThread = 64;
constexpr int64_t kColumnScratchBytes = 48 * int64_t{1024};

struct ColumnLaunch {
  RowHome home = RowHome::Global;
  int64_t across = 1, down = 1, unroll = 1;
  int64_t rounds = 1;
};

ColumnLaunch choose_column_launch(const SchedulingContext& context, const Expr& vectors, const Expr& depth,
                                  int64_t lanes) {
  const dataflow::KernelProblem& problem = context.problem;
  Guards& guards = context.guards;
  const RowPasses passes = RowPasses::of(problem, RowHome::Registers);
  const int64_t words = passes.words_per_element(problem) * lanes;
  const bool revisits = passes.kept_bytes_per_element(problem) > 0;
  // Narrow blocks, of one line, make more of them and leave more threads for each result.
  const int64_t multiprocessors = context.target.multiprocessors;
  const Expr shares = problem.block ? problem.block->extent() : 1;
  const bool narrow =
      (revisits && !problem.block) || guards.holds(lt(vectors * shares, 2 * kWarpSize * multiprocessors));
  // A block that has an SM to itself must keep its memory busy alone.
  const bool is_alone = problem.block && guards.holds(both(le(ceil_div(vectors, 8) * shares, multiprocessors),
                                                           le(1024, depth)));
  const int64_t most_threads = is_alone ? 2 * kColumnBlockThreads : kColumnBlockThreads;
  const int64_t threads = std::min(context.varied_threads(most_threads), most_threads);

  ColumnLaunch launch{
      .unroll = context.varied_unroll(std::clamp<int64_t>(kColumnWordsPerThread / 2 / words, 1, 4))};
  launch.down = guards.magnitude(ceil_div(depth, launch.unroll), 1,
                                 threads / guards.magnitude(vectors, 1, narrow ? 8 : kWarpSize));
  launch.across = std::max(guards.magnitude(vectors, 1, threads / launch.down), kWarpSize / launch.down);
  const Expr share = max(ceil_div(depth, launch.down), 1);
  if (guards.holds(
          le(share, revisits ? std::max<int64_t>(kColumnWordsPerThread / words, 1) : launch.unroll))) {
    launch.home = RowHome::Registers;
    launch.unroll = guards.value(share);
    return launch;
  }
  const int64_t round_bytes = RowPasses::of(problem, RowHome::Shared).kept_bytes_per_element(problem) *
                              launch.across * launch.down * launch.unroll * lanes;
  const Expr rounds = ceil_div(depth, launch.down * launch.unroll);
  if (round_bytes > 0 &&
      guards.holds(le(rounds * round_bytes, context.target.max_shared_bytes - kColumnScratchBytes))) {
    launch.home = RowHome::Shared;
    launch.rounds = guards.value(rounds);
  }
  return launch;
}

}  // namespace

Proposal schedule_columns(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  if (problem.reductions.empty()) return Declined{"it has no reduction"};
  KernelSchedule schedule{.domain = problem.domain};
  layout::Domain& domain = schedule.domain;

  const std::vector<layout::AxisId> kept_roots = problem.roots(false);
  const layout::AxisId kept = domain.merge(kept_roots);
  const int64_t lanes = context.guards.alignment(
      domain[kept].extent,
      std::min(vectorize::propose_vectors(context, kept_roots, false).lanes, kMaxStateLanes));
  const layout::SplitAxes vectors = domain.split(kept, lanes, true);

  std::vector<layout::AxisId> result_loops;
  layout::AxisId depth = domain.merge(problem.roots(true));
  if (problem.block) {
    const layout::SplitAxes parts = domain.outer_split(depth, problem.block->extent());
    result_loops.push_back(domain.parallelize(parts.outer, ParallelType::BIDy));
    schedule.block = domain[parts.outer].index;
    depth = parts.inner;
  }
  const ColumnLaunch launch =
      choose_column_launch(context, domain[vectors.outer].extent, domain[depth].extent, lanes);
  const layout::SplitAxes blocks = domain.split(vectors.outer, launch.across);
  result_loops.insert(result_loops.end(), {domain.parallelize(blocks.outer, ParallelType::BIDx),
                                           domain.parallelize(blocks.inner, ParallelType::TIDx)});
  const layout::SplitAxes rounds = domain.split(depth, launch.down * launch.unroll);
  if (launch.home != RowHome::Global) domain.fix_extent(rounds.outer, launch.rounds);
  const layout::SplitAxes threads = domain.split(rounds.inner, launch.down);

  Sweep sweep{.loops = result_loops,
              .home = launch.home,
              .shared_position = (domain[depth].index * launch.across + domain[blocks.inner].index) * lanes +
                                 domain[vectors.inner].index,
              .shared_elements = launch.rounds * launch.unroll * launch.down * launch.across * lanes};
  sweep.loops.insert(sweep.loops.end(), {rounds.outer, domain.parallelize(threads.inner, ParallelType::TIDy),
                                         domain.parallelize(threads.outer, ParallelType::Unroll),
                                         domain.parallelize(vectors.inner, ParallelType::Vectorize)});
  result_loops.push_back(vectors.inner);
  add_row_stages(problem, {&sweep, 1}, result_loops, 0, schedule);
  give_scopes(problem, schedule);
  schedule.notes.push_back(fmt::format(
      "columns {}; {} threads across with vectors of {}, {} down with {} elements at a time{}",
      name_of(launch.home), launch.across, lanes, launch.down, launch.unroll,
      problem.block ? fmt::format("; states of {} blocks", to_string(problem.block->extent())) : ""));
  return schedule;
}

}  // namespace meshfuse::schedule
