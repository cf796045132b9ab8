#include <algorithm>
#include <numeric>

#include "ir/dim_mapping.h"
#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace meshfuse {
namespace {

using namespace ops;

/// A product kept as its factors, so that two can be divided even where a factor may be 0.
struct Factors {
  int64_t constant = 1;
  std::vector<Expr> symbolic;

  Factors(const Builder& b, const Shape& shape) {
    for (const Expr& extent : shape) {
      const std::vector<Term> terms = extent.terms();
      const bool is_monomial = terms.size() == 1 && extent.offset() == 0;
      const int64_t factor = is_monomial ? terms[0].coefficient : extent.constant().value_or(1);
      if (__builtin_mul_overflow(constant, factor, &constant))
        b.refuse("shape {} overflows", b.describe(shape));
      if (extent.constant()) continue;
      const Expr rest = is_monomial ? terms[0].monomial : extent;
      if (rest.kind() == Expr::Kind::Product) {
        symbolic.insert(symbolic.end(), rest.operands().begin(), rest.operands().end());
      } else {
        symbolic.push_back(rest);
      }
    }
  }

  void cancel(Factors& other) {
    if (constant != 0 && other.constant != 0) {
      const int64_t common = std::gcd(constant, other.constant);
      constant /= common;
      other.constant /= common;
    }
    std::erase_if(symbolic, [&](const Expr& factor) {
      const auto match = std::ranges::find(other.symbolic, factor);
      if (match == other.symbolic.end()) return false;
      other.symbolic.erase(match);
      return true;
    });
  }

  Expr value() const {
    Expr result = constant;
    for (const Expr& factor : symbolic) {
      result = result * factor;
      check_complexity(result);
    }
    return result;
  }
};

Shape resolve_reshape(Builder& b, const Shape& from, const Shape& requested) {
  Shape known = requested;
  const auto wildcards = std::erase(known, Expr(-1));
  if (wildcards > 1 ||
      std::ranges::any_of(known, [&](const Expr& e) { return b.default_of(e).value_or(0) < 0; })) {
    b.refuse("shape {} may have one extent of -1, and no other negative one", b.describe(requested));
  }
  Factors have(b, from);
  Factors want(b, known);
  const Expr count = have.value();
  have.cancel(want);
  if (wildcards == 1 && !b.assume(lt(0, want.value()), "no extent of 0 beside the -1")) {
    b.refuse("the -1 in shape {} could be any extent", b.describe(requested));
  }
  const Expr fits =
      wildcards == 1 ? eq(have.value() % want.value(), 0) : eq(count, Factors(b, known).value());
  if (!b.assume(fits, "the same number of elements in both shapes")) {
    b.refuse("shape {} does not hold the {} elements of shape {}", b.describe(requested), b.describe(count),
             b.describe(from));
  }
  Shape shape = requested;
  if (wildcards == 1) std::ranges::replace(shape, Expr(-1), have.value() / want.value());
  return shape;
}

/// The condition's value under the defaults, which calls must then share. Nothing if it has none.
std::optional<bool> decide(Builder& b, const Expr& condition, std::string_view need) {
  if (!b.default_of(condition)) return std::nullopt;
  return b.assume(condition, need) || !b.assume(negation(condition), need);
}

// Deciding keeps shapes simple: x[1:] of t elements has t - 1, not t - min(t, 1).
Expr at_most(Builder& b, const Expr& value, const Expr& bound) {
  const auto within = decide(b, le(value, bound), "its bounds clamped as under the default sizes");
  if (!within) return min(value, bound);
  return *within ? value : bound;
}

Expr at_least(Builder& b, const Expr& value, const Expr& bound) { return -at_most(b, -value, -bound); }

/// Python's reading of a slice bound.
Expr slice_bound(Builder& b, const Expr& bound, const Expr& extent) {
  if (bound.range().min == Interval::kUnbounded) return extent;  // PyTorch's "to the end"
  const auto negative = decide(b, lt(bound, 0), "its bounds to keep their signs");
  if (negative == true) return at_least(b, bound + extent, 0);
  if (!b.assume(le(0, bound), "a bound that is not negative"))
    internal_error("a slice bound changed its sign");
  return at_most(b, bound, extent);
}

int dim_of_tensor(const Builder& b, TensorId x, int dim) {
  if (b[x].rank() == 0) b.refuse("needs a tensor with at least one dim");
  return wrap_dim(b, dim, b[x].rank());
}

/// The pieces agree in dtype and in every other dim.
TensorId concatenated(Builder& b, std::vector<TensorId> pieces, int dim) {
  const TensorId any = pieces.front();
  std::erase_if(pieces, [&](TensorId piece) { return b[piece].shape[dim] == Expr(0); });
  if (pieces.size() <= 1) return pieces.empty() ? any : pieces.front();
  Shape shape = b[any].shape;
  shape[dim] = 0;
  for (const TensorId piece : pieces) shape[dim] = shape[dim] + b[piece].shape[dim];
  return b.add(ir::Concat{dim}, std::move(pieces), b[any].dtype, std::move(shape));
}

/// Moves each element `shift` places on along `dim`, and those that fall off the end to the start.
TensorId rolled(Builder& b, TensorId x, int dim, const Expr& shift) {
  const Expr extent = b[x].shape[dim];
  const Expr wrapping = shift % max(extent, 1), staying = extent - wrapping;
  return concatenated(b, {sliced(b, x, dim, staying, wrapping), sliced(b, x, dim, 0, staying)}, dim);
}

}  // namespace

Tensor reshape(const Tensor& x, const std::vector<Size>& shape) {
  Call call("reshape", {x, shape});
  Builder& b = call.builder();
  const TensorId id = call.tensor(x);
  return call.finish(reshaped(b, id, resolve_reshape(b, b[id].shape, call.shape(shape))));
}

Tensor permute(const Tensor& x, const std::vector<int>& dims) {
  Call call("permute", {x, dims});
  Builder& b = call.builder();
  return call.finish(permuted(b, call.tensor(x), wrap_permutation(b, "dims", dims, x.rank())));
}

Tensor transpose(const Tensor& x, int d0, int d1) {
  Call call("transpose", {x, d0, d1});
  Builder& b = call.builder();
  const int first = wrap_dim(b, d0, x.rank());
  const int second = wrap_dim(b, d1, x.rank());
  std::vector<int> dims = ir::other_dims(x.rank());
  if (first != second) std::swap(dims[first], dims[second]);
  return call.finish(permuted(b, call.tensor(x), std::move(dims)));
}

Tensor expand(const Tensor& x, const std::vector<Size>& shape) {
  Call call("expand", {x, shape});
  Builder& b = call.builder();
  const TensorId id = call.tensor(x);
  const Shape from = b[id].shape;
  Shape to = call.shape(shape);
  bool fits = to.size() >= from.size();
  for (size_t dim = 0; fits && dim < from.size(); ++dim) {
    Expr& extent = to[to.size() - from.size() + dim];
    if (extent == Expr(-1)) extent = from[dim];
    const bool stretches =
        from[dim] == Expr(1) || (b.default_of(from[dim]) == 1 && b.default_of(extent) != 1);
    fits = b.unify(from[dim], stretches ? 1 : extent);
  }
  if (!fits) b.refuse("shape {} does not broadcast to {}", b.describe(from), b.describe(to));
  return call.finish(broadcast_to(b, id, to));
}

Tensor unsqueeze(const Tensor& x, int dim) {
  Call call("unsqueeze", {x, dim});
  Builder& b = call.builder();
  return call.finish(with_unit_dim(b, call.tensor(x), wrap_dim(b, dim, x.rank() + 1)));
}

Tensor squeeze(const Tensor& x, int dim) {
  Call call("squeeze", {x, dim});
  Builder& b = call.builder();
  const TensorId id = call.tensor(x);
  dim = wrap_dim(b, dim, x.rank());
  if (x.rank() == 0) return call.finish(id);
  const Expr extent = b[id].shape[dim];
  const bool stays = b.assume(negation(eq(extent, 1)), "an extent other than 1, as under the default sizes");
  return call.finish(!stays && b.unify(extent, 1) ? without_dim(b, id, dim) : id);
}

Tensor slice(const Tensor& x, int dim, const std::optional<Size>& start, const std::optional<Size>& stop,
             int64_t step) {
  Call call("slice", {x, dim, start, stop, step});
  Builder& b = call.builder();
  const TensorId id = call.tensor(x);
  dim = dim_of_tensor(b, id, dim);
  if (step < 1) b.refuse("needs a positive step, and got {}", step);
  const Expr extent = b[id].shape[dim];
  const Expr first = start ? slice_bound(b, call.size(*start), extent) : 0;
  const Expr end = stop ? slice_bound(b, call.size(*stop), extent) : extent;
  const Expr length = at_least(b, end - first, 0);
  step = std::min(step, std::max<int64_t>(length.range().max, 1));
  return call.finish(sliced(b, id, dim, first, ceil_div(length, step), step));
}

Tensor pad(const Tensor& x, int dim, const Size& before, const Size& after, const Operand& value) {
  Call call("pad", {x, dim, before, after, value});
  Builder& b = call.builder();
  const TensorId id = call.tensor(x);
  dim = dim_of_tensor(b, id, dim);
  const Expr added_before = at_least(b, call.size(before), 0);
  const Expr added_after = at_least(b, call.size(after), 0);
  const Expr cut_before = added_before - call.size(before);
  const Expr kept = b[id].shape[dim] - cut_before - (added_after - call.size(after));
  if (!b.assume(le(0, kept), "no more elements removed than there are")) {
    b.refuse("amounts {} and {} remove more than the {} elements of dim {}", before.to_string(),
             after.to_string(), b.describe(b[id].shape[dim]), dim);
  }
  const auto border = [&](const Expr& extent) {
    Shape shape = b[id].shape;
    shape[dim] = extent;
    return filled(b, x.dtype(), shape, call.operand(value));
  };
  return call.finish(concatenated(
      b, {border(added_before), sliced(b, id, dim, cut_before, kept), border(added_after)}, dim));
}

Tensor cat(const std::vector<Tensor>& tensors, int dim) {
  if (tensors.empty()) fail("cat: needs at least one tensor");
  Call call("cat", {tensors, dim});
  Builder& b = call.builder();
  std::vector<TensorId> pieces;
  pieces.reserve(tensors.size());
  for (const Tensor& tensor : tensors) pieces.push_back(call.tensor(tensor));
  const DType dtype = result_type(b, pieces);

  // PyTorch lets a tensor of shape [0] join tensors of any rank.
  const TensorId any = pieces.front();
  std::erase_if(pieces, [&](TensorId piece) { return b[piece].shape == Shape{0}; });
  if (pieces.empty()) return call.finish(convert(b, any, dtype));

  const TensorId first = pieces.front();
  dim = dim_of_tensor(b, first, dim);
  for (TensorId& piece : pieces) {
    bool fits = b[piece].rank() == b[first].rank();
    for (int d = 0; fits && d < b[first].rank(); ++d)
      fits = d == dim || b.unify(b[first].shape[d], b[piece].shape[d]);
    if (!fits)
      b.refuse("shapes {} and {} differ outside dim {}", b.describe(b[first].shape),
               b.describe(b[piece].shape), dim);
    piece = convert(b, piece, dtype);
  }
  return call.finish(concatenated(b, std::move(pieces), dim));
}

Tensor flip(const Tensor& x, const std::vector<int>& dims) {
  Call call("flip", {x, dims});
  Builder& b = call.builder();
  TensorId result = call.tensor(x);
  std::vector<int> flipped;
  for (const int given : dims) {
    const int dim = wrap_dim(b, given, x.rank());
    if (std::ranges::count(flipped, dim) > 0) b.refuse("dim {} is listed twice", dim);
    flipped.push_back(dim);
    if (x.rank() == 0) continue;
    const Expr extent = b[result].shape[dim];
    if (extent.range().max > 1) result = sliced(b, result, dim, extent - 1, extent, -1);
  }
  return call.finish(result);
}

Tensor roll(const Tensor& x, const std::vector<Size>& shifts, const std::vector<int>& dims) {
  Call call("roll", {x, shifts, dims});
  Builder& b = call.builder();
  TensorId result = call.tensor(x);
  if (shifts.size() != std::max<size_t>(dims.size(), 1))
    b.refuse("needs one shift for each dim, or one without dims, and got {} for {}", shifts.size(),
             dims.size());
  if (dims.empty()) {
    const Shape shape = b[result].shape;
    const TensorId flat = reshaped(b, result, {Factors(b, shape).value()});
    return call.finish(reshaped(b, rolled(b, flat, 0, call.size(shifts[0])), shape));
  }
  for (size_t i = 0; i < dims.size(); ++i)
    result = rolled(b, result, dim_of_tensor(b, result, dims[i]), call.size(shifts[i]));
  return call.finish(result);
}

}  // namespace meshfuse
