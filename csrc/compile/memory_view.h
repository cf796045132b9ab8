#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Which bytes a strided view touches.
namespace meshfuse::compile {

using std::int64_t;

struct ByteRange {
  int64_t begin = 0, end = 0;
  int64_t size() const { return end - begin; }
};

struct MemoryView {
  std::span<const int64_t> extents, strides;  ///< in elements
  int element_bytes = 1;

  /// From the first element; empty for a view with no elements. Throws Error on overflow.
  ByteRange span() const;
  int64_t element_count() const;
  /// Whether two elements share an address. A large view whose dims interleave is taken to.
  bool overlaps_itself() const;
};

/// For views whose spans meet, with `b` starting `distance` bytes after `a`: whether they keep to
/// different places within some stride, as two column slices of a matrix do.
bool interleave_without_overlap(const MemoryView& a, const MemoryView& b, int64_t distance);

/// `order` lists dims from outermost to innermost; empty is row-major.
std::vector<int64_t> dense_strides(std::span<const int64_t> extents, std::span<const int> order = {});

}  // namespace meshfuse::compile
