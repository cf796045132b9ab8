#pragma once

#include <string>

#include "symbolic/expr.h"

namespace meshfuse {

/// Writes expressions in C syntax, with few parentheses.
class ExprPrinter {
 public:
  virtual ~ExprPrinter() = default;
  std::string print(const Expr& e) const { return print(e, Binding::Loosest); }

 protected:
  enum class Binding : std::uint8_t { Loosest, Or, And, Comparison, Additive, Multiplicative, Tightest };
  /// Text that stands for all of `e` and needs no parentheses, such as a name or a call.
  virtual std::optional<std::string> spelling(const Expr& e) const;
  virtual std::string extremum_function(Expr::Kind kind) const {
    return kind == Expr::Kind::Min ? "min" : "max";
  }
  /// For a place that needs an operator binding at least as tightly as `needed`.
  std::string print(const Expr& e, Binding needed) const;

 private:
  struct Text {
    std::string text;
    Binding binding;
  };
  Text compound(const Expr& e) const;
  std::string side(const Expr& e, int sign, int64_t offset) const;
};

}  // namespace meshfuse
