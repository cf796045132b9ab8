#pragma once

#include <numeric>
#include <span>
#include <vector>

namespace meshfuse::ir {

/// The dims from outermost to innermost, for an `order` in which empty stands for row-major.
inline std::vector<int> explicit_order(std::span<const int> order, size_t rank) {
  if (!order.empty()) return {order.begin(), order.end()};
  std::vector<int> row_major(rank);
  std::iota(row_major.begin(), row_major.end(), 0);
  return row_major;
}

}  // namespace meshfuse::ir
