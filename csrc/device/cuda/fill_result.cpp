#include "device/cuda/fill_result.h"

#include <fmt/core.h>

namespace meshfuse::cuda {
namespace {

constexpr int kFillThreads = 256;

KernelSource fill_source(int element_bytes) {
  constexpr std::string_view kText = R"(
KERNEL({1}) void fill_result(Global<u{0}> result, Global<const u{0}> bias, i32 has_bias, i64 m, i64 n,
                                i64 row_stride, i64 batch_stride) {{
  const i64 i = i64{{blockIdx.x}} * {1} + threadIdx.x;
  if (i >= m * n) return;
  const u{0} value = has_bias ? load_global<u{0}>(bias, i % n) : 0;
  store_global(result, blockIdx.y * batch_stride + i / n * row_stride + i % n, value);
}}
)";
  return {.name = "fill_result",
          .text = fmt::format(kText, 8 * element_bytes, kFillThreads),
          .block = {kFillThreads, 1, 1}};
}

}  // namespace

void FillResult::operator()(const Gemm& gemm, Stream stream) {
  std::shared_ptr<const Kernel>& kernel = kernels_[size_of(gemm.result_type)];
  if (!kernel) kernel = device_.compile(std::array{fill_source(size_of(gemm.result_type))})[0];
  Gemm values = gemm;
  std::int32_t has_bias = gemm.bias != nullptr ? 1 : 0;
  std::array<void*, 7> arguments{static_cast<void*>(&values.result.data),
                                 static_cast<void*>(&values.bias),
                                 &has_bias,
                                 &values.m,
                                 &values.n,
                                 &values.result.row_stride,
                                 &values.result.batch_stride};
  kernel->launch({(gemm.m * gemm.n + kFillThreads - 1) / kFillThreads, gemm.batches, 1}, arguments.data(),
                 stream, {});
}

}  // namespace meshfuse::cuda
