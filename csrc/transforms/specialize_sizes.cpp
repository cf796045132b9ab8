#include <algorithm>
#include <numeric>

#include "layout/cuts.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

/// Adds to `known` the value of one dim that the requirement `difference == 0` fixes: 2 * n == 8 gives n = 4,
/// and n == m gives one as the other.
void add_forced(const Expr& difference, Guards& guards, Substitution& known) {
  const std::vector<Expr> symbols = symbols_of(difference);
  const auto learn = [&](const Expr& symbol, const Expr& value) {
    const Substitution one{{symbol, value}};
    if (substitute(difference, one) != 0 || !guards.holds(eq(symbol, value))) return false;
    for (auto& [other, replacement] : known) replacement = substitute(replacement, one);
    known[symbol] = value;
    return true;
  };
  for (const Expr& symbol : symbols) {
    if (guards.hint(symbol) != 0 && learn(symbol, guards.hint(symbol))) return;
  }
  for (const Expr& symbol : symbols) {
    // n == m, or hidden == 64 * heads.
    for (const Expr& value : {symbol - difference, symbol + difference}) {
      if (!depends_on(value, symbol) && value.range().min >= 0 && learn(symbol, value)) return;
    }
  }
}

/// Writes a dim that its devices share evenly as a multiple of their number. A reshape that merges it
/// then has local extents that are visibly the products of its operand's.
Substitution even_shares(const ir::Graph& graph, Guards& guards) {
  std::unordered_map<Expr, int64_t> divisors;
  for (const ir::Tensor& tensor : graph.tensors) {
    for (int d = 0; tensor.sharding && d < tensor.rank(); ++d) {
      if (tensor.shape[d].kind() != Expr::Kind::Symbol) continue;
      const int64_t devices = layout::part_count(tensor.sharding->mesh.get(), tensor.sharding->dims[d]);
      if (devices == 1 || !guards.holds(eq(tensor.shape[d] % devices, 0))) continue;
      int64_t& divisor = divisors.try_emplace(tensor.shape[d], 1).first->second;
      divisor = std::lcm(divisor, devices);
    }
  }
  Substitution shares;
  for (const auto& [dim, divisor] : divisors) shares[dim] = dim / divisor * divisor;
  return shares;
}

bool merges_symbolic_dims(const ir::Tensor& tensor) {
  return std::ranges::any_of(tensor.shape, [](const Expr& extent) {
    return !extent.constant() && extent.kind() != Expr::Kind::Symbol;
  });
}

void replace_sizes(ir::Graph& graph, const Substitution& replacements) {
  for (ir::Tensor& tensor : graph.tensors) {
    for (Expr& extent : tensor.shape) extent = substitute(extent, replacements);
    if (auto* slice = std::get_if<ir::Slice>(&tensor.op))
      slice->start = substitute(slice->start, replacements);
  }
}

}  // namespace

ir::Graph specialize_sizes(ir::Graph graph, Guards& guards) {
  Substitution known;
  for (const ir::DimDeclaration& dim : graph.dims) {
    if (guards.call().contains(dim.symbol) && guards.holds(eq(dim.symbol, 1))) known[dim.symbol] = 1;
  }
  for (const ir::Requirement& requirement : graph.requirements) {
    const Expr condition = substitute(requirement.condition, known);
    if (condition.kind() == Expr::Kind::Zero) add_forced(condition.operands()[0], guards, known);
  }
  replace_sizes(graph, known);
  if (std::ranges::any_of(graph.tensors, merges_symbolic_dims))
    replace_sizes(graph, even_shares(graph, guards));
  return graph;
}

}  // namespace meshfuse::transforms
