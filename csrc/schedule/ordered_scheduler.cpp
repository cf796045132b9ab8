// Rows that are scanned or sorted lie in registers, with consecutive elements in each thread. threadIdx.x
// follows memory: along a row, with threadIdx.y over the rows of a block, or else the other way round.
#include <fmt/core.h>

#include <algorithm>

#include "schedule/give_scopes.h"
#include "schedule/row_launch.h"
#include "schedule/schedulers.h"
#include "schedule/scopes.h"
#include "support/check.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kMostOrderedLanes = 8, kMostOrderedThreads = kMaxOrderedRow / kMostOrderedLanes;

/// A sort does most of its comparisons within a thread if that holds many keys. A scan has little to compute,
/// so it takes one vector, and its requests are whole lines.
int64_t choose_ordered_lanes(const SchedulingContext& context, int64_t places) {
  const dataflow::KernelProblem& problem = context.problem;
  const bool sorts = std::ranges::any_of(problem.reductions, [&](dataflow::ValueId id) {
    return problem.graph[problem.flow[id].tensor].as<ir::SortKeys>() != nullptr;
  });
  const int64_t wanted =
      sorts || !problem.segment.frame.reduces_innermost()
          ? kMostOrderedLanes
          : std::max({vectorize::propose_vectors(context, problem.roots(true), false).lanes, int64_t{4},
                      places / kMostOrderedThreads});
  return std::min({wanted, kMostOrderedLanes, places});
}

}  // namespace

Proposal schedule_ordered_rows(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  if (!problem.segment.orders_rows) return Declined{"it has no scan or sort"};
  KernelSchedule schedule{.domain = problem.domain};
  layout::Domain& domain = schedule.domain;
  const layout::AxisId columns = domain.merge(problem.roots(true));
  const Expr length = domain[columns].extent;
  const int64_t places = context.guards.magnitude(length);
  MESHFUSE_ASSERT(places <= kMaxOrderedRow);
  const int64_t lanes = choose_ordered_lanes(context, places), threads = places / lanes;
  const bool follows_memory = problem.segment.frame.reduces_innermost();
  const int64_t rows_per_block =
      std::max(kMinRowBlockThreads / threads,
               follows_memory ? 1 : std::min<int64_t>(kMostOrderedThreads / threads, kWarpSize));

  const layout::SplitAxes rows = domain.split(domain.merge(problem.roots(false)), rows_per_block);
  const std::vector row_loops{
      domain.parallelize(rows.outer, ParallelType::BIDx),
      domain.parallelize(rows.inner, follows_memory ? ParallelType::TIDy : ParallelType::TIDx)};
  const layout::SplitAxes vectors = domain.split(columns, lanes, context.guards.holds(eq(length % lanes, 0)));
  const layout::SplitAxes rounds = domain.split(vectors.outer, threads);
  domain.fix_extent(rounds.outer, 1);
  Sweep sweep{.loops = row_loops};
  sweep.loops.insert(
      sweep.loops.end(),
      {rounds.outer,
       domain.parallelize(rounds.inner, follows_memory ? ParallelType::TIDx : ParallelType::TIDy),
       domain.parallelize(vectors.inner, ParallelType::Vectorize)});
  add_row_stages(problem, {&sweep, 1}, row_loops, 0, schedule);
  give_scopes(problem, schedule);
  schedule.notes.push_back(
      fmt::format("rows {} memory; {} threads a row, each with {} elements; {} rows a block",
                  follows_memory ? "along" : "across", threads, lanes, rows_per_block));
  return schedule;
}

}  // namespace meshfuse::schedule
