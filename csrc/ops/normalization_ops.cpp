#include "ir/dim_mapping.h"
#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/normalization_derivatives.h"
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
      : call_(call), b_(call.builder()), result_type_(x.dtype()), source_(call.tensor(x)), values_(source_) {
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
    return broadcast_along(b_, per_row, ir::other_dims(b_[values_].rank(), dims_), Shape(b_[values_].shape));
  }

  /// x / sqrt(mean(x * x) + eps)
  Normalized normalized(TensorId x, const Operand& eps) const {
    if (dims_.empty()) b_.refuse("needs a tensor with at least one dim");
    const TensorId shift = call_.operand(eps);
    if (b_[shift].rank() > 0)
      b_.refuse("needs one value as eps, and got shape {}", b_.describe(b_[shift].shape));
    const TensorId scale = apply(Rsqrt, {apply(Add, {mean(apply(Mul, {x, x})), shift})});
    return {.unit = apply(Mul, {x, spread(scale)}), .scale = scale, .eps = shift, .is_centred = x != values_};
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

  const std::vector<int>& dims() const { return dims_; }

  /// The rule's first operand is the tensor whose rows these are; `others` follow it.
  Tensor finish(TensorId result, std::function<void(ir::Backward&)> derivative,
                std::vector<TensorId> others = {}) const {
    result = convert(b_, result, result_type_);
    others.insert(others.begin(), source_);
    b_.define_derivative(std::move(others), {result}, std::move(derivative));
    return call_.finish(result);
  }

  /// Scales and shifts normalized rows.
  Tensor finish_norm(Normalized norm, const std::optional<Tensor>& weight,
                     const std::optional<Tensor>& bias) const {
    std::vector<TensorId> parameters;
    if (weight) parameters.push_back(parameter("weight", *weight));
    if (bias) parameters.push_back(parameter("bias", *bias));
    std::vector operands{norm.unit};
    operands.insert(operands.end(), parameters.begin(), parameters.end());
    const ir::PointwiseKind kind = !bias ? Mul : weight ? Fma : Add;
    const TensorId result = parameters.empty() ? norm.unit : apply(kind, std::move(operands));
    norm.has_weight = weight.has_value();
    norm.has_bias = bias.has_value();
    parameters.push_back(norm.eps);
    return finish(result, [norm](ir::Backward& op) { norm_derivative(op, norm); }, std::move(parameters));
  }

 private:
  Call& call_;
  Builder& b_;
  DType result_type_;
  TensorId source_, values_;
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
      rows.apply(Mul, {parts.exponentials, rows.spread(rows.apply(Reciprocal, {parts.total}))}),
      [dims = rows.dims()](ir::Backward& op) { softmax_derivative(op, dims); });
}

Tensor log_softmax(const Tensor& x, int dim) {
  Call call("log_softmax", {x, dim});
  const Rows rows(call, x, dim);
  const SoftmaxParts parts(rows);
  const TensorId logarithms = rows.apply(Sub, {parts.shifted, rows.spread(rows.apply(Log, {parts.total}))});
  return rows.finish(logarithms, [=, dims = rows.dims()](ir::Backward& op) {
    log_softmax_derivative(op, dims, logarithms);
  });
}

Tensor rms_norm(const Tensor& x, const std::optional<Tensor>& weight, const Operand& eps) {
  Call call("rms_norm", {x, weight, eps});
  const Rows rows(call, x, -1);
  return rows.finish_norm(rows.normalized(rows.values(), eps), weight, std::nullopt);
}

Tensor layer_norm(const Tensor& x, const std::optional<Tensor>& weight, const std::optional<Tensor>& bias,
                  const Operand& eps) {
  Call call("layer_norm", {x, weight, bias, eps});
  if (x.rank() == 0) call.builder().refuse("needs a tensor with at least one dim");
  const Rows rows(call, x, -1);
  const TensorId centered = rows.apply(Sub, {rows.values(), rows.spread(rows.mean(rows.values()))});
  return rows.finish_norm(rows.normalized(centered, eps), weight, bias);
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
  const TensorId log_total = rows.apply(Log, {parts.total});
  const TensorId loss = rows.apply(Sub, {log_total, rows.apply(Sub, {picked, parts.max})});
  const DType work = b[loss].dtype;
  const ScoredRows scored{parts.shifted, log_total, classes, kIgnoredTarget};
  return rows.finish(pointwise(b, {Where}, {ignored, convert(b, number(b, 0.0), work), loss}, work),
                     [scored](ir::Backward& op) { cross_entropy_derivative(op, scored); });
}

}  // namespace meshfuse
