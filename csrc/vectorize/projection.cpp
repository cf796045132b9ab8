// Projects a run of lanes through an access's index.
//
// By the time an offset arrives here, every transform and op between the loops and the allocation has
// become arithmetic: a merge or reshape is a quotient and remainder, a slice an addition, a pad or cat a
// comparison. Pairs that undo each other (adjacent dims in order, permutes that cancel, a slice start and
// a pointer offset) have already cancelled. What is left decides: a run survives `x / 5` or `x % 5` only
// in groups that cannot straddle a multiple of 5, which is to say up to the gcd.
#include "vectorize/projection.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/integers.h"
#include "symbolic/linearize.h"
#include "symbolic/memo.h"

namespace meshfuse::vectorize {
namespace {

using Kind = Expr::Kind;

/// A value is `remainder` plus some multiple of `modulus`, a power of two.
struct Congruence {
  int64_t modulus = 1;
  Expr remainder;
  Expr weakest;  ///< the coefficient of the term that keeps the modulus down
};

using Cause = Finding::Cause;

int64_t at_origin(const Expr& e, const Guards& guards) {
  Bindings origin;
  for (const Expr& symbol : symbols_of(e)) origin[symbol] = symbol.is_uniform() ? guards.hint(symbol) : 0;
  return evaluate(e, origin);
}

/// Follows a variable through an expression, and finds how much that grows with each step of it.
class StepFinder {
 public:
  /// Is told of each part that is a line only in pieces, with the step of its first operand. Returns whether
  /// to go on as if the variable stayed within one piece.
  using Hindrance = std::function<bool(const Expr& part, int64_t step)>;

  StepFinder(Expr variable, const Guards& guards, Hindrance gets_past)
      : variable_(std::move(variable)), guards_(guards), gets_past_(std::move(gets_past)) {}

  std::optional<int64_t> step(const Expr& e) {
    if (e.is_uniform()) return 0;
    if (e.kind() == Kind::Symbol) return e == variable_ ? 1 : 0;
    return steps_.of(e, [&] { return compound_step(e); });
  }

 private:
  std::optional<int64_t> compound_step(const Expr& e) {
    std::vector<int64_t> steps;
    for (const Expr& operand : e.operands()) {
      const auto one = step(operand);
      if (!one) return std::nullopt;
      steps.push_back(*one);
    }
    if (std::ranges::count(steps, 0) == std::ssize(steps)) return 0;
    const bool is_extremum = e.kind() == Kind::Min || e.kind() == Kind::Max;
    if (is_extremum && steps[0] == steps[1]) return steps[0];
    if (e.kind() != Kind::Sum && !gets_past_(e, steps.size() == 1 || steps[1] == 0 ? steps[0] : 0))
      return std::nullopt;

    int64_t total = 0;
    for (size_t i = 0; i < steps.size(); ++i) total += steps[i] == 0 ? 0 : steps[i] * weight_of(e, i);
    return total;
  }

  /// How much `e` grows with one of its operands, within one piece.
  int64_t weight_of(const Expr& e, size_t operand) const {
    if (e.kind() == Kind::Sum) return e.terms()[operand].coefficient;
    if (e.kind() == Kind::Mod) return operand == 0 ? 1 : 0;
    if (e.kind() != Kind::Product) return 0;
    int64_t weight = 1;
    for (size_t i = 0; i < e.operands().size(); ++i)
      weight *= i == operand ? 1 : at_origin(e.operands()[i], guards_);
    return weight;
  }

  Expr variable_;
  const Guards& guards_;
  Hindrance gets_past_;
  Memo<std::optional<int64_t>> steps_;
};

bool is_division(const Expr& e) { return e.kind() == Kind::Div || e.kind() == Kind::Mod; }

/// After how many steps a value has moved on by a multiple of `distance`.
int64_t steps_to_cover(int64_t distance, int64_t step) {
  return std::abs(distance) / std::gcd(distance, step);
}

class Projector {
 public:
  /// It stops at the first obstacle unless `finds_all`.
  Projector(const LaneAccess& access, int64_t width, Guards& guards, bool finds_all)
      : access_(access),
        width_(width),
        guards_(guards),
        finds_all_(finds_all),
        member_(Expr::variable("member", width)) {
    const int64_t groups = access.lane.extent().value() / width;
    const Expr group = groups == 1 ? Expr(0) : Expr::variable("group", groups);
    in_groups_ = {{access.lane, group * width + member_}};
  }

  std::vector<Finding> findings() && {
    const Expr offset = substitute(access_.offset, in_groups_);
    if (access_.gathers_by_lane) return {{Cause::Gather}};
    const auto step = step_of(offset, std::nullopt);
    if (step && step != 1) return {{Cause::Step, *step}};
    if (goes_on()) check_alignment(offset);
    if (finds_all_) step_of(substitute(access_.mask, in_groups_), Cause::Boundary);
    if (finds_all_ ? !has(Cause::Boundary) : goes_on())
      step_of(substitute(access_.predicate, in_groups_), Cause::Remainder);
    return std::move(findings_);
  }

 private:
  bool goes_on() const { return finds_all_ || findings_.empty(); }
  bool has(Cause cause) const { return std::ranges::count(findings_, cause, &Finding::cause) > 0; }
  /// Returns whether to go on.
  bool note(Finding finding) {
    if (std::ranges::count(findings_, finding) == 0) findings_.push_back(finding);
    return finds_all_;
  }

  Expr at_first_member(const Expr& e) const { return substitute(e, {{member_, 0}}); }

  /// Whatever hinders a condition is put down to `of_condition`.
  std::optional<int64_t> step_of(const Expr& e, std::optional<Cause> of_condition) {
    const auto gets_past = [&](const Expr& part, int64_t step) {
      const bool has_pieces = step != 0 && (is_division(part) || part.kind() == Kind::NonNegative);
      const Expr divisor = is_division(part) ? part.operands()[1] : 0;
      const int64_t window = power_of_two_above(std::abs(step) * width_);
      const bool breaks_at_vectors = has_pieces && is_multiple(divisor, window);
      if (breaks_at_vectors && stays_within(part.operands()[0], step, window)) return true;
      if (of_condition) return note({*of_condition});
      if (!has_pieces || divisor == 0) return note({Cause::Irregular});
      return note({breaks_at_vectors ? Cause::Phase : Cause::Period,
                   steps_to_cover(at_origin(divisor, guards_), step)});
    };
    return StepFinder(member_, guards_, gets_past).step(e);
  }

  bool is_multiple(const Expr& e, int64_t window) {
    const Congruence found = congruence(e, window);
    return found.modulus == window && guards_.holds(eq(found.remainder % window, 0));
  }

  /// Whether no group of `e` straddles a multiple of `window`.
  bool stays_within(const Expr& e, int64_t step, int64_t window) {
    const Congruence first = congruence(at_first_member(e), window);
    const Expr last = first.remainder % window + step * (width_ - 1);
    return first.modulus == window && guards_.holds(both(le(0, last), lt(last, window)));
  }

  void check_alignment(const Expr& offset) {
    const int64_t bytes = width_ * access_.element_bytes;
    const Congruence start =
        congruence(access_.address + at_first_member(offset) * access_.element_bytes, bytes);
    if (start.modulus < bytes &&
        !note({Cause::OuterStride, at_origin(start.weakest, guards_) / access_.element_bytes}))
      return;
    if (!guards_.holds(eq(start.remainder % bytes, 0)))
      note({Cause::Start, guards_.hint(start.remainder % bytes)});
  }

  Congruence congruence(const Expr& e, int64_t wanted) {
    const VariableTerms terms = collect_by_variables(e);
    Congruence total{wanted, terms.uniform};
    for (const VariableTerms::Part& term : terms.parts) {
      const int64_t given = guards_.alignment(term.coefficient, wanted);
      if (given == wanted) continue;
      const Congruence part = congruences_.of(
          term.variables, wanted / given, [&] { return factor_congruence(term.variables, wanted / given); });
      total.remainder = total.remainder + term.coefficient * part.remainder;
      if (given * part.modulus >= total.modulus) continue;
      total.modulus = given * part.modulus;
      total.weakest = term.coefficient;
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
  bool finds_all_;
  Expr member_;
  Substitution in_groups_;
  Memo<Congruence> congruences_;
  std::vector<Finding> findings_;
};

}  // namespace

LaneAccess in_memory_order(LaneAccess access, const Guards& guards) {
  if (access.lane.constant() || access.gathers_by_lane) return access;
  const auto past_all = [](const Expr&, int64_t) { return true; };
  if (StepFinder(access.lane, guards, past_all).step(access.offset) != -1) return access;
  const Substitution mirrored{{access.lane, access.lane.extent() - 1 - access.lane}};
  for (Expr* e : {&access.offset, &access.predicate, &access.mask}) *e = substitute(*e, mirrored);
  access.is_reversed = true;
  return access;
}

Obstacle obstacle_to(const LaneAccess& access, int64_t width, Guards& guards) {
  if (width == 1) return Obstacle::None;
  const std::vector<Finding> findings = Projector(access, width, guards, false).findings();
  if (findings.empty()) return Obstacle::None;
  const Cause cause = findings.front().cause;
  return cause >= Cause::OuterStride ? Obstacle::Misaligned
         : cause >= Cause::Boundary  ? Obstacle::Predicate
                                     : Obstacle::NotAdjacent;
}

std::vector<Finding> findings_against(const LaneAccess& access, int64_t width, const Guards& guards) {
  Guards scratch = guards.scratch();
  return Projector(access, width, scratch, true).findings();
}

int64_t run_length(const LaneAccess& access, const Guards& guards) {
  if (access.lane.constant() || access.gathers_by_lane) return 1;
  int64_t run = guards.hint(access.lane.extent());
  StepFinder finder(access.lane, guards, [&](const Expr& part, int64_t step) {
    if (step == 0) return true;
    const int64_t first = at_origin(part.operands()[0], guards);
    if (part.kind() == Kind::NonNegative)
      run = std::gcd(run, steps_to_cover(step > 0 ? first : first + 1, step));
    if (is_division(part))
      run = std::gcd(run, std::gcd(steps_to_cover(first, step),
                                   steps_to_cover(at_origin(part.operands()[1], guards), step)));
    return true;
  });
  finder.step(access.mask);
  return finder.step(access.offset) == 1 ? std::max<int64_t>(run, 1) : 1;
}

int widest_safe(const LaneAccess& access, int max_bytes, Guards& guards) {
  if (!depends_on(access.offset, access.lane)) return 1;
  int64_t width = std::gcd<int64_t>(access.lane.extent().value(), max_bytes / access.element_bytes);
  while (obstacle_to(access, width, guards) != Obstacle::None) width /= 2;
  return static_cast<int>(width);
}

}  // namespace meshfuse::vectorize
