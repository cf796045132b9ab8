#include "ops/normalization_derivatives.h"

#include "ir/dim_mapping.h"
#include "ops/primitives.h"
#include "support/dtype.h"

namespace meshfuse::ops {

// With u the unit rows and h the cotangent times the weight: dx = scale * (h - mean(h) - u * mean(h * u)),
// where mean(h) is there only for rows that were centred.
void norm_derivative(ir::Backward& op, const Normalized& norm) {
  const ir::Formula unit = op.at(norm.unit), scale = op.at(norm.scale), g = op.cotangent();
  const Shape shape = unit.shape();
  const std::vector<int> row{unit.rank() - 1}, rows = ir::other_dims(unit.rank() - 1);
  const auto mean = [&](ir::Formula x) { return sum(x, row) / op.size(shape.back(), unit.dtype()); };
  const int bias = norm.has_weight ? 2 : 1, eps = op.operand_count() - 1;

  if (op.wants(0) || op.wants(eps)) {
    const ir::Formula h = norm.has_weight ? g * spread(cast(op.operand(1), unit.dtype()), rows, shape) : g;
    const ir::Formula along_unit = mean(h * unit);
    ir::Formula across = h - unit * spread(along_unit, row, shape);
    if (norm.is_centred) across = across - spread(mean(h), row, shape);
    op.give(0, across * spread(scale, row, shape));
    if (op.wants(eps))
      op.give(eps, sum(along_unit * scale * scale, rows) * op.size(shape.back(), unit.dtype()) * -0.5);
  }
  if (norm.has_weight && op.wants(1)) op.give(1, sum(g * unit, rows));
  if (norm.has_bias && op.wants(bias)) op.give(bias, sum(g, rows));
}

void softmax_derivative(ir::Backward& op, const std::vector<int>& dims) {
  const ir::Formula y = op.result(), g = op.cotangent();
  op.give(0, y * (g - spread(sum(g * y, dims), dims, y.shape())));
}

void log_softmax_derivative(ir::Backward& op, const std::vector<int>& dims, ir::TensorId logarithms) {
  const ir::Formula g = op.cotangent(), chances = ir::compute(ir::PointwiseKind::Exp, {op.at(logarithms)});
  op.give(0, g - chances * spread(sum(g, dims), dims, g.shape()));
}

// The target is found by comparing with each class, not by a scatter, so this is one pointwise pass over the
// logits however the classes are sharded.
void cross_entropy_derivative(ir::Backward& op, const ScoredRows& rows) {
  const ir::Formula shifted = op.at(rows.shifted);
  const Shape shape = shifted.shape();
  const int last = shifted.rank() - 1;
  const auto along_row = [&](ir::Formula per_row) { return spread(per_row, {last}, shape); };
  const ir::Formula chances =
      ir::compute(ir::PointwiseKind::Exp, {shifted - along_row(op.at(rows.log_total))});
  const ir::Formula classes =
      spread(op.add(ir::Iota{}, {}, DType::I64, {shape.back()}), ir::other_dims(last), shape);
  const ir::Formula is_target = ir::compute(ir::PointwiseKind::Eq, {classes, along_row(op.at(rows.classes))});
  // Not the forward pass's own test, which would then be stored, and keep this out of that pass's kernel.
  const ir::Formula counts =
      ir::compute(ir::PointwiseKind::Ne, {op.at(rows.classes), static_cast<double>(rows.ignored_class)});
  const ir::Formula weight = where(counts, op.cotangent(), 0.0);
  op.give(0, where(is_target, chances - 1.0, chances) * along_row(weight));
}

}  // namespace meshfuse::ops
