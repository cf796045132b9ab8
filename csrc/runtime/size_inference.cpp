#include "runtime/size_inference.h"

#include <algorithm>
#include <unordered_set>

#include "runtime/rank_position.h"
#include "support/check.h"

namespace meshfuse {
namespace {

constexpr int64_t kUnknownSize = -1;

bool is_whole_dim(const ir::Tensor& tensor, int dim) {
  if (!tensor.sharding || !tensor.sharding->mesh) return true;
  const ir::Sharding& sharding = *tensor.sharding;
  return std::ranges::all_of(sharding.dims[dim],
                             [&](const ir::Cut& cut) { return sharding.mesh->axes[cut.axis].size == 1; });
}

}  // namespace

SizeInference::SizeInference(const Program& program, int rank) : program_(program), rank_(rank) {
  const ir::Graph& graph = program.graph();
  const RankPosition position(graph, rank);
  std::unordered_set<Expr> seen;
  for (size_t input = 0; input < graph.inputs.size(); ++input) {
    const ir::Tensor& tensor = graph[graph.inputs[input].tensor];
    for (int dim = 0; position.holds(tensor) && dim < tensor.rank(); ++dim) {
      if (!is_whole_dim(tensor, dim) || !seen.insert(tensor.shape[dim]).second) continue;
      add_equation(tensor.shape[dim], program.inputs()[input].extent_index(dim));
    }
  }
  for (const ir::Requirement& requirement : graph.requirements) {
    if (requirement.condition.kind() == Expr::Kind::Zero)
      add_equation(requirement.condition.operands()[0], {});
  }
}

void SizeInference::add_equation(const Expr& sum, std::optional<int> extent) {
  if (sum.constant()) return;
  Equation equation{sum.offset()};
  for (const Term& term : sum.terms()) {
    const auto dim = std::ranges::find(program_.dims(), term.monomial);
    if (dim == program_.dims().end()) return;
    equation.terms.emplace_back(dim - program_.dims().begin(), term.coefficient);
  }
  if (extent) equation.terms.emplace_back(*extent, -1);
  equations_.push_back(std::move(equation));
}

// An equation with no whole, nonnegative solution gets the nearest, and fails later with a better
// message: as a local shape that does not match, or as a requirement.
void SizeInference::solve(std::span<int64_t> values) const {
  for (bool progress = true; progress;) {
    progress = false;
    for (const Equation& equation : equations_) {
      const auto is_unknown = [&](const auto& term) { return values[term.first] == kUnknownSize; };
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

void SizeInference::run(const SizeValues& given, Signature& signature) const {
  const auto& dims = program_.graph().dims;
  const std::span<int64_t> values = signature.values;
  std::fill_n(values.begin(), dims.size(), kUnknownSize);
  for (const auto& [name, value] : given) {
    const auto dim = std::ranges::find(dims, name, &ir::DimDeclaration::name);
    if (dim == dims.end()) fail("the program has no dim named '{}'", name);
    if (value < 0) fail("size '{}' must not be negative, but is {}", name, value);
    values[dim - dims.begin()] = value;
  }
  if (given.size() == dims.size()) return;

  solve(values);
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (values[dim] != kUnknownSize || !dims[dim].default_value) continue;
    values[dim] = *dims[dim].default_value;
    solve(values);
  }
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (values[dim] != kUnknownSize) continue;
    fail("size '{}' must be given in RunOptions::sizes: no input on rank {} has it as an unsharded dim",
         dims[dim].name, rank_);
  }
}

}  // namespace meshfuse
