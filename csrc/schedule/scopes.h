#pragma once

#include "schedule/kernel_schedule.h"

// How widely a reduction should be spread. This is asked before kernels are formed, since the result of one
// that spans the grid belongs to a later kernel. Narrower scopes follow from a kernel's loops: give_scopes.h.
namespace meshfuse::schedule {

/// 32-bit words of one row that a block keeps in registers, leaving room for a second block on its SM.
inline constexpr int64_t kMaxRowInRegisters = 16384;

/// The longest row that one block scans or sorts: 8 elements in each of 512 threads.
inline constexpr int64_t kMaxOrderedRow = 4096;

/// A reduction of a longer row takes several blocks, if there are too few rows to fill the GPU.
inline constexpr int64_t kMaxLoneReduction = 32768;
/// A block that reduces across longer rows has an SM to itself.
inline constexpr int64_t kMaxColumnsBesideOtherBlocks = 4096;

/// Neighbouring elements that a block takes at least, for its requests to be whole lines.
inline constexpr int64_t kMinRunOfBlock = 64;

/// Grid if there are too few rows to fill the GPU, so that each should be shared among blocks. That costs a
/// normalization a second read of its input, so it takes longer rows to be worth it.
dataflow::Scope widest_scope(const dataflow::Frame& frame, bool normalizes, const Target& target,
                             Guards& guards);

/// Whether the blocks of one cluster can hold a row between them, which saves that second read.
bool fits_a_cluster(const dataflow::Frame& frame, int64_t element_bytes, const Target& target,
                    Guards& guards);

/// How many blocks of a cluster share each row, in a kernel that also reduces across rows; 1 for no cluster.
int64_t cluster_across_rows(const dataflow::Frame& rows, const Target& target, Guards& guards);

/// Whether a kernel that goes over these rows has registers left for the states of reductions across them.
/// `columns` is the frame of those reductions.
bool can_reduce_across(const dataflow::Frame& rows, const dataflow::Frame& columns, const ir::Graph& graph,
                       std::span<const ir::TensorId> reductions, const Target& target, Guards& guards);

/// The widest scope of a merge. It stays within a cluster where it can: a third launch would cost more than
/// it saves.
dataflow::Scope scope_of_merge(const dataflow::Frame& frame, bool normalizes, const Target& target,
                               Guards& guards);

/// Whether a block that has one of these rows can also reduce each of its subrows.
bool can_reduce_subrows(const dataflow::Frame& rows, const dataflow::Frame& subrows, Guards& guards);

/// Whether a reduction reads so few neighbours at a time that it should first reduce only what lies far
/// apart.
bool has_too_short_runs(const dataflow::Frame& frame, int64_t element_bytes, dataflow::Scope scope,
                        Guards& guards);

/// Whether each block that has a part of some rows can afford to merge their states itself. `state_bytes` are
/// those of one row.
bool can_merge_in_each_block(const dataflow::Frame& frame, const Expr& state_bytes, Guards& guards);

/// How many blocks share a row. If it `normalizes`, each block of a later kernel may have to merge their
/// states.
int64_t blocks_per_reduction(const dataflow::Frame& frame, bool normalizes, const Target& target,
                             Guards& guards);

/// How many blocks share a column of each batch of rows.
int64_t blocks_per_cross_reduction(const dataflow::Frame& frame, const Expr& batches, int reductions,
                                   const Target& target, Guards& guards);

}  // namespace meshfuse::schedule
