#include "schedule/row_launch.h"

#include <algorithm>

#include "schedule/scopes.h"
#include "support/integers.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kMaxRowThreads = 512;
constexpr int64_t kRowWordsPerThread = 32;
constexpr int64_t kRevisitedElementsPerThread = 16;
/// With up to this much of a row each, three blocks fit an SM, and one loads while another computes.
constexpr int64_t kMaxLoneRowBytes = int64_t{64} << 10;
constexpr int64_t kClusterShareBytes = int64_t{32} << 10;
/// An SM needs 32 to 64 KiB in flight to get its share of the memory's rate.
constexpr int64_t kPrefetchedBytes = int64_t{48} << 10;
constexpr int64_t kMaxTurnsAhead = 4;
constexpr int64_t kMinPrefetchedColumns = 512;

/// The shared memory that is left once reductions have room to combine their states.
int64_t room_for_rows(const SchedulingContext& context) {
  return context.target.max_shared_bytes -
         1024 * std::max<int64_t>(std::ssize(context.problem.reductions), 2);
}

bool has_few_rows(const SchedulingContext& context) {
  return context.guards.holds(
      lt(context.problem.segment.frame.rows(), int64_t{2} * context.target.multiprocessors));
}

/// Idle warps hold registers and shared memory that another block could load with. So 640 vectors at 2 each
/// get 320 threads, not 512. A length that is no round number is likely to change from call to call, and is
/// not worth more plans.
int64_t without_idle_warps(const SchedulingContext& context, const RowShare& share, int64_t threads,
                           int64_t vectors_each) {
  if (threads < 4 * kWarpSize || context.wished_threads > 0 || (!share.crosses && has_few_rows(context)) ||
      !context.guards.holds(eq(context.problem.segment.frame.columns() % 64, 0)))
    return threads;
  return context.guards.value(max(ceil_div(share.vectors, vectors_each * kWarpSize), 3)) * kWarpSize;
}

/// For a row that one sweep of the block covers.
RowLaunch launch_for_short_row(const SchedulingContext& context, const RowShare& share, int64_t unroll) {
  Guards& guards = context.guards;
  // Eight adjacent 16-byte vectors are one full line, so short rows get that many threads first.
  const int64_t for_whole_lines = guards.magnitude(share.vectors, 1, 8);
  const int64_t wanted = std::max(
      guards.magnitude(ceil_div(share.vectors, has_few_rows(context) ? 1 : unroll), 1, kMaxRowThreads),
      for_whole_lines);
  // A batch's larger block takes more rows, and not more threads for each.
  const int64_t threads =
      context.wished_threads > 0 ? std::min(wanted, context.wished_threads) : context.varied_threads(wanted);
  RowLaunch launch{.threads = std::clamp(threads, share.min_threads, kMaxRowThreads),
                   .min_block_threads = std::max(context.wished_threads, kMinRowBlockThreads)};
  launch.unroll = guards.value(max(ceil_div(share.vectors, launch.threads), 1));
  launch.threads = without_idle_warps(context, share, launch.threads, launch.unroll);
  return launch;
}

/// Goes over the row in rounds, and keeps it in shared memory if it fits.
RowLaunch launch_in_rounds(const SchedulingContext& context, const RowShare& share, int64_t threads,
                           int64_t unroll) {
  const int64_t round_bytes =
      RowPasses::of(context.problem, RowHome::Shared).kept_bytes_per_element(context.problem) * threads *
      unroll * share.lanes;
  const Expr rounds = ceil_div(share.vectors, threads * unroll);
  const bool fits = round_bytes > 0 && context.guards.holds(le(rounds * round_bytes, room_for_rows(context)));
  return {fits ? RowHome::Shared : RowHome::Global, threads, unroll,
          fits || share.crosses ? context.guards.value(rounds) : 0};
}

/// Whether a block with this much shared memory has an SM to itself, and so must keep its memory busy alone.
bool is_alone_on_its_sm(const SchedulingContext& context, const Expr& shared_bytes) {
  return context.guards.holds(lt(context.target.max_shared_bytes, 2 * shared_bytes));
}

/// Never in registers: a cluster waits for its slowest block, so an SM needs other blocks to go on with.
RowLaunch launch_in_cluster(const SchedulingContext& context, const RowShare& share) {
  const RowPasses passes = RowPasses::of(context.problem, RowHome::Shared);
  const Expr bytes = share.vectors * share.lanes * passes.kept_bytes_per_element(context.problem);
  const int64_t words = passes.words_per_element(context.problem) * share.lanes;
  const bool is_alone = is_alone_on_its_sm(context, bytes);
  const int64_t unroll =
      context.varied_unroll(std::clamp<int64_t>(kRowWordsPerThread / words, 1, 4) * (is_alone ? 2 : 1));
  const int64_t wanted =
      context.guards.magnitude(ceil_div(share.vectors, unroll), share.min_threads,
                               is_alone || has_few_rows(context) ? kMaxRowThreads : kMaxRowThreads / 2);
  RowLaunch launch = launch_in_rounds(
      context, share, std::clamp(context.varied_threads(wanted), share.min_threads, kMaxRowThreads), unroll);
  if (launch.rounds > 0)
    launch.threads = without_idle_warps(context, share, launch.threads, launch.rounds * launch.unroll);
  return launch;
}

/// As many rows ahead as keep the memory busy and fit; none if not even one does.
Prefetch choose_prefetch(const SchedulingContext& context, const RowLaunch& launch, int64_t lanes) {
  const dataflow::KernelProblem& problem = context.problem;
  const dataflow::Frame& frame = problem.segment.frame;
  const bool is_alone = context.guards.holds(lt(kMaxColumnsBesideOtherBlocks, frame.columns()));
  if (!is_alone && !context.guards.holds(both(le(kMinPrefetchedColumns, frame.columns()),
                                              le(int64_t{8} * context.target.multiprocessors, frame.rows()))))
    return {};
  const int64_t threads = launch.threads * launch.rows_per_block();
  // States across rows take so many registers that an SM has room for about one full block's threads.
  const int64_t wanted = is_alone ? kPrefetchedBytes : kPrefetchedBytes * threads / kMaxRowThreads;
  layout::RootSet by_turn = 0;  // the roots of batches are not among them, since a block keeps to one batch
  for (const dataflow::ValueId id : problem.reductions)
    by_turn |= problem.flow[id].reduced & ~problem.reduced;
  int64_t row_bytes = 0, invariant_bytes = 0, scalar_bytes = 0;
  for (const dataflow::Access& access : problem.accesses) {
    if (access.is_store) continue;
    const layout::RootSet varies = problem.roots_of(access.load);
    const int64_t bytes = threads * size_of(access.dtype);
    if ((varies & problem.reduced) == 0) {
      scalar_bytes += bytes * (kMaxTurnsAhead + 1);
    } else {
      ((varies & by_turn) != 0 ? row_bytes : invariant_bytes) +=
          bytes * launch.rounds * launch.unroll * lanes;
    }
  }
  if (row_bytes == 0) return {};
  const int64_t room = room_for_rows(context), for_rows = room - scalar_bytes;
  const int64_t turns = std::min({divided_up(wanted, row_bytes), kMaxTurnsAhead, for_rows / row_bytes - 1});
  return {std::max<int64_t>(turns, 0), room, (turns + 1) * row_bytes + invariant_bytes <= for_rows};
}

RowLaunch launch_without_prefetch(const SchedulingContext& context, const RowShare& share) {
  const dataflow::KernelProblem& problem = context.problem;
  const bool crosses = share.crosses;
  const RowPasses passes = RowPasses::of(problem, RowHome::Registers);
  const int64_t words = passes.words_per_element(problem) * share.lanes;
  const int64_t unroll =
      context.varied_unroll(std::clamp<int64_t>(kRowWordsPerThread / words, crosses ? 2 : 1, 4));
  const bool revisits = passes.kept_bytes_per_element(problem) > 0;
  // States across rows leave no room for a second block in any case.
  const int64_t register_words = crosses ? 2 * kMaxRowInRegisters : kMaxRowInRegisters;
  if (context.guards.holds(le(share.vectors, revisits || crosses ? register_words / words : 256 * unroll))) {
    // Every pass is unrolled over the thread's elements, so more of them mostly add compile time.
    const int64_t brief =
        context.varied_unroll(std::max<int64_t>(kRevisitedElementsPerThread / share.lanes, 1));
    return launch_for_short_row(context, share, revisits && !crosses ? std::min(unroll, brief) : unroll);
  }
  RowLaunch launch = launch_in_rounds(
      context, share,
      std::min(context.varied_threads(revisits || crosses ? kMaxRowThreads : 256), kMaxRowThreads), unroll);
  const int64_t kept_bytes = RowPasses::of(problem, RowHome::Shared).kept_bytes_per_element(problem) *
                             launch.rounds * launch.threads * launch.unroll * share.lanes;
  if (!crosses && is_alone_on_its_sm(context, kept_bytes) && launch.rounds % 2 == 0 &&
      launch.unroll * words <= kRowWordsPerThread) {
    launch.threads *= 2;
    launch.rounds /= 2;
  }
  return launch;
}

}  // namespace

// On an H100, 4,096 rows of 250 KiB get 8 blocks each so that they stay on chip, and 100 rows of 40 KiB get 2
// so that every SM has work.
int64_t choose_cluster(const SchedulingContext& context, bool crosses) {
  const dataflow::KernelProblem& problem = context.problem;
  const dataflow::Frame& frame = problem.segment.frame;
  Guards& guards = context.guards;
  if (crosses) return cluster_across_rows(frame, context.target, guards);
  const int64_t most = context.target.max_cluster_blocks;
  if (most == 1 || problem.block) return 1;

  const int64_t kept = RowPasses::of(problem, RowHome::Shared).kept_bytes_per_element(problem);
  const Expr bytes = frame.columns() * kept;
  int64_t blocks = 1;
  if (guards.holds(both(lt(kMaxLoneRowBytes, bytes), le(bytes, most * room_for_rows(context)))))
    blocks = guards.magnitude(ceil_div(bytes, kClusterShareBytes), 1, most);
  if (blocks < most && guards.holds(lt(kept > 0 ? kMaxRowInRegisters : kMaxLoneReduction, frame.columns()))) {
    const int64_t to_fill = power_of_two_below(int64_t{2} * context.target.multiprocessors);
    blocks = std::max(
        blocks, to_fill / guards.magnitude(frame.rows(), std::max<int64_t>(to_fill / most, 1), to_fill));
  }
  return blocks;
}

layout::SplitAxes share_among_blocks(layout::Domain& domain, layout::AxisId vectors, int64_t blocks) {
  const layout::SplitAxes parts =
      domain.split(vectors, max(ceil_div(domain[vectors].extent, blocks * 8), 1) * 8);
  domain.fix_extent(parts.outer, blocks);
  domain.parallelize(parts.outer, ParallelType::BIDy);
  return parts;
}

RowLaunch choose_row_launch(const SchedulingContext& context, const RowShare& share) {
  if (share.in_cluster && !share.crosses) return launch_in_cluster(context, share);
  const RowLaunch launch = launch_without_prefetch(context, share);
  // A block that takes rows in turn would have nothing in flight while it computes.
  if (!share.crosses || !context.target.has_async_copies || share.lanes == 1) return launch;
  RowLaunch ahead = launch;
  // The copies keep the row in shared memory, so later passes just load it again, and need no more than a
  // vector at a time.
  if (launch.home != RowHome::Registers) {
    ahead = {RowHome::Global, launch.threads, 1,
             context.guards.value(ceil_div(share.vectors, launch.threads))};
    ahead.threads = without_idle_warps(context, share, ahead.threads, ahead.rounds);
  }
  ahead.prefetch = choose_prefetch(context, ahead, share.lanes);
  return ahead.prefetch.turns > 0 ? ahead : launch;
}

}  // namespace meshfuse::schedule
