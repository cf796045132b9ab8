#include "symbolic/printer.h"

#include <fmt/core.h>

#include <algorithm>

namespace meshfuse {

using Kind = Expr::Kind;

std::optional<std::string> ExprPrinter::spelling(const Expr& e) const {
  if (e.constant()) return std::to_string(e.offset());
  if (e.kind() == Kind::Symbol) return e.name();
  return std::nullopt;
}

std::string ExprPrinter::print(const Expr& e, Binding needed) const {
  if (auto text = spelling(e)) return *text;
  const Text whole = compound(e);
  return whole.binding < needed ? "(" + whole.text + ")" : whole.text;
}

/// The terms of `e` with this sign, without it, plus `offset`.
std::string ExprPrinter::side(const Expr& e, int sign, int64_t offset) const {
  std::vector<Term> terms = e.terms();
  std::ranges::stable_sort(terms, std::greater(),
                           [](const Term& term) { return std::abs(term.coefficient); });
  std::string text;
  for (const Term& term : terms) {
    const int64_t coefficient = term.coefficient * sign;
    if (coefficient < 0) continue;
    if (!text.empty()) text += " + ";
    text += print(term.monomial, Binding::Multiplicative);
    if (coefficient != 1) text += " * " + print(coefficient);
  }
  if (text.empty()) return print(offset);
  return offset == 0 ? text : fmt::format("{} {} {}", text, offset < 0 ? '-' : '+', print(std::abs(offset)));
}

ExprPrinter::Text ExprPrinter::compound(const Expr& e) const {
  const Expr& a = e.operands().front();
  const Expr& b = e.operands().back();
  switch (e.kind()) {
    case Kind::Sum: {
      std::string text = side(e, 1, e.offset());
      for (const Term& term : e.terms()) {
        if (term.coefficient < 0)
          text += " - " + print(term.monomial * -term.coefficient, Binding::Multiplicative);
      }
      const bool one_product =
          e.operands().size() == 1 && e.offset() == 0 && e.terms().front().coefficient > 0;
      return {text, one_product ? Binding::Multiplicative : Binding::Additive};
    }
    case Kind::Product: {
      std::string text;
      for (const Expr& factor : e.operands())
        text += (text.empty() ? "" : " * ") + print(factor, Binding::Tightest);
      return {text, Binding::Multiplicative};
    }
    case Kind::Div:
    case Kind::Mod:
      return {fmt::format("{} {} {}", print(a, Binding::Multiplicative), e.kind() == Kind::Div ? '/' : '%',
                          print(b, Binding::Tightest)),
              Binding::Multiplicative};
    case Kind::NonNegative: {
      const bool bounded_above =
          std::ranges::any_of(a.terms(), [](const Term& term) { return term.coefficient < 0; });
      if (bounded_above) return {side(a, -1, 0) + " < " + side(a, 1, a.offset() + 1), Binding::Comparison};
      return {side(a, 1, 0) + " >= " + print(-a.offset()), Binding::Comparison};
    }
    case Kind::Zero: return {side(a, 1, 0) + " == " + side(a, -1, -a.offset()), Binding::Comparison};
    default: break;
  }
  if (!a.is_condition() || !b.is_condition()) {
    return {fmt::format("{}({}, {})", extremum_function(e.kind()), print(a), print(b)), Binding::Tightest};
  }
  if (e.kind() == Kind::Min) return {print(a, Binding::And) + " && " + print(b, Binding::And), Binding::And};
  return {print(a, Binding::Comparison) + " || " + print(b, Binding::Comparison), Binding::Or};
}

std::string to_string(const Expr& e) { return ExprPrinter().print(e); }

}  // namespace meshfuse
