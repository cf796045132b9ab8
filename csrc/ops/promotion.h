#pragma once

#include <span>

#include "ops/builder.h"

namespace meshfuse::ops {

inline bool is_integer(DType dtype) { return !is_floating(dtype) && dtype != DType::Bool; }
inline bool is_fp8(DType dtype) { return is_floating(dtype) && size_of(dtype) == 1; }

/// PyTorch's `result_type`. Tensors with dims decide; tensors of rank 0, and then numbers, count only
/// where they are of a higher kind (bool, integer, float). Numbers alone keep Python's types.
DType result_type(const Builder& b, std::span<const TensorId> operands);

/// The same, for ops such as `div` and `exp` that turn integers into floats.
DType floating_result_type(const Builder& b, std::span<const TensorId> operands);

/// The type that sums, maxima and minima of `dtype` are kept in.
DType accumulator_type(DType dtype);

}  // namespace meshfuse::ops
