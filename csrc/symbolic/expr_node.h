#pragma once

#include "symbolic/expr.h"

// How expressions are stored. Only the simplifier in this folder includes it.
namespace meshfuse {

struct ExprNode {
  Expr::Kind kind = Expr::Kind::Symbol;
  std::vector<Expr> operands;
  std::vector<int64_t> coefficients;  ///< of a sum's operands
  int64_t offset = 0;
  std::string name;
  Expr extent;
  Interval range;
  bool uniform = true;
  size_t hash = 0;
  std::uint64_t serial = 0;
  std::uint8_t tree_size = 1;     ///< its nodes if none were shared, up to 255
  std::uint64_t symbol_bits = 0;  ///< a Bloom filter of the symbols inside

  /// The node of exactly this form, or a constant if its range leaves one value.
  static Expr intern(Expr::Kind kind, std::vector<Expr> operands, std::vector<int64_t> coefficients = {},
                     int64_t offset = 0);
  static Expr make_symbol(std::string name, Interval range, bool uniform, const Expr& extent);
  /// Null for a constant.
  static const ExprNode* of(const Expr& e) { return e.node_.get(); }
};

/// The canonical order of operands.
bool precedes(const Expr& a, const Expr& b);

/// The factors of a monomial: none for the constant 1.
std::vector<Expr> factors_of(const Expr& monomial);

/// Writes `e` as `unit * whole + rest`, where `unit` is one term and `whole` takes every term it divides.
struct Division {
  Expr whole, rest;
};
Division divide_terms(const Expr& e, const Term& unit);

/// The same, but only if `rest` can be brought into [0, unit).
std::optional<Division> divide_with_small_rest(const Expr& e, const Term& unit);

}  // namespace meshfuse
