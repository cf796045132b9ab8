// The host's time and heap allocations for one call of a one-kernel program, and for a raw cuLaunchKernel.
// To leave the driver's own time out: LD_LIBRARY_PATH=build/stand_ins MESHFUSE_STAND_IN=noop
#include <array>
#include <chrono>
#include <cstdlib>

#include "device/cuda/driver.h"
#include "device/cuda/nvrtc.h"
#include "measure.h"
#include "meshfuse/executor.h"

namespace {
thread_local std::int64_t allocations = 0;
}

// The library's allocations come here too. Inlining would make GCC pair malloc with operator delete.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  return memory != nullptr ? memory : throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

namespace meshfuse::benchmark {
namespace {

// A batch is too short to fill the GPU's queue, so no launch waits for a kernel.
constexpr int kBatches = 51, kCallsPerBatch = 64;
constexpr std::int64_t kColumns = 256, kRows = 4200;
constexpr std::int64_t kMostRows = kRows + std::int64_t{kBatches + 1} * kCallsPerBatch;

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
void measure(std::string_view name, const Executor& executor, const Call& call) {
  std::vector<double> seconds;
  std::int64_t allocated = 0;
  for (int batch = 0; batch <= kBatches; ++batch) {
    allocations = 0;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCallsPerBatch; ++i) call(batch * kCallsPerBatch + i);
    const Seconds time = std::chrono::steady_clock::now() - start;
    if (batch > 0) {
      allocated += allocations;
      seconds.push_back(time.count() / kCallsPerBatch);
    }
    executor.synchronize();
  }
  fmt::print("{{\"call\": \"{}\", \"seconds\": {}, \"allocations\": {}, \"plans\": {}}}\n", name,
             median(seconds), static_cast<double>(allocated) / (kBatches * kCallsPerBatch),
             executor.statistics().plans);
}

/// Of a kernel that does nothing, with parameters like the program's.
void measure_raw_launch(const Executor& executor, void* memory) {
  const cuda::Context context(executor.device().ordinal());
  const cuda::ContextScope scope(context);
  const NvrtcOutput compiled = compile_with_nvrtc(
      "KERNEL(128) void nothing(Global<u16> x, Global<u16> b, Global<u16> y, i32 t, f32 scale) {}",
      Target::named(executor.device().arch()));
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  context.driver.ModuleLoadData(&module, compiled.cubin.data());
  context.driver.ModuleGetFunction(&function, module, "nothing");
  std::int32_t rows = kRows;
  float scale = 1;
  void* pointer = static_cast<void*>(&memory);
  std::array<void*, 5> arguments{pointer, pointer, pointer, &rows, &scale};
  measure("raw", executor, [&](int) {
    context.driver.LaunchKernel(function, 1024, 1, 1, 128, 1, 1, 0, nullptr, arguments.data(), nullptr);
  });
}

void measure_calls(Words /*arguments*/) {
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program(kProgram), device);
  const auto zeros = [&](std::vector<std::int64_t> shape) {
    return upload(device, HostTensor::zeros(DType::BF16, std::move(shape)));
  };
  const DeviceTensor b = zeros({kColumns}), other_b = zeros({kColumns});
  DeviceTensor x = zeros({kMostRows, kColumns}), y = zeros({kMostRows, kColumns});
  x.shape[0] = y.shape[0] = kRows;

  BoundCall call = executor.bind({{"x", x}, {"b", b}}, {{"y", y}});
  measure_raw_launch(executor, y.data);
  measure("bound", executor, [&](int) { call.run(); });
  measure("rebound", executor, [&](int i) {
    call.set_input("b", i % 2 == 0 ? b.data : other_b.data);
    call.set_scalar("scale", i * 0.5);
    call.run();
  });
  measure("run_into", executor, [&](int) { executor.run_into({{"x", x}, {"b", b}}, {{"y", y}}); });
  measure("new_size", executor, [&](int i) {
    x.shape[0] = y.shape[0] = kRows + 1 + i;
    executor.run_into({{"x", x}, {"b", b}}, {{"y", y}});
  });
}

}  // namespace
}  // namespace meshfuse::benchmark

int main(int argc, char** argv) {
  using namespace meshfuse::benchmark;
  return run_main({argv, argv + argc}, 0, "", measure_calls);
}
