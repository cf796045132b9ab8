// The emulator's least CPU time for a warm run of a program, with every check and count on.
#include "measure.h"
#include "meshfuse/executor.h"

namespace meshfuse::benchmark {
namespace {

void time_emulator(Words arguments) {
  const Fusion fusion = read_sized(arguments[0], arguments[1]);
  const Executor executor(fusion, Device::open({.kind = DeviceKind::Emulator}));
  const DeviceTensors inputs = executor.scatter(random_inputs(fusion));
  BoundCall call = executor.bind(inputs);
  std::vector<double> seconds(3);
  std::ranges::generate(seconds, [&] {
    const double start = cpu_seconds();
    call.profile();
    return cpu_seconds() - start;
  });
  fmt::print("{{\"seconds\": {}}}\n", std::ranges::min(seconds));
}

}  // namespace
}  // namespace meshfuse::benchmark

int main(int argc, char** argv) {
  using namespace meshfuse::benchmark;
  return run_main({argv, argv + argc}, 2, "FILE SIZES", time_emulator);
}
