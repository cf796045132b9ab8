#include "ir/dim_mapping.h"
#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "support/dtype.h"

namespace meshfuse {
namespace {

using namespace ops;

Shape batch_of(const Builder& b, TensorId x) { return {b[x].shape.begin(), b[x].shape.end() - 2}; }

TensorId with_batch(Builder& b, TensorId x, Shape batch) {
  batch.insert(batch.end(), b[x].shape.end() - 2, b[x].shape.end());
  return broadcast_to(b, x, batch);
}

/// The library has no integer product that is this general: sum [batch..., M, N, K] over K.
TensorId integer_product(Builder& b, TensorId left, TensorId right) {
  const DType wide = accumulator_type(b[left].dtype);
  std::vector<int> swapped = ir::other_dims(b[right].rank());
  std::swap(swapped[swapped.size() - 2], swapped.back());
  const TensorId rows = with_unit_dim(b, convert(b, left, wide), b[left].rank() - 1);
  const TensorId columns =
      with_unit_dim(b, permuted(b, convert(b, right, wide), swapped), b[right].rank() - 2);
  const TensorId terms = pointwise(b, {ir::PointwiseKind::Mul}, {rows, columns}, wide);
  return reduced(b, ir::ReduceKind::Sum, terms, {b[terms].rank() - 1});
}

void check_factors(Builder& b, TensorId left, TensorId right, std::string_view shapes) {
  const DType dtype = b[left].dtype;
  if (dtype != b[right].dtype)
    b.refuse("needs operands of one dtype, and got {} and {}", name_of(dtype), name_of(b[right].dtype));
  if (dtype == DType::Bool || is_fp8(dtype)) b.refuse("does not take {} operands", name_of(dtype));
  if (b[left].rank() == 0 || b[right].rank() == 0)
    b.refuse("needs operands with at least one dim, and got {}", shapes);
  unify_contracted_dims(b, left, right, shapes);
}

/// The product of checked factors, plus an optional bias [N]. Its dtype is `wanted` or an accumulator.
TensorId matrix_product(Builder& b, TensorId left, TensorId right, std::optional<TensorId> bias,
                        DType wanted) {
  const DType dtype = b[left].dtype;
  const bool left_is_vector = b[left].rank() == 1;
  const bool right_is_vector = b[right].rank() == 1;
  if (left_is_vector) left = with_unit_dim(b, left, 0);
  if (right_is_vector) right = with_unit_dim(b, right, 1);

  TensorId result = 0;
  if (is_floating(dtype)) {
    Shape shape = broadcast_shapes(b, batch_of(b, left), batch_of(b, right));
    std::vector operands{with_batch(b, left, shape),
                         b[right].rank() == 2 ? right : with_batch(b, right, shape)};
    if (bias) operands.push_back(*bias);
    shape.insert(shape.end(), {b[left].shape[b[left].rank() - 2], b[right].shape.back()});
    result = b.add(ir::LibraryCall{ir::Matmul{}}, std::move(operands),
                   wanted == dtype ? dtype : compute_type(dtype), std::move(shape));
  } else {
    result = integer_product(b, left, right);
  }
  if (left_is_vector) result = without_dim(b, result, b[result].rank() - 2);
  return right_is_vector ? without_dim(b, result, b[result].rank() - 1) : result;
}

std::string describe_pair(const Builder& b, TensorId x, TensorId y) {
  return fmt::format("{} and {}", b.describe(b[x].shape), b.describe(b[y].shape));
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, std::optional<DType> out_dtype) {
  Call call("matmul", {a, b, keyword("out_dtype", out_dtype)});
  Builder& builder = call.builder();
  const TensorId left = call.tensor(a);
  const TensorId right = call.tensor(b);
  check_factors(builder, left, right, describe_pair(builder, left, right));
  const DType dtype = out_dtype.value_or(a.dtype());
  return call.finish(convert(builder, matrix_product(builder, left, right, std::nullopt, dtype), dtype));
}

Tensor linear(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
              std::optional<DType> out_dtype) {
  Call call("linear", {x, weight, bias, keyword("out_dtype", out_dtype)});
  Builder& b = call.builder();
  const TensorId left = call.tensor(x);
  const TensorId rows = call.tensor(weight);
  if (weight.rank() > 2) b.refuse("needs a weight of shape [out, in], and got {}", b.describe(b[rows].shape));
  const TensorId right = weight.rank() == 2 ? permuted(b, rows, {1, 0}) : rows;
  check_factors(b, left, right, describe_pair(b, left, rows));
  const DType dtype = out_dtype.value_or(x.dtype());
  if (!bias) return call.finish(convert(b, matrix_product(b, left, right, std::nullopt, dtype), dtype));

  const TensorId shift = call.tensor(*bias);
  if (bias->dtype() != x.dtype() && bias->dtype() != dtype) {
    b.refuse("needs a bias of dtype {}, and got {}", name_of(x.dtype()), name_of(bias->dtype()));
  }
  const bool in_epilogue = is_floating(x.dtype()) && bias->dtype() == x.dtype() && weight.rank() == 2 &&
                           bias->rank() == 1 && b[shift].shape[0] != Expr(1) &&
                           b.unify(b[rows].shape[0], b[shift].shape[0]);
  if (in_epilogue) return call.finish(convert(b, matrix_product(b, left, right, shift, dtype), dtype));

  const DType wide = accumulator_type(x.dtype());
  const TensorId product = matrix_product(b, left, right, std::nullopt, wide);
  const TensorId total = pointwise(b, {ir::PointwiseKind::Add}, {product, convert_for(b, shift, wide)}, wide);
  if (b[total].shape != b[product].shape) {
    b.refuse("a bias of shape {} does not broadcast to {}", b.describe(b[shift].shape),
             b.describe(b[product].shape));
  }
  return call.finish(convert(b, total, dtype));
}

}  // namespace meshfuse
