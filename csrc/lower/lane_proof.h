#pragma once

#include <optional>

#include "symbolic/expr.h"
#include "symbolic/guards.h"

// The verifier's arithmetic. It shares nothing with the vectorization helper but expressions themselves.
namespace meshfuse::lower {

/// `e` modulo a power of two, if that is the same for all values of its variables.
std::optional<int64_t> known_residue(const Expr& e, int64_t modulus, Guards& guards);

/// `e` with `member` moved out of every quotient, remainder and comparison where no carry from it can
/// reach them: `(8 * i + member) / 40` becomes `8 * i / 40`.
Expr lift_member(const Expr& e, const Expr& member, Guards& guards);

}  // namespace meshfuse::lower
