#include <algorithm>

#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "support/dtype.h"

namespace meshfuse {
namespace {

using namespace ops;

void check_fp8_factors(Builder& b, TensorId left, TensorId right) {
  for (const TensorId factor : {left, right}) {
    if (!is_fp8(b[factor].dtype))
      b.refuse("needs operands of f8e4m3 or f8e5m2, and got {}", name_of(b[factor].dtype));
  }
  const std::string shapes = fmt::format("{} and {}", b.describe(b[left].shape), b.describe(b[right].shape));
  if (b[left].rank() < 2 || b[right].rank() != 2)
    b.refuse("needs operands of shapes [..., m, k] and [k, n], and got {}", shapes);
  unify_contracted_dims(b, left, right, shapes);
}

/// The scale as a tensor of rank 0 if it has one element. Otherwise it must have the shape `by_line`, and
/// becomes a vector.
TensorId checked_scale(Builder& b, std::string_view name, TensorId scale, const Shape& by_line) {
  if (b[scale].is_number) return filled(b, DType::F32, {}, scale);
  if (b[scale].dtype != DType::F32) b.refuse("needs {} of f32, and got {}", name, name_of(b[scale].dtype));
  const Shape given = b[scale].shape;
  if (given.size() <= by_line.size() && std::ranges::count(given, Expr(1)) == std::ssize(given))
    return reshaped(b, scale, {});
  bool fits = given.size() == by_line.size();
  for (size_t d = 0; fits && d < given.size(); ++d)
    fits = b.unify(b.canonical(given[d]), b.canonical(by_line[d]));
  if (!fits) b.refuse("needs {} of shape [] or {}, and got {}", name, b.describe(by_line), b.describe(given));
  return reshaped(b, scale, {product(b[scale].shape)});
}

}  // namespace

Tensor scaled_matmul(const Tensor& a, const Tensor& b, const Operand& scale_a, const Operand& scale_b,
                     DType out_dtype) {
  Call call("scaled_matmul", {a, b, scale_a, scale_b, out_dtype});
  Builder& builder = call.builder();
  const TensorId left = call.tensor(a), right = call.tensor(b);
  check_fp8_factors(builder, left, right);
  if (!is_floating(out_dtype)) builder.refuse("needs a floating out_dtype, and got {}", name_of(out_dtype));

  Shape one_for_each_row = builder[left].shape;
  one_for_each_row.back() = 1;
  TensorId row_scales = checked_scale(builder, "scale_a", call.operand(scale_a), one_for_each_row);
  TensorId column_scales =
      checked_scale(builder, "scale_b", call.operand(scale_b), {1, builder[right].shape[1]});

  Shape shape = builder[left].shape;
  const Expr m = product(std::span(shape).first(shape.size() - 1)), k = shape.back();
  const Expr n = shape.back() = builder[right].shape[1];
  // The library takes one scale for each operand, or one for each row and each column.
  if (builder[row_scales].rank() != builder[column_scales].rank()) {
    row_scales = broadcast_to(builder, row_scales, {m});
    column_scales = broadcast_to(builder, column_scales, {n});
  }
  const TensorId rows = reshaped(builder, left, {m, k});
  const TensorId scaled =
      builder.add(ir::LibraryCall{ir::ScaledMatmul{}}, {rows, right, row_scales, column_scales},
                  size_of(out_dtype) == 2 ? out_dtype : DType::F32, {m, n});
  return call.finish(reshaped(builder, convert(builder, scaled, out_dtype), shape));
}

}  // namespace meshfuse
