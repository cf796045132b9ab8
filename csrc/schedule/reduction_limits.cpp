#include "schedule/reduction_limits.h"

#include <algorithm>

namespace meshfuse::schedule {
namespace {

/// Outer reductions put lanes along kept elements; about this many make one full memory request.
constexpr int64_t kKeptPerNarrowBlock = 64;

}  // namespace

bool wants_several_blocks(const dataflow::Frame& frame, bool normalizes, const Target& target,
                          Guards& guards) {
  const Expr columns = frame.columns();
  if (frame.reduces_innermost()) {
    return guards.holds(both(lt(normalizes ? 131072 : 32768, columns),
                             lt(frame.rows(), int64_t{2} * target.multiprocessors)));
  }
  const Expr long_enough = both(lt(normalizes ? 8192 : 256, columns), le(1 << 18, frame.elements()));
  return guards.holds(both(long_enough, lt(frame.rows(), 2 * kKeptPerNarrowBlock * target.multiprocessors)));
}

int64_t blocks_per_reduction(const dataflow::Frame& frame, bool across_rows, const Target& target,
                             Guards& guards) {
  const int64_t multiprocessors = target.multiprocessors;
  if (across_rows) {
    // Six blocks an SM make whole waves whether one, two or three are resident. A long row leaves room
    // for just one, and more would only write more sums.
    const int64_t blocks_per_sm = guards.holds(le(frame.columns(), 4096)) ? 6 : 1;
    return std::min(guards.magnitude(frame.rows(), 8, 8192) / 8, blocks_per_sm * multiprocessors);
  }
  const bool inner = frame.reduces_innermost();
  const int64_t row_blocks =
      guards.magnitude(inner ? frame.rows() : ceil_div(frame.rows(), 4 * kKeptPerNarrowBlock));
  const int64_t least_work = inner ? 8192 : 128;
  const int64_t most_useful = guards.magnitude(frame.columns(), least_work, 4096 * least_work) / least_work;
  return std::clamp<int64_t>(12 * multiprocessors / row_blocks, 1, most_useful);
}

}  // namespace meshfuse::schedule
