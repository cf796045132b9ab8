// Elements a second on the emulator, with all its checks, by the processor time of the one thread that
// runs it; and the wall time of planning and compiling each program. Run it with MESHFUSE_CACHE_MB=0.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>

#include "meshfuse/executor.h"
#include "meshfuse/program_text.h"
#include "meshfuse/reference.h"

namespace mf = meshfuse;

namespace {

constexpr std::int64_t kSide = 2048;

void measure_emulator(std::string_view expression) {
  const std::string program =
      fmt::format("x = input(bf16, [{0}, {0}])\nb = input(bf16, [{0}])\ny = {1}\noutput(y, order=[0, 1])\n",
                  kSide, expression);
  const mf::Fusion fusion = mf::read_program(program);
  const mf::Executor executor(fusion, mf::Device::open({.kind = mf::DeviceKind::Emulator}));
  const mf::DeviceTensors inputs = executor.scatter(mf::random_inputs(fusion));

  const auto start = std::chrono::steady_clock::now();
  mf::BoundCall call = executor.bind(inputs);
  const std::chrono::duration<double, std::milli> compiling = std::chrono::steady_clock::now() - start;

  std::array<double, 7> seconds{};
  for (double& time : seconds) {
    const std::clock_t before = std::clock();
    call.run();
    time = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  }
  std::ranges::sort(seconds);
  fmt::print("{:24}{:8.1f} M elements/s{:8.0f} ms to compile\n", expression,
             kSide * kSide / seconds[seconds.size() / 2] / 1e6, compiling.count());
}

}  // namespace

int main() try {
  for (const char* expression :
       {"x + b", "gelu(x + b)", "rms_norm(x, b, 1e-6)", "softmax(x, 1)", "transpose(x, 0, 1)"}) {
    measure_emulator(expression);
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
