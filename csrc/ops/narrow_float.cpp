#include "ops/narrow_float.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "support/check.h"

namespace meshfuse::ops {
namespace {

using std::uint32_t;

constexpr int kFloatMantissaBits = 23;
constexpr int kFloatBias = 127;

struct NarrowFormat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  uint32_t nan() const { return sign_bit() - 1; }
  /// The first magnitude that is not finite.
  uint32_t overflow() const { return has_infinity ? sign_bit() - (1U << mantissa_bits) : nan(); }
};

NarrowFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::F16: return {5, 10, true};
    case DType::BF16: return {8, 7, true};
    case DType::F8E4M3: return {4, 3, false};
    case DType::F8E5M2: return {5, 2, true};
    default: internal_error("{} is not a narrow float", name_of(dtype));
  }
}

uint32_t shift_right_to_nearest_even(uint32_t value, int shift) {
  if (shift > 31) return 0;
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

}  // namespace

std::uint16_t encode_narrow(float value, DType dtype) {
  const NarrowFormat format = format_of(dtype);
  const uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  if (std::isnan(value)) return static_cast<std::uint16_t>(sign | format.nan());

  // Rebase the exponent field; below the smallest normal, shift further instead. A carry out of the
  // mantissa lands in the exponent, as it should.
  const auto bits = std::bit_cast<uint32_t>(std::fabs(value));
  const int field = std::max(static_cast<int>(bits >> kFloatMantissaBits), 1);
  const int exponent = field - kFloatBias + format.bias();
  const int kept_exponent = std::max(exponent, 1);
  const uint32_t rebased = bits - (static_cast<uint32_t>(field - kept_exponent) << kFloatMantissaBits);
  const int shift = kFloatMantissaBits - format.mantissa_bits + kept_exponent - exponent;
  return static_cast<std::uint16_t>(sign |
                                    std::min(shift_right_to_nearest_even(rebased, shift), format.overflow()));
}

float decode_narrow(std::uint16_t bits, DType dtype) {
  const NarrowFormat format = format_of(dtype);
  const uint32_t magnitude = bits & (format.sign_bit() - 1);
  float value = std::numeric_limits<float>::quiet_NaN();
  if (magnitude < format.overflow()) {
    // Read as an f32 with the same fields, the value is too small by the difference of the biases.
    const auto scale = static_cast<uint32_t>(2 * kFloatBias - format.bias()) << kFloatMantissaBits;
    value = std::bit_cast<float>(magnitude << (kFloatMantissaBits - format.mantissa_bits)) *
            std::bit_cast<float>(scale);
  } else if (magnitude == format.overflow() && format.has_infinity) {
    value = std::numeric_limits<float>::infinity();
  }
  return (bits & format.sign_bit()) != 0 ? -value : value;
}

double largest_finite(DType dtype) {
  if (dtype == DType::F64) return std::numeric_limits<double>::max();
  if (dtype == DType::F32) return std::numeric_limits<float>::max();
  return decode_narrow(static_cast<std::uint16_t>(format_of(dtype).overflow() - 1), dtype);
}

double epsilon_of(DType dtype) {
  if (dtype == DType::F64) return std::numeric_limits<double>::epsilon();
  if (dtype == DType::F32) return std::numeric_limits<float>::epsilon();
  return std::ldexp(1.0, -format_of(dtype).mantissa_bits);
}

}  // namespace meshfuse::ops
