#pragma once

#include <span>

#include "ir/op.h"

// Host arithmetic on numbers. A number of a floating dtype is a double that the dtype can hold, one of
// an integer dtype is an int64_t in its range, and a bool is a bool. Nothing here allocates.
namespace meshfuse::ops {

/// `value` as a cast to `dtype` leaves it.
Number convert_number(const Number& value, DType dtype);

/// The value of a Pointwise tensor of `dtype` whose operands are all numbers.
Number evaluate_number(ir::PointwiseKind kind, std::span<const Number> operands, DType dtype);

/// Bool, I64 or F64.
DType dtype_of(const Number& value);

}  // namespace meshfuse::ops
