// Moves all arithmetic on sizes alone to the host, so that the kernel gets each result as one argument:
//
//   x[row * (2 * n + 6) + column]   becomes   x[row * size0 + column], and the host passes 2 * n + 6
//
// It also bounds every value that an index passes through. If all those bounds fit 32 bits in the call at
// hand, indices get 32 bits, and the plan holds for as long as they do.
#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "lower/passes.h"
#include "symbolic/linearize.h"

namespace meshfuse::lower {
namespace {

using Kind = Expr::Kind;

/// Bounds every value that computing an index passes through.
class IndexBounds {
 public:
  void require(const Expr& e) {
    const Expr largest = magnitude(e);
    if (seen_.insert(largest).second) bounds_.push_back(largest);
  }
  bool fit_32_bits(Guards& guards) const {
    return std::ranges::all_of(bounds_, [&](const Expr& bound) {
      return guards.holds(lt(bound, std::numeric_limits<std::int32_t>::max()));
    });
  }

 private:
  /// A uniform expression that is at least |e|.
  Expr magnitude(const Expr& e) {
    if (e.is_uniform()) return e.range().min >= 0 ? e : max(e, -e);
    if (const auto known = magnitudes_.find(e); known != magnitudes_.end()) return known->second;
    return magnitudes_[e] = compound_magnitude(e);
  }

  Expr compound_magnitude(const Expr& e) {
    if (e.kind() == Kind::Symbol) return e.extent() - 1;
    const VariableTerms terms = collect_by_variables(e);
    if (terms.parts.empty() || terms.parts.front().variables != e) {
      Expr total = magnitude(terms.uniform);
      for (const auto& [coefficient, variables] : terms.parts) {
        require(coefficient);
        total = total + magnitude(coefficient) * magnitude(variables);
      }
      return total;
    }
    for (const Expr& operand : e.operands()) require(operand);
    const Expr first = magnitude(e.operands().front());
    const Expr& second = e.operands().back();
    switch (e.kind()) {
      case Kind::Product: {
        Expr total = 1;
        for (const Expr& factor : e.operands()) total = total * magnitude(factor);
        return total;
      }
      case Kind::Div: return second.is_uniform() ? first / second + 1 : first;
      case Kind::Mod: return magnitude(second);
      case Kind::Min:
      case Kind::Max: return e.is_condition() ? 1 : max(first, magnitude(second));
      default: return 1;
    }
  }

  Substitution magnitudes_;
  std::unordered_set<Expr> seen_;
  std::vector<Expr> bounds_;
};

class SizeBinder {
 public:
  explicit SizeBinder(Kernel& kernel) : kernel_(kernel) {}

  Expr bind(const Expr& e) {
    if (e.is_uniform()) return argument(e);
    if (e.kind() == Kind::Symbol) return e;
    if (const auto known = bound_.find(e); known != bound_.end()) return known->second;
    const VariableTerms terms = collect_by_variables(e);
    if (terms.parts.size() == 1 && terms.parts.front().variables == e) {
      std::vector<Expr> operands(e.operands().size());
      std::ranges::transform(e.operands(), operands.begin(),
                             [&](const Expr& operand) { return bind(operand); });
      return bound_[e] = with_operands(e, operands);
    }
    Expr total = argument(terms.uniform);
    for (const auto& [coefficient, variables] : terms.parts)
      total = total + argument(coefficient) * bind(variables);
    return bound_[e] = total;
  }

 private:
  /// One argument for a uniform expression; a small constant or a sign stays in the text.
  Expr argument(const Expr& e) {
    if (e.constant()) return e;
    if (const auto known = bound_.find(e); known != bound_.end()) return known->second;
    if (e.offset() == -1) return argument(e + 1) - 1;
    if (e.range().max <= 0) return -argument(-e);
    const Expr symbol = Expr::parameter(fmt::format("size{}", kernel_.size_arguments.size()), e.range());
    kernel_.size_arguments.emplace_back(symbol, e);
    return bound_[e] = symbol;
  }

  Kernel& kernel_;
  Substitution bound_;
};

}  // namespace

Kernel bind_sizes(Kernel kernel, Guards& guards) {
  IndexBounds bounds;
  SizeBinder binder(kernel);
  walk(kernel.body, [&](Statement& statement) {
    for (const Expr& index : statement.computed_indices()) bounds.require(index);
    for (Expr* index : statement.indices()) *index = binder.bind(*index);
  });
  for (const auto& [symbol, value] : kernel.size_arguments) bounds.require(value);
  kernel.index_type = bounds.fit_32_bits(guards) ? DType::I32 : DType::I64;
  return kernel;
}

}  // namespace meshfuse::lower
