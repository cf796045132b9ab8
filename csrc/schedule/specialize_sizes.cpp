#include "schedule/simplify.h"

namespace meshfuse {
namespace {

/// What a requirement `difference == 0` leaves no choice about.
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
  if (known.empty()) return graph;
  for (ir::Tensor& tensor : graph.tensors) {
    for (Expr& extent : tensor.shape) extent = substitute(extent, known);
    if (auto* slice = std::get_if<ir::Slice>(&tensor.op)) slice->start = substitute(slice->start, known);
  }
  return graph;
}

}  // namespace meshfuse
