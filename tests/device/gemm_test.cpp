#include <cmath>
#include <cstring>

#include "device/half.h"
#include "device/test_kernels.h"

namespace meshfuse::testing {
namespace {

TEST(Half, RoundsToNearestEven) {
  const auto half = [](float x) { return std::bit_cast<std::uint16_t>(Half(x)); };
  const auto value = [](int bits) {
    return static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
  };
  EXPECT_EQ(value(1), 0x1p-24F);
  EXPECT_EQ(value(0xfbff), -65504);
  for (int bits = 0; bits < 0x7bff; ++bits) {
    const float middle = (value(bits) + value(bits + 1)) / 2;
    ASSERT_EQ(half(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(half(middle), bits + bits % 2);
    ASSERT_EQ(half(std::nextafter(middle, 1e9F)), bits + 1);
  }
  EXPECT_EQ(half(65519), 0x7bff);
  EXPECT_EQ(half(65520), 0x7c00);
  EXPECT_TRUE(std::isnan(value(half(NAN))) && std::isnan(static_cast<float>(BFloat16(NAN))));
  EXPECT_EQ(static_cast<float>(BFloat16(257)), 256);
  EXPECT_EQ(static_cast<float>(BFloat16(259)), 260);
}

std::string encode(const std::vector<float>& values, DType dtype) {
  std::string bytes;
  const auto append = [&](auto value) { bytes.append(reinterpret_cast<const char*>(&value), sizeof value); };
  for (const float value : values) {
    if (dtype == DType::F64) append(double{value});
    if (dtype == DType::F32) append(value);
    if (dtype == DType::F16) append(Half(value));
    if (dtype == DType::BF16) append(BFloat16(value));
  }
  return bytes;
}

/// Small integers, whose sums are exact, with gaps between lines and batches.
struct TestMatrix {
  GemmMatrix view;
  std::vector<float> values;

  TestMatrix(int batches, int rows, int columns, bool row_major, int seed) {
    const std::int64_t pitch = (row_major ? columns : rows) + seed;
    view = {nullptr, row_major ? pitch : 1, row_major ? 1 : pitch, pitch * (row_major ? rows : columns) + 1};
    values.resize(batches * view.batch_stride + 1);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((i * i + seed) % 7) - 3;
  }
  float& at(int batch, int row, int column) {
    return values.at(batch * view.batch_stride + row * view.row_stride + column * view.column_stride);
  }
};

class Gemms : public ::testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::Cuda && Device::gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }

  /// The bits of `variant` choose each matrix's order, a bias, odd addresses and a shared b.
  static void check(DType operand, DType result_type, std::array<int, 4> sizes, int variant) {
    const auto has = [&](int bit) { return (variant >> bit & 1) != 0; };
    const auto [batches, m, n, k] = sizes;
    TestMatrix a(batches, m, k, has(0), 0), b(batches, k, n, has(1), 1),
        c(batches, m, n, has(2) || has(3), 2);
    TestMatrix bias(1, 1, n, true, 3);
    if (has(5)) b.view.batch_stride = 0;

    const Device device = Device::open({.kind = GetParam()});
    std::vector<void*> blocks;
    const auto upload = [&](TestMatrix& matrix, DType dtype) {
      const std::string bytes = encode(matrix.values, dtype);
      matrix.view.data = static_cast<char*>(blocks.emplace_back(device.allocate(bytes.size() + 8))) +
                         (has(4) ? size_of(dtype) : 0);
      device.copy_from_host(matrix.view.data, bytes.data(), bytes.size());
      return matrix.view;
    };
    const size_t workspace = has(0) ? device.impl().gemm_workspace_bytes() : 0;
    device.impl().gemm({operand, result_type, batches, m, n, k, upload(a, operand), upload(b, operand),
                        upload(c, result_type), has(3) ? upload(bias, result_type).data : nullptr,
                        blocks.emplace_back(device.allocate(workspace)), workspace},
                       nullptr);

    for (int at = 0; at < batches * m * n; ++at) {
      const int batch = at / (m * n), i = at / n % m, j = at % n;
      float& sum = c.at(batch, i, j) = has(3) ? bias.at(0, 0, j) : 0;
      for (int p = 0; p < k; ++p) sum += a.at(batch, i, p) * b.at(batch, p, j);
    }
    const std::string expected = encode(c.values, result_type);
    std::string actual(expected.size(), '\0');
    device.copy_to_host(actual.data(), c.view.data, actual.size());
    EXPECT_TRUE(actual == expected) << name_of(operand) << " " << ::testing::PrintToString(sizes)
                                    << " variant " << variant;
    for (void* block : blocks) device.free(block);
  }
};

TEST_P(Gemms, TakeEveryLayout) {
  for (const std::array sizes :
       {std::array{2, 5, 11, 3}, {1, 1, 4, 6}, {3, 4, 1, 1}, {2, 3, 5, 0}, {1, 0, 2, 2}, {0, 2, 2, 2}}) {
    for (int variant = 0; variant < 64; ++variant) check(DType::F32, DType::F32, sizes, variant);
  }
  check(DType::F32, DType::F32, {1, 261, 9, 300}, 9);
  check(DType::F32, DType::F32, {65537, 1, 2, 1}, 31);
}

TEST_P(Gemms, TakeEveryType) {
  using enum DType;
  for (const auto& [operand, result] :
       {std::pair{F64, F64}, {F16, F16}, {BF16, BF16}, {F16, F32}, {BF16, F32}}) {
    for (const int variant : {2, 9, 27}) check(operand, result, {2, 6, 9, 700}, variant);
    check(operand, result, {1, 2, 3, 0}, 8);
  }
  EXPECT_THAT([] { check(F32, BF16, {1, 1, 1, 1}, 0); }, FailsWith("got f32 to bf16"));
}

INSTANTIATE_TEST_SUITE_P(Emulator, Gemms, ::testing::Values(DeviceKind::Emulator));
INSTANTIATE_TEST_SUITE_P(Cuda, Gemms, ::testing::Values(DeviceKind::Cuda));

}  // namespace
}  // namespace meshfuse::testing
