#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "support/dtype.h"

namespace meshfuse {
namespace {

using namespace ops;
using enum ir::PointwiseKind;

constexpr int64_t kIgnoredTarget = -100;

/// Arithmetic on the rows of a floating tensor along one dim, all in its compute type.
class Rows {
 public:
  Rows(Call& call, const Tensor& x, int dim)
      : call_(call), b_(call.builder()), result_type_(x.dtype()), values_(call.tensor(x)) {
    if (!is_floating(result_type_)) b_.refuse("needs a floating tensor, and got {}", name_of(result_type_));
    dim = wrap_dim(b_, dim, x.rank());
    if (x.rank() > 0) dims_ = {dim};
    values_ = convert(b_, values_, compute_type(result_type_));
  }

  TensorId values() const { return values_; }

  TensorId apply(ir::PointwiseKind kind, std::vector<TensorId> operands) const {
    const DType work = compute_type(result_type_);
    for (TensorId& x : operands) x = convert_for(b_, x, work);
    return pointwise(b_, {kind, is_narrow_float(result_type_)}, std::move(operands), work);
  }

  TensorId sum(TensorId x) const { return reduced(b_, ir::ReduceKind::Sum, x, dims_); }
  TensorId max() const { return reduced(b_, ir::ReduceKind::Max, values_, dims_); }
  TensorId mean(TensorId x) const { return apply(Div, {sum(x), size_number(b_, b_[x].shape.back())}); }

  /// One value a row, repeated along the row.
  TensorId spread(TensorId per_row) const {
    return broadcast_along(b_, per_row, other_dims(b_[values_].rank(), dims_), Shape(b_[values_].shape));
  }

  /// x / sqrt(mean(x * x) + eps)
  TensorId normalized(TensorId x, const Operand& eps) const {
    if (dims_.empty()) b_.refuse("needs a tensor with at least one dim");
    const TensorId shift = call_.operand(eps);
    if (b_[shift].rank() > 0)
      b_.refuse("needs one value as eps, and got shape {}", b_.describe(b_[shift].shape));
    return apply(Mul, {x, spread(apply(Rsqrt, {apply(Add, {mean(apply(Mul, {x, x})), shift})}))});
  }

  /// A weight or bias, with one value for each element of a row.
  TensorId parameter(std::string_view what, const Tensor& parameter) const {
    const TensorId id = call_.tensor(parameter);
    if (parameter.rank() != 1 || !b_.unify(b_[values_].shape.back(), b_[id].shape[0])) {
      b_.refuse("needs a {} of shape [{}], and got {}", what, b_.describe(b_[values_].shape.back()),
                b_.describe(b_[id].shape));
    }
    return id;
  }

  Tensor finish(TensorId result) const { return call_.finish(convert(b_, result, result_type_)); }

 private:
  Call& call_;
  Builder& b_;
  DType result_type_;
  TensorId values_;
  std::vector<int> dims_;
};

/// Scheduling looks for exactly these ops, to stream rows that are too long to hold.
struct SoftmaxParts {
  TensorId max, shifted, exponentials, total;

  explicit SoftmaxParts(const Rows& rows)
      : max(rows.max()),
        shifted(rows.apply(Sub, {rows.values(), rows.spread(max)})),
        exponentials(rows.apply(Exp, {shifted})),
        total(rows.sum(exponentials)) {}
};

}  // namespace

Tensor softmax(const Tensor& x, int dim) {
  Call call("softmax", {x, dim});
  const Rows rows(call, x, dim);
  const SoftmaxParts parts(rows);
  return rows.finish(
      rows.apply(Mul, {parts.exponentials, rows.spread(rows.apply(Reciprocal, {parts.total}))}));
}

Tensor log_softmax(const Tensor& x, int dim) {
  Call call("log_softmax", {x, dim});
  const Rows rows(call, x, dim);
  const SoftmaxParts parts(rows);
  return rows.finish(rows.apply(Sub, {parts.shifted, rows.spread(rows.apply(Log, {parts.total}))}));
}

Tensor rms_norm(const Tensor& x, const std::optional<Tensor>& weight, const Operand& eps) {
  Call call("rms_norm", {x, weight, eps});
  const Rows rows(call, x, -1);
  const TensorId unit = rows.normalized(rows.values(), eps);
  return rows.finish(weight ? rows.apply(Mul, {unit, rows.parameter("weight", *weight)}) : unit);
}

Tensor layer_norm(const Tensor& x, const std::optional<Tensor>& weight, const std::optional<Tensor>& bias,
                  const Operand& eps) {
  Call call("layer_norm", {x, weight, bias, eps});
  if (x.rank() == 0) call.builder().refuse("needs a tensor with at least one dim");
  const Rows rows(call, x, -1);
  const TensorId centered = rows.apply(Sub, {rows.values(), rows.spread(rows.mean(rows.values()))});
  std::vector operands{rows.normalized(centered, eps)};
  if (!weight && !bias) return rows.finish(operands[0]);
  if (weight) operands.push_back(rows.parameter("weight", *weight));
  if (bias) operands.push_back(rows.parameter("bias", *bias));
  if (weight && bias) return rows.finish(rows.apply(Fma, std::move(operands)));
  return rows.finish(rows.apply(weight ? Mul : Add, std::move(operands)));
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target) {
  Call call("cross_entropy", {logits, target});
  Builder& b = call.builder();
  const TensorId scores = call.tensor(logits);
  TensorId classes = call.tensor(target);
  if (!is_integer(target.dtype())) b.refuse("needs an integer target, and got {}", name_of(target.dtype()));
  const int last = logits.rank() - 1;
  bool fits = target.rank() == last;
  for (int dim = 0; fits && dim < last; ++dim) fits = b.unify(b[scores].shape[dim], b[classes].shape[dim]);
  if (!fits) {
    b.refuse("needs one target for each row of logits {}, and got shape {}", b.describe(b[scores].shape),
             b.describe(b[classes].shape));
  }
  const Rows rows(call, logits, last);
  const SoftmaxParts parts(rows);

  classes = convert(b, classes, DType::I64);
  const TensorId ignored = pointwise(b, {Eq}, {classes, number(b, kIgnoredTarget)}, DType::Bool);
  const TensorId safe = pointwise(b, {Where}, {ignored, number(b, int64_t{0}), classes}, DType::I64);
  const TensorId index = with_unit_dim(b, safe, last);
  const TensorId picked =
      without_dim(b, b.add(ir::Gather{last}, {scores, index}, logits.dtype(), b[index].shape), last);
  const TensorId loss =
      rows.apply(Sub, {rows.apply(Log, {parts.total}), rows.apply(Sub, {picked, parts.max})});
  const DType work = b[loss].dtype;
  return rows.finish(pointwise(b, {Where}, {ignored, convert(b, number(b, 0.0), work), loss}, work));
}

}  // namespace meshfuse
