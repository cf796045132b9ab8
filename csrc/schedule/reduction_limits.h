#pragma once

#include "dataflow/kernel_segment.h"
#include "support/target.h"
#include "symbolic/guards.h"

// Where segmentation and the reduction schedulers must agree.
namespace meshfuse::schedule {

/// 32-bit words of one row that a block keeps in registers, leaving room for a second block on its SM.
inline constexpr int64_t kMaxRowInRegisters = 16384;
/// 32-bit words of column sums that a block keeps in registers while it goes over rows: half of an SM's.
inline constexpr int64_t kMaxColumnSumWords = 32768;
inline constexpr int kMaxCrossReductions = 2;

/// Whether there are too few rows to fill the GPU, so that each should be shared among blocks. That
/// costs a normalization a second read of its input, so it takes longer rows to be worth it.
bool wants_several_blocks(const dataflow::Frame& frame, bool normalizes, const Target& target,
                          Guards& guards);

/// How many blocks share a row, or for cross reductions a column.
int64_t blocks_per_reduction(const dataflow::Frame& frame, bool across_rows, const Target& target,
                             Guards& guards);

}  // namespace meshfuse::schedule
