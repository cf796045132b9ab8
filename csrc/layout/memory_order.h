#pragma once

#include <numeric>
#include <span>
#include <vector>

namespace meshfuse::layout {

inline std::vector<int> row_major_order(size_t rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// The dims from outermost to innermost, for an `order` in which empty stands for row-major.
inline std::vector<int> explicit_order(std::span<const int> order, size_t rank) {
  return order.empty() ? row_major_order(rank) : std::vector(order.begin(), order.end());
}

}  // namespace meshfuse::layout
