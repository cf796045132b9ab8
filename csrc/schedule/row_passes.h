#pragma once

#include <vector>

#include "schedule/kernel_schedule.h"

// A normalization is whatever needs a row's reductions before it can go over the row again. This finds
// those passes in the dataflow, for both reduction schedulers.
namespace meshfuse::schedule {

/// Where a row waits between passes.
enum class RowHome : std::uint8_t { Registers, Shared, Global };

/// A value belongs to the first pass in which all the reductions that it needs have ended. For a softmax
/// whose row stays in registers:
///
///   pass 1   load x; reduce m = amax(x)               keeps x
///   pass 2   e = exp(x - m); reduce s = sum(e)        reuses x, keeps e
///   pass 3   store e / s                              reuses e
///
/// A row whose home is global memory keeps nothing, and each pass loads it again.
struct RowPasses {
  struct Pass {
    std::vector<dataflow::ValueId> reductions;
    std::vector<int> stores;
    /// The values that it leaves for later passes, and those that it takes from earlier ones.
    std::vector<dataflow::ValueId> keeps, reuses;
    /// Messages of the tile's own elements that it sends, and that it receives.
    std::vector<int> sends, receives;
    std::optional<int> exchange;  ///< that follows it
  };
  std::vector<Pass> passes;

  static RowPasses of(const dataflow::KernelProblem& problem, RowHome home);

  /// Registers that one element of the row costs a thread, at the worst point.
  int64_t words_per_element(const dataflow::KernelProblem& problem) const;
  int64_t kept_bytes_per_element(const dataflow::KernelProblem& problem) const;
};

/// One nest of loops over a row, or over a part of it.
struct Sweep {
  std::vector<layout::AxisId> loops;
  RowHome home = RowHome::Registers;
  bool is_edge = false;
  Expr shared_position;
  int64_t shared_elements = 0;
};

/// Where an element waits in shared memory. A vector too wide for one access there goes in pieces, each to a
/// plane of its own, so that neighbouring threads still use neighbouring banks.
Expr place_in_shared(const dataflow::KernelProblem& problem, const Expr& vector, int64_t vectors,
                     const layout::Axis& lane);

/// Adds a stage for each pass and sweep, then one over `row_loops` for what is stored once a row. All
/// of them run inside the same first `shared_loops` serial loops.
void add_row_stages(const dataflow::KernelProblem& problem, std::span<const Sweep> sweeps,
                    const std::vector<layout::AxisId>& row_loops, int shared_loops, KernelSchedule& schedule);

std::string_view name_of(RowHome home);

}  // namespace meshfuse::schedule
