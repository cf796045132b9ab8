#pragma once

#include <cstdint>

#include "meshfuse/dtype.h"

// Host conversions for f16, bf16 and the two fp8 types.
namespace meshfuse::ops {

/// Rounds to nearest even. Overflow gives infinity, or NaN for e4m3, which has none.
std::uint16_t encode_narrow(float value, DType dtype);
float decode_narrow(std::uint16_t bits, DType dtype);

/// The largest finite value of any floating dtype.
double largest_finite(DType dtype);
/// The gap between 1 and the next value of any floating dtype.
double epsilon_of(DType dtype);

}  // namespace meshfuse::ops
