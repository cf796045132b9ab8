#include <fmt/core.h>

#include <algorithm>

#include "schedule/schedulers.h"
#include "schedule/vectorization.h"

namespace meshfuse {
namespace {

/// With every thread of an SM resident this is 64 KiB in flight, and still 32 with half of them.
constexpr int64_t kLoadBytesPerThread = 32;
constexpr int64_t kMaxUnroll = 4;

struct PointwiseLaunch {
  int64_t threads, unroll;
};

PointwiseLaunch choose_launch(const SchedulingContext& context, const Expr& vectors, int64_t lanes) {
  const int64_t full_machine = int64_t{2048} * context.target.multiprocessors;
  if (context.guards.holds(lt(vectors, full_machine))) {
    return {vectors.constant() ? context.guards.magnitude(vectors, kWarpSize, 128) : 128, 1};
  }
  int64_t loaded = 0;
  for (const Access& access : context.problem.accesses()) {
    const bool streams =
        context.problem.roots_of(access.offset) ==
        context.problem.roots_of(context.problem.access_of(context.problem.stores[0]).offset);
    if (!access.is_store && streams && access.mask == 1) loaded += lanes * size_of(access.dtype);
  }
  int64_t unroll = 1;
  while (unroll < kMaxUnroll && unroll * loaded < kLoadBytesPerThread) unroll *= 2;
  return {context.varied_threads(256), context.varied_unroll(unroll)};
}

}  // namespace

Proposal schedule_pointwise(const SchedulingContext& context) {
  const KernelProblem& problem = context.problem;
  if (!problem.reductions.empty()) return Declined{"it has reductions"};
  KernelSchedule schedule{.domain = problem.domain};
  ir::Domain& domain = schedule.domain;
  const std::vector<ir::AxisId> roots = problem.roots(false);
  const VectorProposal vectors = propose_vectors(context, roots, true);

  // Where rows hold whole vectors, cutting those off first spares each lane a division.
  std::vector<ir::AxisId> outer;
  for (const std::vector<ir::AxisId>& run : coalesce_axes(problem, domain, roots, problem.accesses()))
    outer.push_back(domain.merge(run));
  std::optional<ir::AxisId> edge;
  ir::AxisId lane = 0;
  if (outer.size() > 1 && vectors.head == 0 &&
      context.guards.holds(eq(domain[outer.back()].extent % vectors.lanes, 0))) {
    const ir::SplitAxes inner = domain.split(outer.back(), vectors.lanes, true);
    outer.back() = inner.outer;
    lane = inner.inner;
  } else {
    const ir::AxisId flat = domain.merge(outer);
    const ir::PeeledAxes peeled = domain.peel(flat, vectors.head, vectors.lanes);
    if (vectors.head != 0 || domain[flat].extent % vectors.lanes != 0) edge = peeled.edge;
    outer = {peeled.vectors};
    lane = peeled.lane;
  }

  const ir::AxisId all_vectors = domain.merge(outer);
  const PointwiseLaunch launch = choose_launch(context, domain[all_vectors].extent, vectors.lanes);
  const ir::SplitAxes blocks = domain.split(all_vectors, launch.threads * launch.unroll);
  const ir::SplitAxes threads = domain.split(blocks.inner, launch.threads);
  const std::vector<int> stores = row_major_order(problem.stores.size());
  schedule.stages.push_back({.purpose = "whole vectors",
                             .loops = {domain.parallelize(blocks.outer, ParallelType::BIDx),
                                       domain.parallelize(threads.inner, ParallelType::TIDx),
                                       domain.parallelize(threads.outer, ParallelType::Unroll),
                                       domain.parallelize(lane, ParallelType::Vectorize)},
                             .stores = stores});
  if (edge) {
    const ir::SplitAxes scalars = domain.split(*edge, launch.threads);
    schedule.stages.push_back(
        {.purpose = "elements outside whole vectors",
         .loops = {scalars.outer, domain.parallelize(scalars.inner, ParallelType::TIDx)},
         .is_edge = true,
         .stores = stores});
  }
  schedule.notes.push_back(fmt::format("{} threads, each with {} vectors of {}{}", launch.threads,
                                       launch.unroll, vectors.lanes, edge ? ", and scalar edges" : ""));
  return schedule;
}

}  // namespace meshfuse
