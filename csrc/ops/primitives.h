#pragma once

#include <span>

#include "ops/builder.h"

// The steps that op builders share. Each adds primitives with no promotion of its own, and returns
// its operand where it would change nothing.
namespace meshfuse::ops {

TensorId number(Builder& b, const Number& value);
TensorId size_number(Builder& b, const Expr& size);
std::optional<Number> constant_of(const Builder& b, TensorId x);

/// Broadcasts the tensors among `operands` together. Numbers alone give a number, and constants a constant.
TensorId pointwise(Builder& b, ir::Pointwise op, std::vector<TensorId> operands, DType dtype);
TensorId convert(Builder& b, TensorId x, DType dtype);
/// `x` as an operand of an op that works in `compute`. A narrow float needs no cast to meet an f32.
TensorId convert_for(Builder& b, TensorId x, DType compute);

/// The shape that both broadcast to, aligned at their last dims.
Shape broadcast_shapes(Builder& b, const Shape& first, const Shape& second);
/// `x` must broadcast to `shape`, aligned at the last dims. A number becomes a tensor.
TensorId broadcast_to(Builder& b, TensorId x, const Shape& shape);
/// Dim i of `x` becomes dim `result_dims[i]` of `shape`.
TensorId broadcast_along(Builder& b, TensorId x, std::vector<int> result_dims, const Shape& shape);
/// A tensor of one value, given as a number or a tensor of rank 0.
TensorId filled(Builder& b, DType dtype, const Shape& shape, TensorId value);

TensorId reshaped(Builder& b, TensorId x, Shape shape);
/// `dim` must have extent 1.
TensorId without_dim(Builder& b, TensorId x, int dim);
TensorId with_unit_dim(Builder& b, TensorId x, int dim);
/// PyTorch indexes, scans and sorts a tensor of rank 0 as if it had shape [1].
TensorId at_least_rank_1(Builder& b, TensorId x);
TensorId permuted(Builder& b, TensorId x, std::vector<int> dims);
TensorId sliced(Builder& b, TensorId x, int dim, const Expr& start, const Expr& extent, int64_t step = 1);
/// The states of a reduction of `x`, which is in its accumulator type already.
TensorId reduced(Builder& b, ir::ReduceKind kind, TensorId x, std::vector<int> dims);

/// A dim that may count back from the end. As in PyTorch, rank 0 accepts 0 and -1.
int wrap_dim(const Builder& b, int dim, int rank);
/// Wraps each dim, and refuses anything but a permutation of `rank` dims.
std::vector<int> wrap_permutation(const Builder& b, std::string_view what, std::vector<int> dims, int rank);
/// Refuses factors of a matrix product whose dims to contract differ. `shapes` describes both, for the error.
void unify_contracted_dims(Builder& b, TensorId left, TensorId right, std::string_view shapes);

}  // namespace meshfuse::ops
