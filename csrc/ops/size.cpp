#include "ops/access.h"
#include "ops/fusion_access.h"

namespace meshfuse {
namespace {

using ops::Access;

template <typename Operation>
Size combine_sizes(const Size& a, const Size& b, Operation operation) {
  ops::Builder* first = Access::builder(a);
  ops::Builder* second = Access::builder(b);
  if (first && second && first != second) fail("sizes of two different fusions meet in one expression");
  const Expr result = operation(Access::expr(a), Access::expr(b));
  if (const auto value = result.constant()) return *value;
  ops::check_complexity(result);
  return Access::size(first ? *first : *second, result);
}

/// Expressions divide only by what is not negative, so the sign is settled here.
bool is_negative_divisor(const Size& divisor) {
  const Expr value = Access::expr(divisor);
  ops::Builder* builder = Access::builder(divisor);
  const auto known = builder ? builder->default_of(value) : value.constant();
  if (known == 0) fail("a size is divided by zero");
  const bool negative = known.value_or(1) < 0;
  if (builder) {
    builder->op_name = "a division of sizes";
    if (!builder->assume(negative ? lt(value, 0) : lt(0, value), "a divisor that keeps its sign")) {
      fail("a size is divided by {}, which is never positive", divisor.to_string());
    }
  }
  return negative;
}

/// Tells an expression that may seem negative what `is_negative_divisor` has established.
Expr known_positive(const Expr& divisor) { return divisor.range().min < 0 ? max(divisor, 0) : divisor; }

}  // namespace

int64_t Size::evaluate(const SizeValues& sizes) const {
  if (!symbolic_) return constant_;
  const std::vector<Expr> symbols = symbols_of(symbolic_->expr);
  Bindings bindings;
  for (const Expr& symbol : symbols) {
    if (const auto given = sizes.find(symbol.name()); given != sizes.end())
      bindings.emplace(symbol, given->second);
  }
  if (bindings.size() < symbols.size()) {
    const ir::Graph& graph = symbolic_->builder->graph;
    SizeValues own;  // one set of sizes may serve several fusions
    for (const ir::DimDeclaration& dim : graph.dims) {
      if (const auto given = sizes.find(dim.name); given != sizes.end()) own.insert(*given);
    }
    bindings = bind_dims(graph, own, symbols);
  }
  return meshfuse::evaluate(symbolic_->expr, bindings);
}

std::string Size::to_string() const { return meshfuse::to_string(Access::expr(*this)); }

Size operator+(const Size& a, const Size& b) { return combine_sizes(a, b, std::plus<Expr>()); }
Size operator-(const Size& a, const Size& b) { return combine_sizes(a, b, std::minus<Expr>()); }
Size operator-(const Size& a) { return Size(0) - a; }
Size operator*(const Size& a, const Size& b) { return combine_sizes(a, b, std::multiplies<Expr>()); }

Size operator/(const Size& a, const Size& b) {
  const auto divide = [](const Expr& x, const Expr& y) { return x / known_positive(y); };
  return is_negative_divisor(b) ? combine_sizes(-a, -b, divide) : combine_sizes(a, b, divide);
}

Size operator%(const Size& a, const Size& b) {
  const auto rest = [](const Expr& x, const Expr& y) { return x % known_positive(y); };
  return is_negative_divisor(b) ? -combine_sizes(-a, -b, rest) : combine_sizes(a, b, rest);
}

Size smaller(const Size& a, const Size& b) {
  return combine_sizes(a, b, [](const Expr& x, const Expr& y) { return min(x, y); });
}

Size larger(const Size& a, const Size& b) {
  return combine_sizes(a, b, [](const Expr& x, const Expr& y) { return max(x, y); });
}

}  // namespace meshfuse
