// Minimum, maximum and conditions.
#include <algorithm>
#include <numeric>

#include "symbolic/expr_node.h"
#include "symbolic/integer.h"
#include "symbolic/simplification_cache.h"

namespace meshfuse {
namespace {

using Kind = Expr::Kind;

/// An upper bound on a factor with fewer variables in it, or the factor itself.
Expr ceiling_of(const Expr& factor) {
  if (factor.kind() == Kind::Symbol && !factor.is_uniform()) return factor.extent() - 1;
  if (factor.kind() == Kind::Mod && !factor.is_uniform()) return factor.operands()[1] - 1;
  return factor;
}

/// A lower bound: subtracted variables take their largest values.
Expr floor_of(const Expr& e) {
  std::vector<Term> terms = e.terms();
  for (Term& term : terms) {
    if (term.coefficient > 0 || term.monomial.is_uniform()) continue;
    std::vector<Expr> factors = factors_of(term.monomial);
    if (!std::ranges::all_of(factors, [](const Expr& factor) { return factor.range().min >= 0; })) continue;
    std::ranges::transform(factors, factors.begin(), ceiling_of);
    term.monomial = product(factors);
  }
  return sum(terms, e.offset());
}

/// Whether `a >= 0` makes `b >= 0`, because some multiple of `b` is at least some multiple of `a`.
bool bounds_more_tightly(const Expr& a, const Expr& b) {
  for (const Term& in_a : a.terms()) {
    for (const Term& in_b : b.terms()) {
      if (in_a.monomial != in_b.monomial || in_a.monomial.is_uniform() ||
          (in_a.coefficient < 0) != (in_b.coefficient < 0))
        continue;
      const int64_t common = std::gcd(in_a.coefficient, in_b.coefficient);
      const int64_t scale_b = std::abs(in_a.coefficient) / common;
      const int64_t scale_a = std::abs(in_b.coefficient) / common;
      constexpr int64_t kMaxScale = 1 << 16;
      return std::max(scale_a, scale_b) <= kMaxScale &&
             provably_non_negative((b + 1) * scale_b - 1 - a * scale_a);
    }
  }
  return false;
}

bool implies(const Expr& a, const Expr& b) {
  return a == b || (a.kind() == Kind::NonNegative && b.kind() == Kind::NonNegative &&
                    bounds_more_tightly(a.operands()[0], b.operands()[0]));
}

void list_conjuncts(const Expr& condition, std::vector<Expr>& conjuncts) {
  if (condition.kind() != Kind::Min || !std::ranges::all_of(condition.operands(), &Expr::is_condition))
    return conjuncts.push_back(condition);
  for (const Expr& operand : condition.operands()) list_conjuncts(operand, conjuncts);
}

/// Keeps only the conjuncts that no other implies, as each side has done already.
Expr conjunction(const Expr& a, const Expr& b) {
  std::vector<Expr> conjuncts, others;
  list_conjuncts(a, conjuncts);
  list_conjuncts(b, others);
  std::erase_if(others, [&](const Expr& other) {
    return std::ranges::any_of(conjuncts, [&](const Expr& known) { return implies(known, other); });
  });
  std::erase_if(conjuncts, [&](const Expr& known) {
    return std::ranges::any_of(others, [&](const Expr& other) { return implies(other, known); });
  });
  conjuncts.insert(conjuncts.end(), others.begin(), others.end());
  std::ranges::sort(conjuncts, precedes);
  Expr all = conjuncts.front();
  for (size_t i = 1; i < conjuncts.size(); ++i) all = ExprNode::intern(Kind::Min, {all, conjuncts[i]});
  return all;
}

/// For two expressions whose ranges overlap.
Expr simplified_extremum(Kind kind, const Expr& a, const Expr& b) {
  if (kind == Kind::Min && a.is_condition() && b.is_condition()) return conjunction(a, b);
  const auto absorbs = [&](const Expr& outer, const Expr& inner) {
    return outer.kind() == kind && std::ranges::count(outer.operands(), inner) > 0;
  };
  if (absorbs(a, b)) return a;
  if (absorbs(b, a)) return b;
  if (provably_non_negative(b - a)) return kind == Kind::Min ? a : b;
  if (provably_non_negative(a - b)) return kind == Kind::Min ? b : a;
  return precedes(a, b) ? ExprNode::intern(kind, {a, b}) : ExprNode::intern(kind, {b, a});
}

Expr extremum(Kind kind, const Expr& a, const Expr& b) {
  if (a.constant() && b.constant()) return apply(kind, a.offset(), b.offset());
  if (a.range().max <= b.range().min) return kind == Kind::Min ? a : b;
  if (b.range().max <= a.range().min) return kind == Kind::Min ? b : a;
  using enum SimplificationCache::Operation;
  return SimplificationCache::remembered(kind == Kind::Min ? Min : Max, a, b,
                                         [&] { return simplified_extremum(kind, a, b); });
}

Expr non_negative(const Expr& e);

Expr simplified_non_negative(const Expr& e) {
  if (provably_non_negative(e)) return 1;
  if (provably_non_negative(-1 - e)) return 0;
  const std::vector<Term> terms = e.terms();
  // i / 17 < 4 is i < 68.
  if (const Term& only = terms.front(); terms.size() == 1 && std::abs(only.coefficient) == 1 &&
                                        only.monomial.kind() == Kind::Div && !e.is_uniform() &&
                                        only.monomial.operands()[1].constant()) {
    const Expr& d = only.monomial.operands()[1];
    return non_negative(only.monomial.operands()[0] * only.coefficient + d * e.offset() +
                        (only.coefficient < 0 ? d - 1 : 0));
  }
  // 8 * i + lane < 40 is i < 5.
  int64_t common = 0;
  for (const Term& term : terms) {
    if (std::abs(term.coefficient) > 1) common = std::gcd(common, term.coefficient);
  }
  if (common > 1) {
    if (const auto parts = divide_with_small_rest(e, {common, 1})) return non_negative(parts->whole);
  }
  return ExprNode::intern(Kind::NonNegative, {e});
}

Expr non_negative(const Expr& e) {
  if (e.constant()) return e.value() >= 0 ? 1 : 0;
  return SimplificationCache::remembered(SimplificationCache::Operation::NonNegative, e, 0,
                                         [&] { return simplified_non_negative(e); });
}

}  // namespace

bool provably_non_negative(const Expr& e) {
  if (e.range().min >= 0) return true;
  return e.range().max >= 0 && !e.is_uniform() && floor_of(e).range().min >= 0;
}

Expr min(const Expr& a, const Expr& b) { return extremum(Kind::Min, a, b); }
Expr max(const Expr& a, const Expr& b) { return extremum(Kind::Max, a, b); }

Expr le(const Expr& a, const Expr& b) { return non_negative(b - a); }
Expr lt(const Expr& a, const Expr& b) { return non_negative(b - a - 1); }

Expr eq(const Expr& a, const Expr& b) {
  const Expr difference = a - b;
  if (difference == 0) return 1;
  if (difference.range().min > 0 || difference.range().max < 0) return 0;
  return ExprNode::intern(Kind::Zero,
                          {difference.terms().front().coefficient > 0 ? difference : -difference});
}

Expr both(const Expr& a, const Expr& b) { return min(a, b); }
Expr either(const Expr& a, const Expr& b) { return max(a, b); }

std::vector<Expr> conjuncts_of(const Expr& condition) {
  std::vector<Expr> conjuncts;
  list_conjuncts(condition, conjuncts);
  return conjuncts;
}

Expr negation(const Expr& condition) {
  const auto operands = condition.operands();
  if (condition.kind() == Kind::NonNegative) return lt(operands[0], 0);
  if (condition.kind() == Kind::Min && operands[0].is_condition() && operands[1].is_condition()) {
    return either(negation(operands[0]), negation(operands[1]));
  }
  return 1 - condition;
}

}  // namespace meshfuse
