#include "runtime/held_blocks.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse {
namespace {

static_assert(kBlockAlignment == compile::kWidestAccess);

bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % compile::kWidestAccess == 0;
}

}  // namespace

void HeldBlocks::begin(std::span<std::byte* const> inputs, BlockSource& source) {
  std::fill(std::ranges::copy(inputs, addresses_.begin()).out, addresses_.end(), nullptr);
  source_ = &source;
  next_change_ = 0;
}

void HeldBlocks::reach(Moment moment) {
  while (has_changes_by(moment)) {
    const BlockSchedule::Change& change = schedule_.changes[next_change_++];
    if (change.acquires) {
      // An input may have any alignment.
      const bool offers = change.dying != BlockSchedule::kNone && is_aligned(addresses_[change.dying]);
      hold(change.block,
           offers ? source_->acquire_in_place(change.block, change.dying) : source_->acquire(change.block));
    } else {
      addresses_[change.block] = nullptr;
      source_->release(change.block);
    }
  }
}

void HeldBlocks::delegate(host::StepId id, std::span<const StridedTensor> operands) {
  const DelegatedStep& step = schedule_.delegated_steps[schedule_.delegated_as[id]];
  numbers_.clear();
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!step.operands[i]) numbers_.push_back(operands[i].number);
  }
  results_.assign(step.results.size(), nullptr);
  source_->run_step(schedule_.delegated_as[id], numbers_, results_);
  for (size_t i = 0; i < results_.size(); ++i) hold(step.results[i].block, results_[i]);
}

void HeldBlocks::hold(int block, void* address) {
  const size_t bytes = schedule_.blocks[block].bytes;
  if (bytes > 0 && address == nullptr) fail("the block source has no memory for {} bytes", bytes);
  if (bytes > 0 && !is_aligned(address)) {
    fail("the block source gave the address {}, which is not aligned to {} bytes", address,
         compile::kWidestAccess);
  }
  addresses_[block] = static_cast<std::byte*>(address);
}

}  // namespace meshfuse
