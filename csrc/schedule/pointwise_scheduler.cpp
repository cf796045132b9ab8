#include <fmt/core.h>

#include <algorithm>

#include "schedule/schedulers.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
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
  for (const dataflow::Access& access : context.problem.accesses) {
    const bool streams = context.problem.roots_of(access.offset) ==
                         context.problem.roots_of(context.problem.store_access(0).offset);
    if (!access.is_store && streams && access.mask == 1) loaded += lanes * size_of(access.dtype);
  }
  int64_t unroll = 1;
  while (unroll < kMaxUnroll && unroll * loaded < kLoadBytesPerThread) unroll *= 2;
  return {context.varied_threads(256), context.varied_unroll(unroll)};
}

/// The frame as vectors of lanes, and whatever those leave out.
struct Vectors {
  layout::AxisId all, lane;
  std::optional<layout::AxisId> edges;
};

Vectors cut_into_vectors(const SchedulingContext& context, layout::Domain& domain) {
  const dataflow::KernelProblem& problem = context.problem;
  const std::vector<layout::AxisId> roots = problem.roots(false);
  const std::vector<std::vector<layout::AxisId>> runs =
      vectorize::coalesce_axes(problem, domain, roots, problem.accesses);

  vectorize::VectorProposal proposal = vectorize::propose_vectors(context, roots, true);

  // Vectors run on from one row into the next, unless that is no use or rows do better by themselves.
  bool by_rows = false;
  if (runs.size() > 1) {
    Expr length = 1;
    for (const layout::AxisId root : runs.back()) length = length * domain[root].extent;
    if (const vectorize::VectorProposal in_rows = vectorize::propose_vectors(context, runs.back(), true);
        in_rows.improves_on(proposal) && context.guards.holds(le(8 * in_rows.lanes, length))) {
      proposal = in_rows;
      by_rows = true;
    } else {
      by_rows = proposal.head == 0 && context.guards.holds(eq(length % proposal.lanes, 0));
    }
  }
  const layout::AxisId row = domain.merge(by_rows ? runs.back() : roots);
  const std::span<const layout::AxisId> rows =
      std::span(roots).first(by_rows ? roots.size() - runs.back().size() : 0);
  const Expr rest = domain[row].extent % proposal.lanes;
  const bool is_whole = proposal.head == 0 && (by_rows ? context.guards.holds(eq(rest, 0)) : rest == 0);
  const layout::PeeledAxes peeled = domain.peel(row, proposal.head, proposal.lanes);
  const auto in_all_rows = [&](layout::AxisId axis) {
    return rows.empty() ? axis : domain.merge(domain.merge(rows), axis);
  };
  return {in_all_rows(peeled.vectors), peeled.lane,
          is_whole ? std::nullopt : std::optional(in_all_rows(peeled.edge))};
}

}  // namespace

Proposal schedule_pointwise(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  if (!problem.reductions.empty()) return Declined{"it has reductions"};
  KernelSchedule schedule{.domain = problem.domain};
  layout::Domain& domain = schedule.domain;
  const Vectors vectors = cut_into_vectors(context, domain);
  const int64_t lanes = domain[vectors.lane].extent.value();
  const PointwiseLaunch launch = choose_launch(context, domain[vectors.all].extent, lanes);

  const layout::SplitAxes blocks = domain.split(vectors.all, launch.threads * launch.unroll);
  const layout::SplitAxes threads = domain.split(blocks.inner, launch.threads);
  const std::vector<int> stores = problem.all_stores();
  schedule.stages.push_back({.purpose = "whole vectors",
                             .loops = {domain.parallelize(blocks.outer, ParallelType::BIDx),
                                       domain.parallelize(threads.inner, ParallelType::TIDx),
                                       domain.parallelize(threads.outer, ParallelType::Unroll),
                                       domain.parallelize(vectors.lane, ParallelType::Vectorize)},
                             .stores = stores});
  if (vectors.edges) {
    const layout::SplitAxes scalars = domain.split(*vectors.edges, launch.threads);
    // Edges that one block covers leave the others nothing to test.
    if (domain[scalars.outer].extent != 1) domain.parallelize(scalars.outer, ParallelType::BIDx);
    schedule.stages.push_back(
        {.purpose = "elements outside whole vectors",
         .loops = {scalars.outer, domain.parallelize(scalars.inner, ParallelType::TIDx)},
         .is_edge = true,
         .stores = stores});
  }
  schedule.notes.push_back(fmt::format("{} threads, each with {} x {} elements{}", launch.threads,
                                       launch.unroll, lanes, vectors.edges ? ", and scalar edges" : ""));
  return schedule;
}

}  // namespace meshfuse::schedule
