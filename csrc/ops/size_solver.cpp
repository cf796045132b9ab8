#include "ops/size_solver.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse {

SizeSolver::SizeSolver(const ir::Graph& graph) : dims_(graph.dims) {
  for (const ir::Requirement& requirement : graph.requirements) {
    if (requirement.condition.kind() != Expr::Kind::Zero) continue;
    if (auto equation = equation_of(requirement.condition.operands()[0]))
      equations_.push_back(std::move(*equation));
  }
}

void SizeSolver::add_observation(const Expr& size, int position) {
  std::optional<Equation> equation = equation_of(size);
  if (!equation) return;
  equation->terms.emplace_back(position, -1);
  equations_.insert(equations_.begin() + observation_count_++, std::move(*equation));
}

std::optional<SizeSolver::Equation> SizeSolver::equation_of(const Expr& sum) const {
  if (sum.constant()) return std::nullopt;
  Equation equation{sum.offset()};
  for (const Term& term : sum.terms()) {
    const auto dim = std::ranges::find(dims_, term.monomial, &ir::DimDeclaration::symbol);
    if (dim == dims_.end()) return std::nullopt;
    equation.terms.emplace_back(dim - dims_.begin(), term.coefficient);
  }
  return equation;
}

// An equation with no whole, nonnegative solution gets the nearest, and fails later with a better
// message: as a local shape that does not match, or as a requirement.
void SizeSolver::propagate(std::span<int64_t> values) const {
  for (bool progress = true; progress;) {
    progress = false;
    for (const Equation& equation : equations_) {
      const auto is_unknown = [&](const auto& term) { return values[term.first] == kUnknown; };
      if (std::ranges::count_if(equation.terms, is_unknown) != 1) continue;
      __int128 known = equation.offset;
      for (const auto& term : equation.terms) {
        if (!is_unknown(term)) known += static_cast<__int128>(term.second) * values[term.first];
      }
      const auto [index, coefficient] = *std::ranges::find_if(equation.terms, is_unknown);
      values[index] = std::max<int64_t>(static_cast<int64_t>(-known / coefficient), 0);
      progress = true;
    }
  }
}

void SizeSolver::solve(const SizeValues& given, std::span<int64_t> values) const {
  std::fill_n(values.begin(), dims_.size(), kUnknown);
  for (const auto& [name, value] : given) {
    const auto dim = std::ranges::find(dims_, name, &ir::DimDeclaration::name);
    if (dim == dims_.end()) fail("the program has no dim named '{}'", name);
    if (value < 0) fail("size '{}' must not be negative, but is {}", name, value);
    values[dim - dims_.begin()] = value;
  }
  if (given.size() == dims_.size()) return;

  propagate(values);
  for (size_t dim = 0; dim < dims_.size(); ++dim) {
    const std::optional<int64_t>& fallback = dims_[dim].default_value;
    if (values[dim] != kUnknown || !fallback) continue;
    values[dim] = *fallback;
    propagate(values);
  }
}

}  // namespace meshfuse
