#include "schedule/scopes.h"

#include <algorithm>

namespace meshfuse::schedule {
namespace {

/// Outer reductions put lanes along kept elements; about this many make one full memory request.
constexpr int64_t kKeptPerNarrowBlock = 64;
/// 32-bit words of states across rows that a block keeps in registers: half of an SM's.
constexpr int64_t kMaxCrossStateWords = 32768;
constexpr size_t kMaxCrossReductions = 4;
/// With fewer rows for a block, each of its states would add over a twentieth to the traffic.
constexpr int64_t kRowsPerCrossState = 32;
constexpr int64_t kMinRowsPerBatch = 16;
constexpr int64_t kMaxBatches = 65535;
/// A block's threads have eight subrows each, at four threads for a subrow.
constexpr int64_t kMaxSubrows = 1024;
constexpr int64_t kMinSubrowLength = 16;

bool wants_several_blocks(const dataflow::Frame& frame, bool normalizes, const Target& target,
                          Guards& guards) {
  const Expr columns = frame.columns();
  if (frame.reduces_innermost()) {
    return guards.holds(both(lt(normalizes ? 131072 : kMaxLoneReduction, columns),
                             lt(frame.rows(), int64_t{2} * target.multiprocessors)));
  }
  const Expr long_enough = both(lt(normalizes ? 8192 : 256, columns), le(1 << 18, frame.elements()));
  return guards.holds(both(long_enough, lt(frame.rows(), 2 * kKeptPerNarrowBlock * target.multiprocessors)));
}

}  // namespace

dataflow::Scope widest_scope(const dataflow::Frame& frame, bool normalizes, const Target& target,
                             Guards& guards) {
  return wants_several_blocks(frame, normalizes, target, guards) ? dataflow::Scope::Grid
                                                                 : dataflow::Scope::Block;
}

// A lone row is left to the grid: it is often one of many tensors, whose kernels can then share a launch.
bool fits_a_cluster(const dataflow::Frame& frame, int64_t element_bytes, const Target& target,
                    Guards& guards) {
  const int64_t room = int64_t{target.max_cluster_blocks} * target.max_shared_bytes * 3 / 4;
  return target.max_cluster_blocks > 1 && frame.reduces_innermost() &&
         guards.holds(both(lt(1, frame.rows()), le(frame.columns() * element_bytes, room)));
}

// Half of what one block could take leaves it shared memory for the next rows.
int64_t cluster_across_rows(const dataflow::Frame& rows, const Target& target, Guards& guards) {
  if (target.max_cluster_blocks == 1 || guards.holds(le(rows.columns(), kMaxRowInRegisters))) return 1;
  return guards.magnitude(ceil_div(rows.columns(), kMaxRowInRegisters / 2), 1, target.max_cluster_blocks);
}

bool can_reduce_across(const dataflow::Frame& rows, const dataflow::Frame& columns, const ir::Graph& graph,
                       std::span<const ir::TensorId> reductions, const Target& target, Guards& guards) {
  const std::optional<Expr> batches = rows.batches_crossed_by(columns);
  if (!batches || !dataflow::common_axes(rows.extents(), columns.extents())) return false;
  if (*batches != 1 && !guards.holds(both(both(le(1, *batches), le(*batches, kMaxBatches)),
                                          le(kMinRowsPerBatch, columns.columns()))))
    return false;
  int64_t words = 0;
  for (const ir::TensorId id : reductions) {
    const ir::Reduce& reduce = *graph[id].as<ir::Reduce>();
    if (reduce.merges_states) return false;
    words += ir::field_count(reduce.kind) * size_of(graph[id].dtype) / 4;
  }
  return reductions.size() <= kMaxCrossReductions &&
         guards.holds(
             le(rows.columns() * words, kMaxCrossStateWords * cluster_across_rows(rows, target, guards)));
}

dataflow::Scope scope_of_merge(const dataflow::Frame& frame, bool normalizes, const Target& target,
                               Guards& guards) {
  const bool is_short = frame.reduces_innermost() &&
                        guards.holds(le(frame.columns(), kMaxLoneReduction * target.max_cluster_blocks));
  return is_short ? dataflow::Scope::Block : widest_scope(frame, normalizes, target, guards);
}

bool can_reduce_subrows(const dataflow::Frame& rows, const dataflow::Frame& subrows, Guards& guards) {
  const std::optional<Expr> count = rows.subrows_in(subrows);
  return count && dataflow::common_axes(rows.extents(), subrows.extents()) &&
         guards.holds(both(both(le(1, subrows.rows()), le(*count, kMaxSubrows)),
                           le(kMinSubrowLength, subrows.columns())));
}

bool has_too_short_runs(const dataflow::Frame& frame, int64_t element_bytes, dataflow::Scope scope,
                        Guards& guards) {
  const Expr run = frame.runs.back().extent, bytes = run * element_bytes;
  if (!guards.holds(both(le(1 << 16, frame.elements()), le(32 * run, frame.columns())))) return false;
  // A row that one block keeps on chip is read once, which makes up for much. Any other is read twice either
  // way.
  if (scope == dataflow::Scope::Grid) return guards.holds(lt(bytes, 256));
  return guards.holds(either(lt(bytes, 32), both(lt(bytes, 64), lt(0, bytes % 16))));
}

bool can_merge_in_each_block(const dataflow::Frame& frame, const Expr& state_bytes, Guards& guards) {
  // An SM takes about as long to read this much from the L2 cache as a small kernel takes to run.
  constexpr int64_t kMaxStateBytesOfBlock = 160 << 10;
  // Past that, it is a reduction in its own right, and wants the vectors of a kernel of its own.
  const Expr is_small =
      either(le(state_bytes * frame.rows(), kMaxStateBytesOfBlock), le(4 * state_bytes, frame.columns()));
  if (frame.runs.empty() || !guards.holds(both(both(le(1, frame.rows()), le(1, state_bytes)), is_small)))
    return false;
  const Expr run = frame.reduces_innermost() ? frame.runs.back().extent : 1;
  if (guards.holds(le(kMinRunOfBlock, run))) {
    // Only a row that is one run can be peeled into whole vectors.
    return guards.holds(
        both(le(state_bytes, kMaxStateBytesOfBlock), frame.runs.size() <= 2 ? 1 : eq(run % 4, 0)));
  }
  const auto side_by_side = std::find_if(frame.runs.rbegin(), frame.runs.rend(),
                                         [](const dataflow::Frame::Run& each) { return !each.reduced; });
  return side_by_side != frame.runs.rend() && guards.holds(both(le(1, run), le(32 * run, frame.columns()))) &&
         guards.holds(both(eq(side_by_side->extent * run % 4, 0),
                           le(min(side_by_side->extent, max(kMinRunOfBlock / run, 8)) * state_bytes,
                              kMaxStateBytesOfBlock)));
}

int64_t blocks_per_cross_reduction(const dataflow::Frame& frame, const Expr& batches, int reductions,
                                   const Target& target, Guards& guards) {
  // Six blocks an SM make whole waves whether one, two or three are resident. A long row leaves room
  // for just one, and more would only write more sums.
  const int64_t blocks_per_sm = guards.holds(le(frame.columns(), kMaxColumnsBesideOtherBlocks)) ? 6 : 1;
  // A cluster lies within one group of SMs, so large ones leave some SMs over. One too many would run alone
  // after all the others.
  const int64_t cluster = cluster_across_rows(frame, target, guards);
  const int64_t usable = target.multiprocessors - (cluster > 2 ? target.multiprocessors / 8 : 0);
  const int64_t most = std::max<int64_t>(blocks_per_sm * usable / cluster, 1);
  const int64_t rows = guards.magnitude(frame.rows(), 8, 32768);
  // Several states for each of so many columns leave registers for just two blocks, so whole waves can be
  // smaller.
  const bool two_fit = reductions > 1 && guards.holds(lt(kMaxColumnsBesideOtherBlocks / 2, frame.columns()));
  const int64_t wave = (two_fit ? 2 : 6) * int64_t{target.multiprocessors};
  const int64_t in_whole_waves = std::max<int64_t>(rows / (kRowsPerCrossState * reductions) / wave, 1) * wave;
  return std::max<int64_t>(std::min({rows / 8, most, in_whole_waves}) / guards.magnitude(batches, 1, 1024),
                           1);
}

int64_t blocks_per_reduction(const dataflow::Frame& frame, bool normalizes, const Target& target,
                             Guards& guards) {
  const int64_t multiprocessors = target.multiprocessors;
  const bool inner = frame.reduces_innermost();
  const int64_t row_blocks =
      guards.magnitude(inner ? frame.rows() : ceil_div(frame.rows(), 4 * kKeptPerNarrowBlock));
  const int64_t least_work = inner ? 8192 : 128;
  const int64_t most_useful = guards.magnitude(frame.columns(), least_work, 4096 * least_work) / least_work;
  if (normalizes && !inner) {
    // Two narrow blocks for each SM, or up to six where that takes few states; but never more states than
    // SMs.
    const int64_t narrow = guards.magnitude(ceil_div(frame.rows(), kKeptPerNarrowBlock));
    const int64_t wanted =
        std::max(2 * multiprocessors / narrow, std::min(6 * multiprocessors / narrow, multiprocessors / 8));
    return std::clamp<int64_t>(wanted, 1, std::min(most_useful, multiprocessors));
  }
  return std::clamp<int64_t>(12 * multiprocessors / row_blocks, 1, most_useful);
}

}  // namespace meshfuse::schedule
