#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "device/emulator/pages.h"

namespace meshfuse {
namespace emulator {

/// Bytes of host memory. The set is exact, so two views that interleave share nothing.
class ByteSet {
 public:
  static ByteSet all_of(std::uintptr_t begin, std::uintptr_t end) { return {begin, end}; }
  /// An empty set, to which bytes of that range may be added.
  static ByteSet none_of(std::uintptr_t begin, std::uintptr_t end);

  struct Axis {
    std::int64_t count, stride;  ///< the count is positive, and the stride in elements
  };
  /// A strided tensor's, without the gaps, which may be another tensor's. Each index along `axes` starts a
  /// run of `run` adjacent elements.
  static ByteSet of_strided(const void* first, std::int64_t element_bytes, std::span<const Axis> axes,
                            std::int64_t run);

  void add(std::uintptr_t address, std::size_t bytes);
  std::optional<std::uintptr_t> first_shared_with(const ByteSet& other) const;
  /// Of the range that it was made with.
  std::uintptr_t begin() const { return begin_; }
  std::uintptr_t end() const { return end_; }
  /// Visits each longest run of its bytes within [begin, end), in order.
  void for_each_run(std::uintptr_t begin, std::uintptr_t end,
                    const std::function<void(std::uintptr_t first, std::size_t bytes)>& visit) const;

 private:
  ByteSet(std::uintptr_t begin, std::uintptr_t end) : begin_(begin), end_(end) {}
  /// A bit for each of the 64 bytes from address 64 * `line` on.
  std::uint64_t members_in(std::uintptr_t line) const;

  std::uintptr_t begin_, end_;
  Pages bits_;  ///< null if the set is the whole range
};

}  // namespace emulator

/// The memory that one piece of work on a stream has touched.
struct Footprint {
  std::vector<emulator::ByteSet> reads, writes;

  bool empty() const { return reads.empty() && writes.empty(); }
  void read(const void* memory, std::size_t bytes);
  void write(const void* memory, std::size_t bytes);
};

}  // namespace meshfuse
