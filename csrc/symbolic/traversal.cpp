#include <algorithm>
#include <unordered_set>

#include "symbolic/expr_node.h"
#include "symbolic/integer.h"
#include "symbolic/linearize.h"

namespace meshfuse {
namespace {

using Kind = Expr::Kind;

std::uint64_t symbol_bits(const Expr& e) { return e.constant() ? 0 : ExprNode::of(e)->symbol_bits; }

struct Substituter {
  const Substitution& replacements;
  std::uint64_t replaced_bits = 0;
  Substitution done;

  Expr visit(const Expr& e) {
    if ((symbol_bits(e) & replaced_bits) == 0) return e;
    if (const auto found = replacements.find(e); found != replacements.end()) return found->second;
    if (e.kind() == Kind::Symbol) return e;
    if (const auto found = done.find(e); found != done.end()) return found->second;
    std::vector<Expr> operands;
    for (const Expr& operand : e.operands()) operands.push_back(visit(operand));
    return done[e] = std::ranges::equal(operands, e.operands()) ? e : with_operands(e, operands);
  }
};

void collect_symbols(const Expr& e, std::unordered_set<Expr>& seen, std::vector<Expr>& symbols) {
  if (e.constant() || !seen.insert(e).second) return;
  if (e.kind() == Kind::Symbol) symbols.push_back(e);
  for (const Expr& operand : e.operands()) collect_symbols(operand, seen, symbols);
}

}  // namespace

Expr with_operands(const Expr& e, std::span<const Expr> operands) {
  switch (e.kind()) {
    case Kind::Sum: {
      std::vector<Term> terms = e.terms();
      for (size_t i = 0; i < terms.size(); ++i) terms[i].monomial = operands[i];
      return sum(std::move(terms), e.offset());
    }
    case Kind::Product: return product(operands);
    case Kind::Div: return recombine(operands[0]) / operands[1];
    case Kind::Mod: return recombine(operands[0]) % operands[1];
    case Kind::Min: return min(operands[0], operands[1]);
    case Kind::Max: return max(operands[0], operands[1]);
    case Kind::NonNegative: return le(0, recombine(operands[0]));
    case Kind::Zero: return eq(operands[0], 0);
    default: return e;
  }
}

Expr substitute(const Expr& e, const Substitution& replacements) {
  if (e.constant()) return e;
  Substituter substituter{replacements};
  for (const auto& [from, to] : replacements) substituter.replaced_bits |= symbol_bits(from);
  return substituter.visit(e);
}

int64_t evaluate(const Expr& e, const Bindings& bindings) {
  const ExprNode* node = ExprNode::of(e);
  if (node == nullptr) return e.offset();
  if (node->kind == Kind::Symbol) {
    const auto found = bindings.find(e);
    if (found == bindings.end()) internal_error("the symbol {} has no value", node->name);
    return found->second;
  }
  if (node->kind == Kind::Sum) {
    int64_t total = node->offset;
    for (size_t i = 0; i < node->operands.size(); ++i) {
      total =
          checked_add(total, checked_multiply(node->coefficients[i], evaluate(node->operands[i], bindings)));
    }
    return total;
  }
  int64_t result = evaluate(node->operands.front(), bindings);
  if (node->operands.size() == 1) return apply(node->kind, result, 0);
  for (const Expr& operand : e.operands().subspan(1))
    result = apply(node->kind, result, evaluate(operand, bindings));
  return result;
}

std::vector<Expr> symbols_of(const Expr& e) {
  std::unordered_set<Expr> seen;
  std::vector<Expr> symbols;
  collect_symbols(e, seen, symbols);
  return symbols;
}

bool depends_on(const Expr& e, const Expr& symbol) {
  if ((symbol_bits(e) & symbol_bits(symbol)) == 0) return false;
  return e == symbol ||
         std::ranges::any_of(e.operands(), [&](const Expr& operand) { return depends_on(operand, symbol); });
}

}  // namespace meshfuse
