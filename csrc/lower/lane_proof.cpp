#include "lower/lane_proof.h"

#include <algorithm>

#include "symbolic/linearize.h"

namespace meshfuse::lower {
namespace {

using Kind = Expr::Kind;

/// `e` as `base + slope * member`.
struct Line {
  Expr base;
  int64_t slope;
};

std::optional<Line> as_line(const Expr& e, const Expr& member) {
  const Expr base = substitute(e, {{member, 0}});
  const auto slope = (substitute(e, {{member, 1}}) - base).constant();
  return slope && base + member * *slope == e ? std::optional(Line{base, *slope}) : std::nullopt;
}

}  // namespace

std::optional<Expr> LaneProver::uniform_modulo(const Expr& e, int64_t modulus) {
  if (modulus == 1) return 0;
  if (e.is_uniform()) return e;
  return residues_.of(e, modulus, [&] { return compound_modulo(e, modulus); });
}

std::optional<Expr> LaneProver::compound_modulo(const Expr& e, int64_t modulus) {
  const auto operands = e.operands();
  if (e.kind() == Kind::Mod) {
    return known_residue(operands[1], modulus) == 0 ? uniform_modulo(operands[0], modulus) : std::nullopt;
  }
  if (e.kind() == Kind::Min || e.kind() == Kind::Max) {
    auto first = uniform_modulo(operands[0], modulus);
    const auto second = uniform_modulo(operands[1], modulus);
    return first && second && guards_.holds(eq(in_sizes(*first - *second) % modulus, 0)) ? first
                                                                                         : std::nullopt;
  }
  VariableTerms terms = collect_by_variables(e);
  for (const auto& [coefficient, variables] : terms.parts) {
    const int64_t left = modulus / guards_.alignment(in_sizes(coefficient), modulus);
    const auto part = variables == e ? std::nullopt : uniform_modulo(variables, left);
    if (!part) return std::nullopt;
    terms.uniform = terms.uniform + coefficient * *part;
  }
  return terms.uniform;
}

std::optional<int64_t> LaneProver::known_residue(const Expr& e, int64_t modulus) {
  const auto uniform = uniform_modulo(e, modulus);
  return uniform ? std::optional(guards_.value(in_sizes(*uniform) % modulus)) : std::nullopt;
}

Expr LaneProver::lift(const Expr& e, const Expr& member, Memo<Expr>& known) {
  if (e == member || !depends_on(e, member)) return e;
  std::vector<Expr> operands(e.operands().size());
  std::ranges::transform(e.operands(), operands.begin(), [&](const Expr& operand) {
    return known.of(operand, [&] { return lift(operand, member, known); });
  });
  const auto line = as_line(operands[0], member);
  const Kind kind = e.kind();
  if (!line || line->slope == 0 || kind == Kind::Sum || kind == Kind::Product || kind == Kind::Zero)
    return with_operands(e, operands);

  if (kind == Kind::Min || kind == Kind::Max) {
    const auto other = as_line(operands[1], member);
    if (!other || other->slope != line->slope) return with_operands(e, operands);
    return with_operands(e, std::vector{line->base, other->base}) + member * line->slope;
  }
  // The members only change the low bits, which a multiple of `low_bits` cannot see.
  int64_t low_bits = 1;
  while (low_bits < std::abs(line->slope) * member.extent().value()) low_bits *= 2;
  const auto first = known_residue(line->base, low_bits);
  const int64_t last = first.value_or(0) + line->slope * (member.extent().value() - 1);
  const bool carries = !first || last < 0 || last >= low_bits;
  if (carries || (kind != Kind::NonNegative && known_residue(operands[1], low_bits) != 0))
    return with_operands(e, operands);
  operands[0] = line->base;
  return with_operands(e, operands) + (kind == Kind::Mod ? member * line->slope : 0);
}

Expr LaneProver::lift_member(const Expr& e, const Expr& member) {
  Memo<Expr> known;
  return lift(e, member, known);
}

}  // namespace meshfuse::lower
