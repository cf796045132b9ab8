#pragma once

#include "schedule/kernel_schedule.h"

// The scopes of reductions. Whether one spans the grid is asked before kernels are formed, since its result
// then belongs to a later kernel; the rest follows from a kernel's loops.
namespace meshfuse::schedule {

/// 32-bit words of one row that a block keeps in registers, leaving room for a second block on its SM.
inline constexpr int64_t kMaxRowInRegisters = 16384;

/// Grid if there are too few rows to fill the GPU, so that each should be shared among blocks. That costs a
/// normalization a second read of its input, so it takes longer rows to be worth it.
dataflow::Scope widest_scope(const dataflow::Frame& frame, bool normalizes, const Target& target,
                             Guards& guards);

/// Whether a kernel that goes over these rows has registers left for the states of reductions across them.
bool can_reduce_across(const dataflow::Frame& rows, const ir::Graph& graph,
                       std::span<const ir::TensorId> reductions, Guards& guards);

/// How many blocks share a row, or for cross reductions a column.
int64_t blocks_per_reduction(const dataflow::Frame& frame, bool across_rows, const Target& target,
                             Guards& guards);

/// Gives each reduction the rounds that the launch dims of its stages call for.
void give_scopes(const dataflow::KernelProblem& problem, KernelSchedule& schedule);

std::string_view name_of(dataflow::Scope scope);

}  // namespace meshfuse::schedule
