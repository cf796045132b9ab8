// The host's time for one call of a one-kernel program. To leave the driver's own time out, run it on
// the stand-in: LD_LIBRARY_PATH=build/stand_ins MESHFUSE_STAND_IN=noop build/benchmarks/host_overhead
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "meshfuse/executor.h"
#include "meshfuse/program_text.h"

namespace mf = meshfuse;

namespace {

constexpr int kBatches = 51, kCallsPerBatch = 64;
constexpr std::int64_t kColumns = 256, kRows = 4200, kMostRows = kRows + (kBatches + 1) * kCallsPerBatch;

constexpr std::string_view kProgram = R"(
t = dim(4096)
scale = scalar(1.0)
x = input(bf16, [t, 256])
b = input(bf16, [256])
y = gelu(x + b) * scale
output(y)
)";

/// Prints the median batch's time for each `call(number)`. The first batch only warms up.
template <typename Call>
void measure(std::string_view name, const mf::Executor& executor, const Call& call) {
  std::vector<double> microseconds;
  for (int batch = 0; batch <= kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCallsPerBatch; ++i) call(batch * kCallsPerBatch + i);
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    if (batch > 0) microseconds.push_back(time.count() / kCallsPerBatch);
    executor.synchronize();
  }
  std::ranges::sort(microseconds);
  fmt::print("{:44}{:8.3f} us\n", name, microseconds[kBatches / 2]);
}

void measure_all() {
  const mf::Device device = mf::Device::open({.kind = mf::DeviceKind::Cuda});
  const mf::Executor executor(mf::read_program(kProgram), device);
  const auto zeros = [&](std::vector<std::int64_t> shape) {
    return upload(device, mf::HostTensor::zeros(mf::DType::BF16, std::move(shape)));
  };
  const mf::DeviceTensor b = zeros({kColumns}), other_b = zeros({kColumns});
  mf::DeviceTensor x = zeros({kMostRows, kColumns}), y = zeros({kMostRows, kColumns});
  x.shape[0] = y.shape[0] = kRows;
  fmt::print("{}\n", device.description());

  mf::BoundCall call = executor.bind({{"x", x}, {"b", b}}, {{"y", y}});
  measure("bound call", executor, [&](int) { call.run(); });
  measure("bound call, new pointer and scalar", executor, [&](int i) {
    call.set_input("b", i % 2 == 0 ? b.data : other_b.data);
    call.set_scalar("scale", i * 0.5);
    call.run();
  });
  measure("run_into", executor, [&](int) { executor.run_into({{"x", x}, {"b", b}}, {{"y", y}}); });
  measure("run_into, a size never seen before", executor, [&](int i) {
    x.shape[0] = y.shape[0] = kRows + 1 + i;
    executor.run_into({{"x", x}, {"b", b}}, {{"y", y}});
  });
  const mf::CacheStatistics statistics = executor.statistics();
  fmt::print("{} plans served {} signatures\n", statistics.plans, statistics.calls);
}

}  // namespace

int main() {
  try {
    measure_all();
  } catch (const mf::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
