#include "ops/primitives.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ir/dim_mapping.h"
#include "ops/number_evaluation.h"
#include "support/dtype.h"

namespace meshfuse::ops {
namespace {

TensorId pointwise_on_numbers(Builder& b, ir::PointwiseKind kind, std::vector<TensorId> operands,
                              DType dtype) {
  std::vector<Number> values;
  for (const TensorId operand : operands) {
    if (const auto value = constant_of(b, operand)) values.push_back(*value);
  }
  if (values.size() < operands.size()) return b.add_number(ir::Pointwise{kind}, std::move(operands), dtype);
  return b.add_number(ir::Constant{evaluate_number(kind, values, dtype)}, {}, dtype);
}

bool same_shape(const Builder& b, TensorId x, const Shape& shape) {
  return std::ranges::equal(b[x].shape, shape, {}, {}, [&](const Expr& e) { return b.canonical(e); });
}

}  // namespace

TensorId number(Builder& b, const Number& value) {
  return b.add_number(ir::Constant{value}, {}, dtype_of(value));
}

TensorId size_number(Builder& b, const Expr& size) {
  const Expr simplified = b.canonical(size);
  if (const auto value = simplified.constant()) return number(b, *value);
  return b.add_number(ir::SizeValue{simplified}, {}, DType::I64);
}

std::optional<Number> constant_of(const Builder& b, TensorId x) {
  const auto* constant = b[x].as<ir::Constant>();
  return constant ? std::optional(constant->value) : std::nullopt;
}

TensorId pointwise(Builder& b, ir::Pointwise op, std::vector<TensorId> operands, DType dtype) {
  if (std::ranges::all_of(operands, [&](TensorId x) { return b[x].is_number; })) {
    return pointwise_on_numbers(b, op.kind, std::move(operands), dtype);
  }
  Shape shape;
  for (const TensorId x : operands) shape = broadcast_shapes(b, shape, Shape(b[x].shape));
  for (TensorId& x : operands) {
    if (!b[x].is_number) x = broadcast_to(b, x, shape);
  }
  return b.add(op, std::move(operands), dtype, std::move(shape));
}

TensorId convert(Builder& b, TensorId x, DType dtype) {
  return b[x].dtype == dtype ? x : pointwise(b, {ir::PointwiseKind::Cast}, {x}, dtype);
}

TensorId convert_for(Builder& b, TensorId x, DType compute) {
  return !b[x].is_number && compute_type(b[x].dtype) == compute ? x : convert(b, x, compute);
}

Shape broadcast_shapes(Builder& b, const Shape& first, const Shape& second) {
  const bool first_is_longer = first.size() >= second.size();
  Shape result = first_is_longer ? first : second;
  for (size_t back = 1; back <= std::min(first.size(), second.size()); ++back) {
    const Expr x = b.canonical(first[first.size() - back]);
    const Expr y = b.canonical(second[second.size() - back]);
    const bool x_is_one = b.default_of(x) == 1;
    const bool y_is_one = b.default_of(y) == 1;
    const bool x_stretches = x == Expr(1) || (x_is_one && !y_is_one);
    const bool y_stretches = y == Expr(1) || (y_is_one && !x_is_one);
    if (!(x_stretches ? b.unify(x, 1) : b.unify(y_stretches ? 1 : x, y))) {
      b.refuse("shapes {} and {} do not broadcast", b.describe(first), b.describe(second));
    }
    result[result.size() - back] = x_stretches ? y : x;
  }
  return result;
}

TensorId broadcast_to(Builder& b, TensorId x, const Shape& shape) {
  std::vector<int> result_dims = ir::other_dims(b[x].rank());
  for (int& dim : result_dims) dim += static_cast<int>(shape.size()) - b[x].rank();
  return broadcast_along(b, x, std::move(result_dims), shape);
}

TensorId broadcast_along(Builder& b, TensorId x, std::vector<int> result_dims, const Shape& shape) {
  if (!b[x].is_number && same_shape(b, x, shape)) return x;
  return b.add(ir::Broadcast{std::move(result_dims)}, {x}, b[x].dtype, shape);
}

TensorId filled(Builder& b, DType dtype, const Shape& shape, TensorId value) {
  if (b[value].rank() > 0) b.refuse("needs one value, and got shape {}", b.describe(b[value].shape));
  const auto constant = constant_of(b, value);
  if (constant && !is_floating(dtype) && dtype != DType::Bool) {
    const auto wide = std::get<double>(convert_number(*constant, DType::F64));
    const auto kept = std::get<double>(convert_number(convert_number(*constant, dtype), DType::F64));
    if (kept != std::trunc(wide)) b.refuse("the value {} does not fit {}", wide, name_of(dtype));
  }
  return broadcast_to(b, convert(b, value, dtype), shape);
}

TensorId reshaped(Builder& b, TensorId x, Shape shape) {
  return same_shape(b, x, shape) ? x : b.add(ir::Reshape{}, {x}, b[x].dtype, std::move(shape));
}

TensorId without_dim(Builder& b, TensorId x, int dim) {
  Shape shape = b[x].shape;
  shape.erase(shape.begin() + dim);
  return reshaped(b, x, std::move(shape));
}

TensorId with_unit_dim(Builder& b, TensorId x, int dim) {
  Shape shape = b[x].shape;
  shape.insert(shape.begin() + dim, 1);
  return broadcast_along(b, x, ir::other_dims(b[x].rank() + 1, {&dim, 1}), shape);
}

TensorId at_least_rank_1(Builder& b, TensorId x) { return b[x].rank() == 0 ? with_unit_dim(b, x, 0) : x; }

TensorId permuted(Builder& b, TensorId x, std::vector<int> dims) {
  if (std::ranges::is_sorted(dims)) return x;
  Shape shape;
  for (const int dim : dims) shape.push_back(b[x].shape[dim]);
  return b.add(ir::Permute{std::move(dims)}, {x}, b[x].dtype, std::move(shape));
}

TensorId sliced(Builder& b, TensorId x, int dim, const Expr& start, const Expr& extent, int64_t step) {
  Shape shape = b[x].shape;
  shape[dim] = extent;
  if (start == Expr(0) && step == 1 && same_shape(b, x, shape)) return x;
  return b.add(ir::Slice{dim, b.canonical(start), step}, {x}, b[x].dtype, std::move(shape));
}

TensorId reduced(Builder& b, ir::ReduceKind kind, TensorId x, std::vector<int> dims) {
  Shape shape;
  for (const int dim : ir::other_dims(b[x].rank(), dims)) shape.push_back(b[x].shape[dim]);
  if (ir::field_count(kind) > 1) shape.emplace_back(ir::field_count(kind));
  const DType dtype = kind == ir::ReduceKind::ArgMax ? DType::I64 : b[x].dtype;
  return b.add(ir::Reduce{kind, std::move(dims)}, {x}, dtype, std::move(shape));
}

int wrap_dim(const Builder& b, int dim, int rank) {
  const int count = std::max(rank, 1);
  if (dim < -count || dim >= count)
    b.refuse("dim {} is out of range; expected {} to {}", dim, -count, count - 1);
  return dim < 0 ? dim + count : dim;
}

std::vector<int> wrap_permutation(const Builder& b, std::string_view what, std::vector<int> dims, int rank) {
  const std::vector<int> given = dims;
  for (int& dim : dims) dim += dim < 0 ? rank : 0;
  if (std::ssize(dims) != rank || !ir::other_dims(rank, dims).empty()) {
    b.refuse("{} must list each of {} positions once, and is [{}]", what, rank, fmt::join(given, ", "));
  }
  return dims;
}

void unify_contracted_dims(Builder& b, TensorId left, TensorId right, std::string_view shapes) {
  const Shape depths{b[left].shape.back(), b[right].shape[std::max(b[right].rank() - 2, 0)]};
  if (!b.unify(depths[0], depths[1]))
    b.refuse("shapes {} differ in the dim to contract, whose extents are {}", shapes, b.describe(depths));
}

}  // namespace meshfuse::ops
