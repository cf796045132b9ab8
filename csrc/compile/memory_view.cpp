#include "compile/memory_view.h"

#include <algorithm>
#include <cstdlib>

#include "support/check.h"

namespace meshfuse::compile {
namespace {

constexpr int64_t kMostElementsEnumerated = 1 << 20;

bool has_repeated_offset(const MemoryView& view) {
  std::vector<int64_t> offsets{0};
  for (size_t dim = 0; dim < view.extents.size(); ++dim) {
    const size_t inner = offsets.size();
    for (int64_t i = 1; i < view.extents[dim]; ++i) {
      for (size_t j = 0; j < inner; ++j) offsets.push_back(offsets[j] + i * view.strides[dim]);
    }
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets) != offsets.end();
}

/// The span of the dims that move an address modulo `period`.
ByteRange span_within_period(const MemoryView& view, int64_t period) {
  ByteRange range{0, view.element_bytes};
  for (size_t dim = 0; dim < view.extents.size(); ++dim) {
    if (view.extents[dim] == 1) continue;
    const int64_t step = view.strides[dim] * view.element_bytes;
    if (step % period != 0) (step < 0 ? range.begin : range.end) += step * (view.extents[dim] - 1);
  }
  return range;
}

}  // namespace

ByteRange MemoryView::span() const {
  if (std::ranges::count(extents, 0) != 0) return {};
  ByteRange range{0, element_bytes};
  for (size_t dim = 0; dim < extents.size(); ++dim) {
    int64_t& end = strides[dim] < 0 ? range.begin : range.end;
    int64_t reach = 0;
    if (__builtin_mul_overflow(strides[dim], extents[dim] - 1, &reach) ||
        __builtin_mul_overflow(reach, element_bytes, &reach) || __builtin_add_overflow(end, reach, &end) ||
        __builtin_sub_overflow(range.end, range.begin, &reach)) {
      fail("a stride of {} over an extent of {} overflows 64 bits", strides[dim], extents[dim]);
    }
  }
  return range;
}

int64_t MemoryView::element_count() const {
  if (std::ranges::count(extents, 0) != 0) return 0;
  int64_t count = 1;
  for (const int64_t extent : extents) count *= extent;
  return count;
}

bool MemoryView::overlaps_itself() const {
  if (span().size() == 0) return false;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t dim = 0; dim < extents.size(); ++dim) {
    if (extents[dim] > 1) dims.emplace_back(std::abs(strides[dim]), extents[dim]);
  }
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, extent] : dims) {
    if (stride <= reach) return element_count() > kMostElementsEnumerated || has_repeated_offset(*this);
    reach += stride * (extent - 1);
  }
  return false;
}

bool interleave_without_overlap(const MemoryView& a, const MemoryView& b, int64_t distance) {
  for (const MemoryView* view : {&a, &b}) {
    for (size_t dim = 0; dim < view->extents.size(); ++dim) {
      if (view->extents[dim] == 1 || view->strides[dim] == 0) continue;
      const int64_t period = std::abs(view->strides[dim]) * view->element_bytes;
      const ByteRange first = span_within_period(a, period), second = span_within_period(b, period);
      const int64_t gap = ((distance + second.begin - first.begin) % period + period) % period;
      if (gap >= first.size() && gap + second.size() <= period) return true;
    }
  }
  return false;
}

std::vector<int64_t> dense_strides(std::span<const int64_t> extents, std::span<const int> order) {
  std::vector<int64_t> strides(extents.size());
  int64_t stride = 1;
  for (size_t i = extents.size(); i-- > 0;) {
    const size_t dim = order.empty() ? i : order[i];
    strides[dim] = stride;
    stride *= std::max<int64_t>(extents[dim], 1);
  }
  return strides;
}

}  // namespace meshfuse::compile
