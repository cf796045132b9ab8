// Projects a run of lanes through an access's index.
//
// By the time an offset arrives here, every transform and op between the loops and the allocation has
// become arithmetic: a merge or reshape is a quotient and remainder, a slice an addition, a pad or cat a
// comparison. Pairs that undo each other (adjacent dims in order, permutes that cancel, a slice start and
// a pointer offset) have already cancelled. What is left decides: a run survives `x / 5` or `x % 5` only
// in groups that cannot straddle a multiple of 5, which is to say up to the gcd.
#include "vectorize/projection.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "symbolic/linearize.h"
#include "symbolic/memo.h"

namespace meshfuse::vectorize {
namespace {

using Kind = Expr::Kind;

/// A value is `remainder` plus some multiple of `modulus`, a power of two.
struct Congruence {
  int64_t modulus = 1;
  Expr remainder;
};

class Projector {
 public:
  Projector(const LaneAccess& access, int64_t width, Guards& guards)
      : access_(access), width_(width), guards_(guards), member_(Expr::variable("member", width)) {
    const int64_t groups = access.lane.extent().offset() / width;
    const Expr group = groups == 1 ? Expr(0) : Expr::variable("group", groups);
    in_groups_ = {{access.lane, group * width + member_}};
  }

  Obstacle obstacle() {
    const Expr offset = substitute(access_.offset, in_groups_);
    if (access_.gathers_by_lane || step(offset) != 1) return Obstacle::NotAdjacent;
    const int64_t bytes = width_ * access_.element_bytes;
    const Congruence start =
        congruence(access_.address + at_first_member(offset) * access_.element_bytes, bytes);
    if (start.modulus < bytes || !guards_.holds(eq(start.remainder % bytes, 0))) return Obstacle::Misaligned;
    return step(substitute(access_.predicate, in_groups_)) == 0 ? Obstacle::None : Obstacle::Predicate;
  }

 private:
  Expr at_first_member(const Expr& e) const { return substitute(e, {{member_, 0}}); }

  /// How much `e` grows from each member of a group to the next, if that is one constant.
  std::optional<int64_t> step(const Expr& e) {
    if (e.is_uniform()) return 0;
    if (e.kind() == Kind::Symbol) return e == member_ ? 1 : 0;
    return steps_.of(e, [&] { return compound_step(e); });
  }

  std::optional<int64_t> compound_step(const Expr& e) {
    std::vector<int64_t> steps;
    for (const Expr& operand : e.operands()) {
      const auto one = step(operand);
      if (!one) return std::nullopt;
      steps.push_back(*one);
    }
    if (std::ranges::count(steps, 0) == std::ssize(steps)) return 0;
    const auto only_if = [](bool sure, int64_t value) { return sure ? std::optional(value) : std::nullopt; };
    switch (e.kind()) {
      case Kind::Sum: {
        int64_t total = 0;
        const std::vector<Term> terms = e.terms();
        for (size_t i = 0; i < terms.size(); ++i) total += terms[i].coefficient * steps[i];
        return total;
      }
      case Kind::Div:
        return only_if(steps[1] == 0 && stays_between_multiples(e.operands()[0], steps[0], e.operands()[1]),
                       0);
      case Kind::Mod:
        return only_if(steps[1] == 0 && stays_between_multiples(e.operands()[0], steps[0], e.operands()[1]),
                       steps[0]);
      case Kind::NonNegative: return only_if(stays_between_multiples(e.operands()[0], steps[0], 0), 0);
      case Kind::Min:
      case Kind::Max: return only_if(steps[0] == steps[1], steps[0]);
      default: return std::nullopt;
    }
  }

  /// Whether no group of `e` straddles a multiple of `divisor`; for a divisor of 0, straddles zero.
  bool stays_between_multiples(const Expr& e, int64_t step, const Expr& divisor) {
    const auto window =
        static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::abs(step) * width_)));
    if (congruence(divisor, window).modulus < window ||
        !guards_.holds(eq(congruence(divisor, window).remainder % window, 0)))
      return false;
    const Congruence first = congruence(at_first_member(e), window);
    const Expr last = first.remainder % window + step * (width_ - 1);
    return first.modulus == window && guards_.holds(both(le(0, last), lt(last, window)));
  }

  Congruence congruence(const Expr& e, int64_t wanted) {
    const VariableTerms terms = collect_by_variables(e);
    Congruence total{wanted, terms.uniform};
    for (const VariableTerms::Part& term : terms.parts) {
      const Expr &coefficient = term.coefficient, &variables = term.variables;
      const int64_t given = guards_.alignment(coefficient, wanted);
      if (given == wanted) continue;
      const Congruence part = congruences_.of(variables, wanted / given,
                                              [&] { return factor_congruence(variables, wanted / given); });
      total = {std::min(total.modulus, given * part.modulus), total.remainder + coefficient * part.remainder};
    }
    return total;
  }

  Congruence factor_congruence(const Expr& e, int64_t wanted) {
    if (e.kind() == Kind::Mod && e.operands()[1].is_uniform())
      return congruence(e.operands()[0], guards_.alignment(e.operands()[1], wanted));
    if (e.kind() != Kind::Min && e.kind() != Kind::Max) return {};
    const Congruence a = congruence(e.operands()[0], wanted);
    const Congruence b = congruence(e.operands()[1], wanted);
    return {guards_.alignment(a.remainder - b.remainder, std::min(a.modulus, b.modulus)), a.remainder};
  }

  const LaneAccess& access_;
  int64_t width_;
  Guards& guards_;
  Expr member_;
  Substitution in_groups_;
  Memo<std::optional<int64_t>> steps_;
  Memo<Congruence> congruences_;
};

}  // namespace

Obstacle obstacle_to(const LaneAccess& access, int64_t width, Guards& guards) {
  return width == 1 ? Obstacle::None : Projector(access, width, guards).obstacle();
}

int widest_safe(const LaneAccess& access, int max_bytes, Guards& guards) {
  if (!depends_on(access.offset, access.lane)) return 1;
  int64_t width = std::min<int64_t>(access.lane.extent().offset(), max_bytes / access.element_bytes);
  while (obstacle_to(access, width, guards) != Obstacle::None) width /= 2;
  return static_cast<int>(width);
}

}  // namespace meshfuse::vectorize
