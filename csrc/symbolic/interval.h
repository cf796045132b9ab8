#pragma once

#include <algorithm>

#include "symbolic/integer.h"

// Arithmetic on ranges. An end that overflows becomes unbounded.
namespace meshfuse {

inline constexpr int64_t kUnbounded = Interval::kUnbounded;

inline bool is_unbounded(int64_t end) { return end == kUnbounded || end == -kUnbounded; }

inline int64_t saturating_multiply(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || result < -kUnbounded) {
    return (a < 0) == (b < 0) ? kUnbounded : -kUnbounded;
  }
  return result;
}

/// `limit` is the side on which the sum may give up.
inline int64_t saturating_add(int64_t a, int64_t b, int64_t limit) {
  int64_t result = 0;
  const bool lost = is_unbounded(a) || is_unbounded(b) || __builtin_add_overflow(a, b, &result);
  return lost || result < -kUnbounded ? limit : result;
}

inline Interval range_of_product(Interval a, Interval b) {
  const auto [low, high] =
      std::minmax({saturating_multiply(a.min, b.min), saturating_multiply(a.min, b.max),
                   saturating_multiply(a.max, b.min), saturating_multiply(a.max, b.max)});
  return {low, high};
}

inline Interval range_of_quotient(Interval a, Interval d) {
  const int64_t smallest = std::max<int64_t>(d.min, 1);
  const int64_t largest = std::max<int64_t>(d.max, 1);
  Interval result;
  if (!is_unbounded(a.min)) result.min = floor_div(a.min, a.min < 0 ? smallest : largest);
  if (!is_unbounded(a.max)) result.max = floor_div(a.max, a.max < 0 ? largest : smallest);
  return result;
}

/// `total + term * coefficient`
inline Interval range_with_term(Interval total, Interval term, int64_t coefficient) {
  const int64_t a = saturating_multiply(term.min, coefficient),
                b = saturating_multiply(term.max, coefficient);
  return {saturating_add(total.min, std::min(a, b), -kUnbounded),
          saturating_add(total.max, std::max(a, b), kUnbounded)};
}

inline Interval range_of_remainder(Interval a, Interval d) {
  const int64_t top = is_unbounded(d.max) ? kUnbounded : std::max<int64_t>(d.max - 1, 0);
  return {0, a.min >= 0 ? std::min(a.max, top) : top};
}

}  // namespace meshfuse
