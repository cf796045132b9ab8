#pragma once

#include "fuzz/draft.h"

// Each function appends one valid op on `x`, with any other operands that it needs, and returns the
// result. Where its op cannot take such a tensor, it returns `x`.
namespace meshfuse::fuzz {

Value random_unary(Draft& draft, const Value& x);
Value random_binary(Draft& draft, const Value& x);
Value random_selection(Draft& draft, const Value& x);
Value random_cast(Draft& draft, const Value& x);

Value random_view(Draft& draft, const Value& x);
Value random_reshape(Draft& draft, const Value& x);
Value random_resize(Draft& draft, const Value& x);
/// The same shape with its elements elsewhere, so that it can meet `x` again or overwrite it.
Value random_shuffle(Draft& draft, const Value& x);
Value random_indexing(Draft& draft, const Value& x);
Value random_reshard(Draft& draft, const Value& x);

Value random_reduction(Draft& draft, const Value& x);
/// A `cumsum`, a `sort` or a `topk`.
Value random_ordering(Draft& draft, const Value& x);
Value random_normalization(Draft& draft, const Value& x);
Value random_product(Draft& draft, const Value& x);
/// With `x` as the queries; or else one of its gradients.
Value random_attention(Draft& draft, const Value& x);
Value random_external(Draft& draft, const Value& x);
/// An op on each device's piece, between `to_local` and `from_local`.
Value random_local_code(Draft& draft, const Value& x);

/// A tensor of this shape: one that the program has, a new input, or from a factory.
Value operand_like(Draft& draft, DType dtype, const Extents& shape);
Value converted(Draft& draft, const Value& x, DType dtype);
/// Of a result that takes its elements from both.
Contents either(const Contents& a, const Contents& b);
/// Of sums of `count` such elements, added up in `accumulator`.
Contents sum_of(const Contents& x, std::int64_t count, DType accumulator);

}  // namespace meshfuse::fuzz
