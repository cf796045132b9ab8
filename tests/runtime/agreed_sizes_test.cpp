#include "runtime/agreed_sizes.h"

#include <gtest/gtest.h>

#include <array>

namespace meshfuse {
namespace {

TEST(AgreedSizes, ForgetsNoneAndMistakesFew) {
  constexpr std::int64_t kCount = 100000;
  const auto count_known = [](const AgreedSizes& agreed, std::int64_t columns) {
    std::int64_t known = 0;
    for (std::int64_t rows = 0; rows < kCount; ++rows)
      known += agreed.contains(std::array{rows, columns}) ? 1 : 0;
    return known;
  };
  AgreedSizes agreed;
  for (std::int64_t rows = 0; rows < kCount; ++rows) {
    if (rows == 4096) {
      EXPECT_EQ(count_known(agreed, 9), 0);
    }
    agreed.add(std::array<std::int64_t, 2>{rows, 8});
  }
  EXPECT_EQ(count_known(agreed, 8), kCount);
  EXPECT_LT(count_known(agreed, 9), kCount / 500);
}

}  // namespace
}  // namespace meshfuse
