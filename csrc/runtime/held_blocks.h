#pragma once

#include "device/strided_tensor.h"
#include "runtime/block_schedule.h"

namespace meshfuse {

/// Follows a schedule through each run of an on-demand call, and knows the addresses of the blocks that are
/// held.
class HeldBlocks {
 public:
  explicit HeldBlocks(BlockSchedule schedule)
      : schedule_(std::move(schedule)), addresses_(schedule_.blocks.size()) {}

  const BlockSchedule& schedule() const { return schedule_; }

  /// Starts a run, in which only the inputs have memory yet.
  void begin(std::span<std::byte* const> inputs, BlockSource& source);
  /// Whether `reach` has anything to do.
  bool has_changes_by(Moment moment) const {
    return next_change_ < schedule_.changes.size() && schedule_.changes[next_change_].moment <= moment;
  }
  /// Acquires and releases all that is due.
  void reach(Moment moment);

  /// Null while its block is not held.
  std::byte* address_of(dataflow::BufferId buffer) const { return address_of(schedule_.places[buffer]); }
  std::byte* scratch() const { return address_of(BlockSchedule::Place{schedule_.scratch}); }

  bool is_delegated(host::StepId step) const { return schedule_.delegated_as[step] != BlockSchedule::kNone; }
  /// Has the source run the step, after which its results have addresses.
  void delegate(host::StepId id, std::span<const StridedTensor> operands);

 private:
  std::byte* address_of(const BlockSchedule::Place& place) const {
    std::byte* base = place.block != BlockSchedule::kNone ? addresses_[place.block] : nullptr;
    return base != nullptr ? base + place.offset : nullptr;
  }
  void hold(int block, void* address);

  BlockSchedule schedule_;
  std::vector<std::byte*> addresses_;  ///< by block
  BlockSource* source_ = nullptr;
  size_t next_change_ = 0;
  std::vector<Number> numbers_;
  std::vector<void*> results_;
};

}  // namespace meshfuse
