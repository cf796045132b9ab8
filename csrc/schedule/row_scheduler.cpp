// threadIdx.x runs along a row and threadIdx.y over the rows of a block. Blocks that share a row differ in
// blockIdx.y.
#include <fmt/core.h>

#include <algorithm>

#include "schedule/give_scopes.h"
#include "schedule/row_launch.h"
#include "schedule/schedulers.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

std::string describe_launch(const RowLaunch& launch, int64_t lanes, int64_t cluster) {
  const bool is_prefetched = launch.prefetch.turns > 0;
  return fmt::format("rows {}{}; {}{} threads a row, each with {} vectors of {}",
                     name_of(is_prefetched && launch.home == RowHome::Global ? RowHome::Shared : launch.home),
                     is_prefetched ? fmt::format(", and copied {} ahead", launch.prefetch.turns) : "",
                     cluster > 1 ? fmt::format("a cluster of {} blocks with ", cluster) : "", launch.threads,
                     launch.unroll, lanes);
}

}  // namespace

Proposal schedule_rows(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  if (problem.reductions.empty()) return Declined{"it has no reduction"};
  if (!problem.segment.frame.reduces_innermost())
    return Declined{"the innermost dim in memory is not reduced"};
  KernelSchedule schedule{.domain = problem.domain};
  layout::Domain& domain = schedule.domain;
  const std::vector<int> cross_stores = problem.stores_with_role({dataflow::Member::Role::CrossReduction});
  const bool crosses = !cross_stores.empty();

  // Reductions across rows need each thread to meet the same columns in every row, which rules out a head.
  const std::vector<layout::AxisId> column_roots = problem.roots(true);
  const layout::AxisId columns = domain.merge(column_roots);
  const Expr length = domain[columns].extent;
  vectorize::VectorProposal vectors = vectorize::propose_vectors(context, column_roots, !crosses);
  if (crosses || context.guards.holds(lt(length, 8 * vectors.lanes)))
    vectors.lanes = context.guards.alignment(length, vectors.lanes);
  const bool has_edges = vectors.head != 0 || !context.guards.holds(eq(length % vectors.lanes, 0));
  const layout::PeeledAxes peeled = domain.peel(columns, vectors.head, vectors.lanes);

  std::vector<layout::AxisId> row_loops;
  layout::AxisId own_vectors = peeled.vectors;
  std::vector<layout::AxisId> cluster_loops;
  const int64_t cluster = choose_cluster(context, crosses);
  if (cluster > 1) {
    const layout::SplitAxes parts = share_among_blocks(domain, peeled.vectors, cluster);
    schedule.cluster = ParallelType::BIDy;
    cluster_loops.push_back(parts.outer);
    own_vectors = parts.inner;
  } else if (problem.block && !crosses) {
    const layout::SplitAxes parts =
        share_among_blocks(domain, peeled.vectors, problem.block->extent().value());
    row_loops.push_back(parts.outer);
    schedule.block = domain[parts.outer].index;
    own_vectors = parts.inner;
  }
  const int64_t min_threads = cluster > 1 ? kMinRowBlockThreads : has_edges ? 2 * vectors.lanes : 1;
  const RowLaunch launch = choose_row_launch(
      context, {domain[own_vectors].extent, vectors.lanes, min_threads, crosses, cluster > 1});

  // Rows that the reductions across them keep apart go to different blocks.
  std::vector<layout::AxisId> row_roots, batch_roots, batch_loops;
  for (const layout::AxisId root : problem.roots(false)) {
    const auto reduces_it = [&](dataflow::ValueId id) {
      return (problem.flow[id].reduced & domain[root].roots) != 0;
    };
    (crosses && std::ranges::none_of(problem.reductions, reduces_it) ? batch_roots : row_roots)
        .push_back(root);
  }
  if (!batch_roots.empty())
    batch_loops.push_back(domain.parallelize(domain.merge(batch_roots), ParallelType::BIDz));
  row_loops.insert(row_loops.end(), batch_loops.begin(), batch_loops.end());
  layout::AxisId rows = domain.merge(row_roots);
  const int64_t rows_per_block = launch.rows_per_block();
  const layout::SplitAxes row_blocks = domain.split(rows, rows_per_block);
  rows = row_blocks.outer;
  if (crosses) {
    const layout::SplitAxes turns = domain.split(rows, problem.block->extent());
    schedule.block = domain[turns.inner].index;
    row_loops.push_back(turns.outer);
    if (launch.prefetch.turns > 0) schedule.prefetches[turns.outer] = launch.prefetch;
    rows = turns.inner;
  }
  row_loops.insert(row_loops.end(), {domain.parallelize(rows, ParallelType::BIDx),
                                     domain.parallelize(row_blocks.inner, ParallelType::TIDy)});

  const layout::SplitAxes rounds = domain.split(own_vectors, launch.threads * launch.unroll);
  if (launch.rounds > 0) domain.fix_extent(rounds.outer, launch.rounds);
  // States across rows stay in registers only if their loops are unrolled. A loop of one turn keeps the
  // rounds out of the tile, whose loads are all in flight together.
  const layout::SplitAxes turns_of_row = domain.split(rounds.outer, 1);
  if (crosses) domain.parallelize(turns_of_row.outer, ParallelType::Unroll);
  const layout::SplitAxes threads = domain.split(rounds.inner, launch.threads);
  std::vector<layout::AxisId> column_loops = cluster_loops;
  column_loops.insert(column_loops.end(), {turns_of_row.outer, turns_of_row.inner,
                                           domain.parallelize(threads.inner, ParallelType::TIDx),
                                           domain.parallelize(threads.outer, ParallelType::Unroll),
                                           domain.parallelize(peeled.lane, ParallelType::Vectorize)});
  std::vector<Sweep> sweeps{{.loops = row_loops, .home = launch.home}};
  if (launch.home == RowHome::Shared) {
    const int64_t kept_vectors = launch.rounds * launch.threads * launch.unroll;
    sweeps[0].shared_position =
        place_in_shared(problem, domain[own_vectors].index, kept_vectors, domain[peeled.lane]);
    sweeps[0].shared_elements = kept_vectors * vectors.lanes;
  }
  sweeps[0].loops.insert(sweeps[0].loops.end(), column_loops.begin(), column_loops.end());
  if (has_edges) {
    const layout::SplitAxes scalars = domain.split(peeled.edge, launch.threads);
    sweeps.push_back({.loops = row_loops, .is_edge = true});
    // Of the blocks that share a row, the first takes its edges.
    std::erase_if(sweeps[1].loops,
                  [&](layout::AxisId loop) { return domain[loop].parallel == ParallelType::BIDy; });
    sweeps[1].loops.insert(sweeps[1].loops.end(),
                           {scalars.outer, domain.parallelize(scalars.inner, ParallelType::TIDx)});
  }
  add_row_stages(problem, sweeps, row_loops, crosses ? 1 : 0, schedule);
  if (crosses) {
    Stage states{.purpose = "this block's states across rows", .loops = batch_loops, .stores = cross_stores};
    states.loops.push_back(rows);
    states.loops.insert(states.loops.end(), column_loops.begin(), column_loops.end());
    schedule.stages.push_back(std::move(states));
  }
  give_scopes(problem, schedule);
  schedule.notes.push_back(fmt::format(
      "{}; {} rows a block{}{}", describe_launch(launch, vectors.lanes, cluster), rows_per_block,
      has_edges ? "; scalar edges" : "",
      problem.block ? fmt::format("; states of {} blocks", to_string(problem.block->extent())) : ""));
  return schedule;
}

}  // namespace meshfuse::schedule
