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

void collect_parts(const Expr& e, std::unordered_set<Expr>& seen, std::vector<Expr>& parts) {
  if (e.constant() || !seen.insert(e).second) return;
  parts.push_back(e);
  for (const Expr& operand : e.operands()) collect_parts(operand, seen, parts);
}

/// Whether walking `e` a second time would cost more than remembering the first.
bool is_worth_remembering(const Expr& e) { return ExprNode::of(e)->tree_size > 32; }

struct Evaluator {
  const Bindings& bindings;
  Bindings done;

  int64_t visit(const Expr& e) {
    if (e.constant()) return e.offset();
    if (!is_worth_remembering(e)) return compute(*ExprNode::of(e), e);
    if (const auto found = done.find(e); found != done.end()) return found->second;
    const int64_t value = compute(*ExprNode::of(e), e);
    return done[e] = value;
  }

  int64_t compute(const ExprNode& node, const Expr& e) {
    if (node.kind == Kind::Symbol) {
      const auto found = bindings.find(e);
      if (found == bindings.end()) internal_error("the symbol {} has no value", node.name);
      return found->second;
    }
    if (node.kind == Kind::Sum) {
      int64_t total = node.offset;
      for (size_t i = 0; i < node.operands.size(); ++i)
        total = checked_add(total, checked_multiply(node.coefficients[i], visit(node.operands[i])));
      return total;
    }
    int64_t result = visit(node.operands.front());
    if (node.operands.size() == 1) return apply(node.kind, result, 0);
    for (const Expr& operand : e.operands().subspan(1)) result = apply(node.kind, result, visit(operand));
    return result;
  }
};

bool reaches(const Expr& e, const Expr& symbol, std::unordered_set<Expr>& searched) {
  if ((symbol_bits(e) & symbol_bits(symbol)) == 0) return false;
  if (is_worth_remembering(e) && !searched.insert(e).second) return false;
  return e == symbol || std::ranges::any_of(e.operands(), [&](const Expr& operand) {
           return reaches(operand, symbol, searched);
         });
}

}  // namespace

Expr with_operands(const Expr& e, std::span<const Expr> operands) {
  switch (e.kind()) {
    case Kind::Sum: {
      std::vector<Term> terms = e.terms();
      for (size_t i = 0; i < terms.size(); ++i) terms[i].monomial = operands[i];
      return sum(terms, e.offset());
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

int64_t evaluate(const Expr& e, const Bindings& bindings) { return Evaluator{bindings}.visit(e); }

std::vector<Expr> parts_of(const Expr& e) {
  std::unordered_set<Expr> seen;
  std::vector<Expr> parts;
  collect_parts(e, seen, parts);
  return parts;
}

std::vector<Expr> symbols_of(const Expr& e) {
  std::vector<Expr> symbols = parts_of(e);
  std::erase_if(symbols, [](const Expr& part) { return part.kind() != Kind::Symbol; });
  return symbols;
}

bool depends_on(const Expr& e, const Expr& symbol) {
  std::unordered_set<Expr> searched;
  return reaches(e, symbol, searched);
}

}  // namespace meshfuse
