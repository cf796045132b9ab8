#pragma once

#include <span>
#include <vector>

#include "symbolic/expr.h"

namespace meshfuse {

/// Folds quotients and remainders back into what they were cut from: `i / 9 * 9 + i % 9` is `i`, and
/// `i / 9 % 7 * 9 + i % 9` is `i % 63`.
Expr recombine(const Expr& e);

/// The row-major position of `coordinates` in a box of `extents`.
Expr linearize(std::span<const Expr> coordinates, std::span<const Expr> extents);

/// The inverse of `linearize`.
std::vector<Expr> delinearize(const Expr& position, std::span<const Expr> extents);

/// `uniform` plus the sum of `coefficient * variables` over the parts.
struct VariableTerms {
  struct Part {
    Expr coefficient;  ///< uniform
    Expr variables;    ///< a product of factors, none of them uniform
  };
  std::vector<Part> parts;
  Expr uniform;
};
VariableTerms collect_by_variables(const Expr& e);

}  // namespace meshfuse
