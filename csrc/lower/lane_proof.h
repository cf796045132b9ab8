#pragma once

#include <optional>

#include "symbolic/guards.h"
#include "symbolic/memo.h"

namespace meshfuse::lower {

/// The verifier's arithmetic, on indices as the kernel has them. It shares nothing with the vectorization
/// helper but expressions themselves.
class LaneProver {
 public:
  /// `arguments` gives the size that each of the kernel's size arguments stands for.
  LaneProver(Substitution arguments, Guards& guards) : arguments_(std::move(arguments)), guards_(guards) {}

  /// `e` modulo a power of two, if that is the same for all values of its variables.
  std::optional<int64_t> known_residue(const Expr& e, int64_t modulus);

  /// `e` with `member` moved out of every quotient, remainder and comparison where no carry from it can
  /// reach them: `(8 * i + member) / 40` becomes `8 * i / 40`.
  Expr lift_member(const Expr& e, const Expr& member);

 private:
  /// A uniform expression that `e` always equals modulo `modulus`.
  std::optional<Expr> uniform_modulo(const Expr& e, int64_t modulus);
  std::optional<Expr> compound_modulo(const Expr& e, int64_t modulus);
  Expr lift(const Expr& e, const Expr& member, Memo<Expr>& known);
  Expr in_sizes(const Expr& uniform) const { return substitute(uniform, arguments_); }

  Substitution arguments_;
  Guards& guards_;
  Memo<std::optional<Expr>> residues_;
};

}  // namespace meshfuse::lower
