#pragma once

#include <limits>

#include "meshfuse/on_demand.h"
#include "runtime/loaded_plans.h"

namespace meshfuse {

/// A point in the host's work on a call, at which memory may come or go.
struct Moment {
  int number = 0;

  /// Before the communication stream forks from the caller's.
  static Moment start() { return {0}; }
  /// The step's stream has been made to wait for what the step needs.
  static Moment before(host::StepId step) { return {2 * step + 1}; }
  /// The step is launched, and the event that marks its end is yet to be recorded.
  static Moment after(host::StepId step) { return {2 * step + 2}; }
  /// The streams have been joined.
  static Moment end() { return {std::numeric_limits<int>::max()}; }

  auto operator<=>(const Moment&) const = default;
};

/// Where the buffers of an on-demand call lie, and when their blocks come and go.
struct BlockSchedule {
  static constexpr int kNone = -1;
  struct Place {
    int block = kNone;
    std::int64_t offset = 0;  ///< in bytes
  };
  struct Change {
    Moment moment;
    bool acquires = false;  ///< or releases, which comes first
    int block = 0;
    int dying = kNone;  ///< whose memory the block may take

    auto operator<=>(const Change&) const = default;
  };

  std::vector<Block> blocks;
  std::vector<Place> places;  ///< by buffer
  int scratch = kNone;        ///< the block in which libraries work
  std::vector<Change> changes;
  std::vector<DelegatedStep> delegated_steps;
  std::vector<int> delegated_as;  ///< by step: its position among those, or kNone
};

BlockSchedule schedule_blocks(const compile::Program& program, const LoadedPlan& plan,
                              const DeviceImpl& device, const OnDemandCall::Delegates& delegates);

/// For steps that do not run on the caller's stream: the whole workspace is one block, and everything comes
/// at the start and goes at the end.
BlockSchedule schedule_blocks_around_call(const compile::Program& program, const LoadedPlan& plan);

}  // namespace meshfuse
