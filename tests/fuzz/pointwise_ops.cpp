#include <algorithm>
#include <cmath>

#include "fuzz/random_ops.h"
#include "support/dtype.h"

namespace meshfuse::fuzz {
namespace {

using enum Accuracy;

bool is_fp8(DType dtype) { return is_floating(dtype) && size_of(dtype) == 1; }

Value without_bool(Draft& draft, const Value& x) {
  return x.dtype != DType::Bool ? x : converted(draft, x, draft.draws.one_of({DType::I32, DType::F32}));
}

/// The sign of a zero is free, so a float that divides is kept away from it.
std::string away_from_zero(Draft& draft, const Value& x) { return "abs(" + draft.use(x) + ") + 1.0"; }

/// Of an IEEE-rounded result, which has a fraction unless `whole`.
Contents arithmetic(Contents operands, double bound, bool whole = true) {
  if (!whole) operands.accuracy = std::max(operands.accuracy, Exact);
  if (operands.summed && operands.accuracy == Exact) operands.accuracy = Rounded;
  return {operands.accuracy, bound, operands.summed};
}

bool broadcasts_to(const Extents& from, const Extents& to) {
  const auto stretches = [](const Extent& a, const Extent& b) { return a.value == 1 || a.value == b.value; };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), stretches);
}

/// An operand that broadcasts with `x`, and has a common dtype with it.
Value partner_of(Draft& draft, const Value& x) {
  harness::Draws& draws = draft.draws;
  if (draws.chance(draft.tangled ? 5 : 20)) return draft.number(draws.chance(60));
  const auto fits = [&](const Value& y) {
    return y.name != x.name && y.dtype != DType::Bool &&
           (y.dtype == x.dtype || (!is_fp8(x.dtype) && !is_fp8(y.dtype))) &&
           (broadcasts_to(y.shape, x.shape) || broadcasts_to(x.shape, y.shape));
  };
  for (const int position : draws.permutation(draft.tensors.size())) {
    if (fits(draft.tensors[position]) && (draft.tangled || draws.chance(60))) return draft.tensors[position];
  }
  Extents shape = x.shape;
  if (draws.chance(40)) shape.erase(shape.begin(), shape.begin() + draws.index(shape.size() + 1));
  for (Extent& extent : shape) extent = draws.chance(15) ? Extent{1} : extent;
  DType dtype = draws.chance(70) ? x.dtype : draft.random_dtype();
  if (is_fp8(dtype) || is_fp8(x.dtype) || dtype == DType::Bool) dtype = x.dtype;
  return operand_like(draft, dtype, shape);
}

Value smooth_function(Draft& draft, const Value& x) {
  harness::Draws& draws = draft.draws;
  // Elsewhere these magnify a rounding without limit, or overflow.
  if (x.bound > 8 || draws.chance(25)) {
    const std::string op = draws.one_of({"log", "log2", "log1p", "rsqrt"});
    return draft.define(call_text(op, {away_from_zero(draft, x)}), {Rounded, std::log2(x.bound + 4)});
  }
  const bool grows = draws.chance(25);
  const std::string op = grows ? draws.one_of({"exp", "exp2", "expm1"})
                               : draws.one_of({"sin", "cos", "tanh", "erf", "sigmoid", "silu", "gelu"});
  return draft.define(call_text(op, {draft.use(x)}), {Rounded, grows ? std::exp(x.bound) : x.bound + 1});
}

/// Clears the last bit of a float. The bits themselves go no further, as those of a NaN or a zero are free.
Value through_bits(Draft& draft, const Value& x) {
  const std::string integer = "i" + std::to_string(8 * size_of(x.dtype));
  const std::string bits = call_text("bitcast", {draft.use(x), integer});
  const std::string cleared =
      call_text("bitcast", {call_text("bitwise_and", {bits, "-2"}), spelled(x.dtype)});
  return draft.define(call_text("where", {call_text("isnan", {x.name}), x.name, cleared}), x);
}

}  // namespace

Contents either(const Contents& a, const Contents& b) {
  return {std::max(a.accuracy, b.accuracy), std::max(a.bound, b.bound), a.summed || b.summed};
}

Value converted(Draft& draft, const Value& x, DType dtype) {
  return x.dtype == dtype ? x : draft.define(call_text("cast", {draft.use(x), spelled(dtype)}), x);
}

Value operand_like(Draft& draft, DType dtype, const Extents& shape) {
  harness::Draws& draws = draft.draws;
  for (const Value& x : draft.tensors) {
    if (x.dtype == dtype && same_extents(x.shape, shape) && draws.chance(25)) return x;
  }
  if (draws.chance(85)) return draft.input(dtype, shape);
  if (is_floating(dtype) && draws.chance(40)) {
    const std::string seed =
        draws.chance(70) ? std::to_string(draws.index(100)) : draft.use(draft.input(DType::I64, {}));
    const std::string stream = std::to_string(draws.index(3));
    return converted(draft, draft.define(call_text("rand", {shape_text(shape), seed, stream}), {Exact}),
                     dtype);
  }
  const std::int64_t count = element_count(shape);
  if (count > 0 && dtype != DType::Bool && static_cast<double>(count) < whole_range(dtype) &&
      draws.chance(60)) {
    const std::string ramp = call_text("arange", {spelled(dtype), std::to_string(count)});
    return draft.define(call_text("reshape", {ramp, shape_text(shape)}), {Whole, static_cast<double>(count)});
  }
  const Value fill = dtype == DType::U8 ? Value{{}, "1"} : draft.number(true);
  return draft.define(call_text("full", {spelled(dtype), shape_text(shape), fill.name}), fill);
}

Value random_unary(Draft& draft, const Value& operand) {
  harness::Draws& draws = draft.draws;
  const auto apply = [&](const std::string& op, const Value& x, Contents contents) {
    return draft.define(call_text(op, {draft.use(x)}), contents);
  };
  if (operand.accuracy != Rounded && draws.chance(10))
    return apply(draws.one_of({"isnan", "logical_not"}), operand, {});
  if (!is_floating(operand.dtype) && draws.chance(15))
    return apply("bitwise_not", operand, {Whole, operand.bound + 1});
  const Value x = without_bool(draft, operand);
  if (draws.chance(30)) return smooth_function(draft, x);
  if (x.accuracy == Rounded || draws.chance(50))
    return apply(draws.one_of({"clone", "neg", "abs", "relu", "neg", "abs", "relu", "detach"}), x, x);
  if (draws.chance(60))
    return apply(draws.one_of({"sign", "floor", "ceil", "round", "trunc"}), x, {Whole, x.bound + 1});
  if (draws.chance(60)) return apply("sqrt", x, {Exact, x.bound + 1});
  return draft.define(call_text("reciprocal", {away_from_zero(draft, x)}), {Exact});
}

Value random_binary(Draft& draft, const Value& operand) {
  harness::Draws& draws = draft.draws;
  const bool logical = operand.dtype == DType::Bool && draws.chance(50);
  Value x = logical ? operand : without_bool(draft, operand);
  Value y = partner_of(draft, x);
  const bool integers = !is_floating(x.dtype) && !is_floating(y.dtype);
  if (draws.chance(30)) std::swap(x, y);
  const Contents both = either(x, y);
  const auto apply = [&](const std::string& op, Contents contents) {
    return draft.define(call_text(op, {draft.use(x), draft.use(y)}), contents);
  };
  if (integers && !logical && both.bound <= 16 && draws.chance(15))
    return apply(draws.one_of({"bitwise_left_shift", "bitwise_right_shift"}),
                 {Whole, std::ldexp(both.bound + 1, 16)});
  if (integers && (logical || draws.chance(20)))
    return apply(draws.one_of({"bitwise_and", "bitwise_or", "bitwise_xor"}), {Whole, 2 * both.bound});
  if (both.accuracy != Rounded && (logical || draws.chance(15)))
    return apply(draws.one_of({"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or"}), {});
  if (both.accuracy != Rounded && draws.chance(10)) {
    if (!integers) y.name = away_from_zero(draft, y);
    return apply(draws.one_of({"floor_divide", "remainder", "fmod"}), {both.accuracy, both.bound + 1});
  }
  if (logical || both.bound > 1e6 || draws.chance(12))
    return apply(draws.one_of({"maximum", "minimum"}), both);
  if (draws.chance(10)) {
    y.name = away_from_zero(draft, y);
    return apply("div", arithmetic(both, x.bound, false));
  }
  if (both.bound <= 4 && draws.chance(8)) {
    if (!integers) x.name = away_from_zero(draft, x);
    return apply("pow", {Rounded, 625});
  }
  if (draws.chance(35)) return apply("mul", arithmetic(both, x.bound * y.bound));
  return apply(draws.one_of({"add", "add", "sub"}), arithmetic(both, x.bound + y.bound));
}

Value random_selection(Draft& draft, const Value& x) {
  harness::Draws& draws = draft.draws;
  const Value y = partner_of(draft, x);
  if (draws.chance(30)) {
    const std::vector<std::string> bounds{draws.one_of({"None", "-2", "1"}), draft.use(y)};
    return draft.define(call_text("clamp", {draft.use(x), bounds[0], bounds[1]}),
                        either(either(x, y), {Whole, 2}));
  }
  const std::string condition = x.accuracy != Rounded && draws.chance(50)
                                    ? call_text("gt", {x.name, "0"})
                                    : draft.use(operand_like(draft, DType::Bool, x.shape));
  return draft.define(call_text("where", {condition, draft.use(x), draft.use(y)}), either(x, y));
}

Value random_cast(Draft& draft, const Value& x) {
  if (is_floating(x.dtype) && x.accuracy != Rounded && !x.summed && draft.draws.chance(10))
    return through_bits(draft, x);
  const DType dtype = draft.random_dtype();
  if (x.accuracy == Rounded && (!is_floating(dtype) || is_fp8(dtype))) return x;
  // As in PyTorch, a float that an integer type cannot hold has no defined conversion.
  const bool undefined =
      is_floating(x.dtype) && !is_floating(dtype) && (dtype == DType::U8 || x.bound >= whole_range(dtype));
  // A saturated infinity is so large that a sum of it overflows in some orders and not in others.
  const bool huge = draft.has_infinities && is_floating(dtype) && dtype != DType::F16 && !is_fp8(dtype);
  if (!undefined && (draft.draws.chance(80) || huge)) return converted(draft, x, dtype);
  return draft.define(call_text("cast", {draft.use(x), spelled(dtype), "saturate=True"}), x);
}

}  // namespace meshfuse::fuzz
