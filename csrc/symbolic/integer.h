#pragma once

#include <algorithm>

#include "support/check.h"
#include "symbolic/expr.h"

// What the operations of an Expr mean on plain integers.
namespace meshfuse {

inline int64_t floor_div(int64_t a, int64_t d) { return d <= 0 ? 0 : a / d - (a % d < 0 ? 1 : 0); }
inline int64_t floor_mod(int64_t a, int64_t d) { return d <= 0 ? 0 : a % d + (a % d < 0 ? d : 0); }

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_add_overflow(a, b, &result)) fail("a size overflows 64 bits: {} + {}", a, b);
  return result;
}

inline int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) fail("a size overflows 64 bits: {} * {}", a, b);
  return result;
}

/// Conditions ignore `b`.
inline int64_t apply(Expr::Kind kind, int64_t a, int64_t b) {
  switch (kind) {
    case Expr::Kind::Sum: return checked_add(a, b);
    case Expr::Kind::Product: return checked_multiply(a, b);
    case Expr::Kind::Div: return floor_div(a, b);
    case Expr::Kind::Mod: return floor_mod(a, b);
    case Expr::Kind::Min: return std::min(a, b);
    case Expr::Kind::Max: return std::max(a, b);
    case Expr::Kind::NonNegative: return a >= 0 ? 1 : 0;
    case Expr::Kind::Zero: return a == 0 ? 1 : 0;
    default: return a;
  }
}

}  // namespace meshfuse
