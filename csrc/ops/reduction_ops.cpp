#include <algorithm>
#include <limits>

#include "ir/dim_mapping.h"
#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace meshfuse {
namespace {

using namespace ops;

/// What the reductions share: which dims go, and how the result gets them back.
class Reduction {
 public:
  Reduction(Call& call, const Tensor& x, const Dims& dims, bool keepdim)
      : call_(call), b_(call.builder()), x_(call.tensor(x)), keepdim_(keepdim) {
    for (const int dim : dims.values) dims_.push_back(wrap_dim(b_, dim, x.rank()));
    std::ranges::sort(dims_);
    if (const auto twice = std::ranges::adjacent_find(dims_); twice != dims_.end()) {
      b_.refuse("dim {} is listed twice", *twice);
    }
    if (dims_.empty() || x.rank() == 0) dims_ = ir::other_dims(x.rank());
  }

  const std::vector<int>& dims() const { return dims_; }

  void require_floats() const {
    if (!is_floating(b_[x_].dtype)) b_.refuse("needs a floating tensor, and got {}", name_of(b_[x_].dtype));
  }

  void require_elements() const {
    for (const int dim : dims_) {
      if (!b_.assume(lt(0, b_[x_].shape[dim]), "a dim that is not empty")) {
        b_.refuse("has no value over dim {} of shape {}, which is empty", dim, b_.describe(b_[x_].shape));
      }
    }
  }

  TensorId states(ir::ReduceKind kind, DType accumulator) const {
    return reduced(b_, kind, convert(b_, x_, accumulator), dims_);
  }

  TensorId field(ir::ReduceKind kind, int position) const { return fields(kind).at(position); }

  /// The sum of squared distances from the mean.
  TensorId squared_distances() const {
    const std::vector<TensorId> moments = fields(ir::ReduceKind::Moments);
    b_.define_derivative({x_}, {moments[1], moments[2]}, [dims = dims_](ir::Backward& op) {
      const ir::Formula x = op.operand(0);
      const auto repeated = [&](ir::Formula per_row) { return spread(per_row, dims, x.shape()); };
      const ir::Formula count = op.size(product(ir::entries_at(x.shape(), dims)), x.dtype());
      if (op.has_cotangent(0)) op.give(0, repeated(op.cotangent(0) / count));
      if (op.has_cotangent(1)) op.give(0, repeated(op.cotangent(1) * 2.0) * (x - repeated(op.result(0))));
    });
    return moments[2];
  }

  std::vector<TensorId> fields(ir::ReduceKind kind) const {
    return fields(kind, convert(b_, x_, accumulator_type(b_[x_].dtype)));
  }

  /// Of the states of `elements`, which has the shape of x.
  std::vector<TensorId> fields(ir::ReduceKind kind, TensorId elements) const {
    const TensorId all = reduced(b_, kind, elements, dims_);
    const Shape kept(b_[all].shape.begin(), b_[all].shape.end() - 1);
    return b_.add_results(ir::Fields{kind}, {all},
                          std::vector(ir::field_count(kind), std::pair(b_[all].dtype, kept)));
  }

  /// How many elements each result comes from, as a number.
  TensorId count() const {
    Expr count = 1;
    for (const int dim : dims_) {
      count = count * b_[x_].shape[dim];
      check_complexity(count);
    }
    return size_number(b_, count);
  }

  Tensor finish(TensorId result, DType dtype) const {
    result = convert(b_, result, dtype);
    if (!keepdim_) return call_.finish(result);
    Shape shape = b_[x_].shape;
    for (const int dim : dims_) shape[dim] = 1;
    return call_.finish(broadcast_along(b_, result, ir::other_dims(b_[x_].rank(), dims_), shape));
  }

 private:
  Call& call_;
  Builder& b_;
  TensorId x_;
  bool keepdim_;
  std::vector<int> dims_;
};

TensorId divided_by_number(Builder& b, TensorId x, TensorId divisor) {
  const DType dtype = b[x].dtype;
  return pointwise(b, {ir::PointwiseKind::Div}, {x, convert(b, divisor, dtype)}, dtype);
}

Tensor extremum(std::string_view name, ir::ReduceKind kind, const Tensor& x, const Dims& dims, bool keepdim) {
  Call call(name, {x, dims.values, keyword("keepdim", keepdim)});
  const Reduction reduction(call, x, dims, keepdim);
  reduction.require_elements();
  return reduction.finish(reduction.states(kind, accumulator_type(x.dtype())), x.dtype());
}

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  Call call("sum", {x, dims.values, keyword("keepdim", keepdim)});
  const Reduction reduction(call, x, dims, keepdim);
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : DType::I64;
  return reduction.finish(reduction.states(ir::ReduceKind::Sum, accumulator_type(dtype)), dtype);
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  Call call("mean", {x, dims.values, keyword("keepdim", keepdim)});
  const Reduction reduction(call, x, dims, keepdim);
  reduction.require_floats();
  const TensorId total = reduction.states(ir::ReduceKind::Sum, accumulator_type(x.dtype()));
  return reduction.finish(divided_by_number(call.builder(), total, reduction.count()), x.dtype());
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) {
  return extremum("amax", ir::ReduceKind::Max, x, dims, keepdim);
}

Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) {
  return extremum("amin", ir::ReduceKind::Min, x, dims, keepdim);
}

Tensor argmax(const Tensor& x, const Dims& dims, bool keepdim) {
  Call call("argmax", {x, dims.values, keyword("keepdim", keepdim)});
  const Reduction reduction(call, x, dims, keepdim);
  reduction.require_elements();
  return reduction.finish(reduction.field(ir::ReduceKind::ArgMax, 1), DType::I64);
}

Tensor argmin(const Tensor& x, const Dims& dims, bool keepdim) {
  Call call("argmin", {x, dims.values, keyword("keepdim", keepdim)});
  Builder& b = call.builder();
  const Reduction reduction(call, x, dims, keepdim);
  reduction.require_elements();
  // Both reverse the order. Negating leaves NaN the winner, and the complement cannot overflow.
  const DType wide = accumulator_type(x.dtype());
  const ir::PointwiseKind reverse =
      is_floating(wide) ? ir::PointwiseKind::Neg : ir::PointwiseKind::BitwiseNot;
  const TensorId reversed = pointwise(b, {reverse}, {convert(b, call.tensor(x), wide)}, wide);
  return reduction.finish(reduction.fields(ir::ReduceKind::ArgMax, reversed).at(1), DType::I64);
}

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  using enum ir::PointwiseKind;
  Call call("logsumexp", {x, dims.values, keyword("keepdim", keepdim)});
  Builder& b = call.builder();
  const Reduction reduction(call, x, dims, keepdim);
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : DType::F32, wide = accumulator_type(dtype);
  const TensorId elements = convert(b, call.tensor(x), wide);
  const std::vector<TensorId> state = reduction.fields(ir::ReduceKind::LogSumExp, elements);
  const TensorId maximum = state[0];
  const TensorId sum = pointwise(b, {Add}, {maximum, pointwise(b, {Log}, {state[1]}, wide)}, wide);
  // Beside a maximum of infinity, the state's sum has exp(inf - inf) in it.
  const TensorId infinity = convert(b, number(b, std::numeric_limits<double>::infinity()), wide);
  const TensorId is_infinite = pointwise(b, {Eq}, {maximum, infinity}, DType::Bool);
  const TensorId result = pointwise(b, {Where}, {is_infinite, maximum, sum}, wide);
  b.define_derivative({elements}, {result}, [reduced_dims = reduction.dims()](ir::Backward& op) {
    const ir::Formula row = op.operand(0);
    const auto repeated = [&](ir::Formula per_row) { return spread(per_row, reduced_dims, row.shape()); };
    op.give(0, repeated(op.cotangent()) * ir::compute(Exp, {row - repeated(op.result())}));
  });
  return reduction.finish(result, dtype);
}

Tensor var(const Tensor& x, const Dims& dims, bool keepdim, const Operand& correction) {
  Call call("var", {x, dims.values, keyword("keepdim", keepdim), keyword("correction", correction)});
  Builder& b = call.builder();
  const Reduction reduction(call, x, dims, keepdim);
  reduction.require_floats();
  const TensorId removed = call.operand(correction);
  if (!b[removed].is_number) b.refuse("needs a number as its correction, and got a tensor");

  const TensorId squares = reduction.squared_distances();
  TensorId freedom = convert(b, reduction.count(), DType::F64);
  freedom = pointwise(b, {ir::PointwiseKind::Sub}, {freedom, convert(b, removed, DType::F64)}, DType::F64);
  freedom = pointwise(b, {ir::PointwiseKind::Maximum}, {freedom, number(b, 0.0)}, DType::F64);
  return reduction.finish(divided_by_number(b, squares, freedom), x.dtype());
}

}  // namespace meshfuse
