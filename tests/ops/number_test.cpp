#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "ops/narrow_float.h"
#include "ops/number_evaluation.h"

namespace meshfuse::ops {
namespace {

using Kind = ir::PointwiseKind;

// Every value comes back, each midpoint goes to its even neighbour, and the floats beside it to the nearer.
TEST(NarrowFloats, RoundToNearestEvenAtEveryValue) {
  for (const DType dtype : {DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2}) {
    const int sign = 1 << ((8 * size_of(dtype)) - 1);
    for (std::uint16_t bits = 0; decode_narrow(bits, dtype) < largest_finite(dtype); ++bits) {
      const float low = decode_narrow(bits, dtype);
      const float high = decode_narrow(bits + 1, dtype);
      const float middle = low + ((high - low) / 2);
      ASSERT_EQ(encode_narrow(low, dtype), bits);
      ASSERT_EQ(encode_narrow(-low, dtype), bits | sign);
      ASSERT_EQ(encode_narrow(middle, dtype), bits + (bits & 1));
      ASSERT_EQ(encode_narrow(std::nextafter(middle, low), dtype), bits);
      ASSERT_EQ(encode_narrow(std::nextafter(middle, high), dtype), bits + 1);
    }
  }
}

TEST(NarrowFloats, HaveTheirFormatsRanges) {
  EXPECT_EQ(largest_finite(DType::F16), 65504);
  EXPECT_EQ(largest_finite(DType::BF16), 0x1.FEp127);
  EXPECT_EQ(largest_finite(DType::F8E4M3), 448);
  EXPECT_EQ(largest_finite(DType::F8E5M2), 57344);
  EXPECT_EQ(decode_narrow(1, DType::F16), 0x1p-24F);
  EXPECT_EQ(decode_narrow(1, DType::F8E4M3), 0x1p-9F);
  EXPECT_EQ(convert_number(65520.0, DType::F16), Number(std::numeric_limits<double>::infinity()));
  EXPECT_EQ(convert_number(464.0, DType::F8E4M3), Number(448.0));
  EXPECT_TRUE(std::isnan(std::get<double>(convert_number(465.0, DType::F8E4M3))));
}

TEST(Numbers, IntegerArithmeticNeverTraps) {
  constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
  struct Case {
    Kind kind;
    int64_t a, b, expected;
    DType dtype = DType::I64;
  };
  for (const Case& c : {Case{Kind::FloorDivide, -7, 2, -4},
                        {Kind::Remainder, 7, -2, -1},
                        {Kind::Fmod, -7, 2, -1},
                        {Kind::FloorDivide, 7, 0, 0},
                        {Kind::Remainder, 7, 0, 0},
                        {Kind::Fmod, 7, 0, 0},
                        {Kind::FloorDivide, kLeast, -1, kLeast},
                        {Kind::Remainder, kLeast, -1, 0},
                        {Kind::Pow, -1, -3, -1},
                        {Kind::Pow, 2, -1, 0},
                        {Kind::Pow, 2, 64, 0},
                        {Kind::Add, 127, 1, -128, DType::I8},
                        {Kind::Sub, 0, 1, 255, DType::U8}}) {
    EXPECT_EQ(evaluate_number(c.kind, std::array<Number, 2>{c.a, c.b}, c.dtype), Number(c.expected))
        << name_of(c.kind) << " " << c.a << " " << c.b;
  }
}

TEST(Numbers, FloatsBecomeIntegersWithoutUndefinedCases) {
  EXPECT_EQ(convert_number(-2.9, DType::I32), Number(int64_t{-2}));
  EXPECT_EQ(convert_number(1e30, DType::I32), Number(int64_t{2147483647}));
  EXPECT_EQ(convert_number(std::nan(""), DType::I64), Number(int64_t{0}));
  EXPECT_EQ(convert_number(std::nan(""), DType::Bool), Number(true));
}

}  // namespace
}  // namespace meshfuse::ops
