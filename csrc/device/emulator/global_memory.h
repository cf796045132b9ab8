#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "device/emulator/pages.h"
#include "device/emulator/thread_state.h"
#include "device/kernel.h"

namespace meshfuse::emulator {

/// What one launch may do through one pointer parameter, and what it has done.
class GlobalMemory {
 public:
  enum class Problem : std::uint8_t { None, TooWide, OutOfBounds, Misaligned, ReadOnly, StoredTwice };

  GlobalMemory(const ParameterBounds& bounds, bool writable, int max_vector_bytes);

  /// Records an access at `address`, which is `byte` past the parameter.
  Problem access(std::uintptr_t address, std::int64_t byte, int bytes, Access access) {
    if (bytes > max_vector_bytes_) return Problem::TooWide;
    if (byte < bounds_.begin || byte > bounds_.end - bytes) return Problem::OutOfBounds;
    if ((address & (bytes - 1)) != 0) return Problem::Misaligned;
    moved_ += access == Access::Atomic ? 2 * bytes : bytes;
    if (access == Access::Load) return Problem::None;
    if (!writable_) return Problem::ReadOnly;
    if (access == Access::Atomic || stored_bits_ == nullptr) return Problem::None;
    // Words follow the addresses' own alignment, so an aligned access lies within one.
    const std::uintptr_t first = address - (byte - bounds_.begin);
    std::uint64_t& word = stored_bits_[address / 64 - first / 64];
    const std::uint64_t bits = ((std::uint64_t{1} << bytes) - 1) << (address % 64);
    if ((word & bits) != 0) return Problem::StoredTwice;
    word |= bits;
    stored_ += bytes;
    return Problem::None;
  }

  std::string describe(Problem problem, std::uintptr_t address, int bytes) const;
  /// After the launch: how it fell short of the bytes that it had to store.
  std::optional<std::string> shortfall() const;
  std::int64_t bytes_moved() const { return moved_; }

 private:
  ParameterBounds bounds_;
  bool writable_;
  int max_vector_bytes_;
  std::int64_t moved_ = 0, stored_ = 0;
  Pages bitmap_;
  std::uint64_t* stored_bits_ = nullptr;  ///< one for each byte
};

}  // namespace meshfuse::emulator
