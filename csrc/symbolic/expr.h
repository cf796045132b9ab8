#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace meshfuse {

using std::int64_t;

/// An inclusive range, whose ends saturate at +-kUnbounded.
struct Interval {
  static constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();
  int64_t min = -kUnbounded;
  int64_t max = kUnbounded;
};

struct Term;
struct ExprNode;

/// An immutable integer expression in polynomial normal form. Expressions are interned, so `==`
/// asks whether two are the same expression; `eq` builds the condition that their values are equal.
/// A condition is an expression whose value is 0 or 1.
class Expr {
 public:
  enum class Kind : std::uint8_t {
    Constant,
    Symbol,
    Sum,      ///< offset() + the sum of terms()
    Product,  ///< of operands(), none of which is a constant, sum or product
    Div,      ///< rounds down; the divisor is never negative, and 0 gives any value but no trap
    Mod,      ///< x - x / d * d
    Min,
    Max,
    NonNegative,  ///< operands()[0] >= 0
    Zero,         ///< operands()[0] == 0
  };

  Expr(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)

  /// A new value that is fixed for one launch: a size, stride, address or mesh coordinate.
  static Expr parameter(std::string name, Interval range = {.min = 0});
  /// A new value in [0, extent) that varies inside a kernel.
  static Expr variable(std::string name, const Expr& extent);

  Kind kind() const;
  std::optional<int64_t> constant() const { return node_ ? std::nullopt : std::optional(constant_); }
  /// Of an expression that must be a constant.
  int64_t value() const;
  /// Free of variables, so the host can evaluate it.
  bool is_uniform() const;
  bool is_condition() const { return range().min >= 0 && range().max <= 1; }
  Interval range() const;
  const std::string& name() const;  ///< of a symbol
  const Expr& extent() const;       ///< of a variable
  /// The direct subexpressions; for a sum, its monomials.
  std::span<const Expr> operands() const;
  /// Any expression, seen as offset() + the sum of terms().
  std::vector<Term> terms() const;
  int64_t offset() const;
  /// The same in every process, so generated text is too.
  size_t hash() const;

  bool operator==(const Expr& other) const { return node_ == other.node_ && constant_ == other.constant_; }

 private:
  friend struct ExprNode;
  std::shared_ptr<const ExprNode> node_;
  int64_t constant_ = 0;
};

struct Term {
  int64_t coefficient;
  Expr monomial;
};

}  // namespace meshfuse

template <>
struct std::hash<meshfuse::Expr> {
  size_t operator()(const meshfuse::Expr& e) const { return e.hash(); }
};

namespace meshfuse {

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr sum(const std::vector<Term>& terms, int64_t offset = 0);
Expr product(std::span<const Expr> factors);

Expr le(const Expr& a, const Expr& b);
Expr lt(const Expr& a, const Expr& b);
Expr eq(const Expr& a, const Expr& b);
Expr both(const Expr& a, const Expr& b);
Expr either(const Expr& a, const Expr& b);
/// The conditions that `both` made it of.
std::vector<Expr> conjuncts_of(const Expr& condition);
Expr negation(const Expr& condition);

using Substitution = std::unordered_map<Expr, Expr>;
using Bindings = std::unordered_map<Expr, int64_t>;

/// Replaces subexpressions (symbols, usually) and simplifies.
Expr substitute(const Expr& e, const Substitution& replacements);
/// The expression of the same kind as `e`, which is no constant or symbol, over other operands.
Expr with_operands(const Expr& e, std::span<const Expr> operands);
/// Every symbol of `e` must be bound. Throws Error if the value overflows 64 bits.
int64_t evaluate(const Expr& e, const Bindings& bindings);
/// The distinct parts of `e` but constants, itself first. Parts are shared, so a walk that does not remember
/// where it has been takes twice as long for each reshape behind an index.
std::vector<Expr> parts_of(const Expr& e);
/// The distinct symbols of `e`, in a repeatable order.
std::vector<Expr> symbols_of(const Expr& e);
bool depends_on(const Expr& e, const Expr& symbol);
/// True only if `e` >= 0 for all values of its symbols.
bool provably_non_negative(const Expr& e);
/// In C syntax, where `/` and `%` round down.
std::string to_string(const Expr& e);

}  // namespace meshfuse
