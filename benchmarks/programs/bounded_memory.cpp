// A process's resident memory while it runs SHAPES different shapes, and then KERNELS different kernels.
// With LD_LIBRARY_PATH=build/stand_ins MESHFUSE_STAND_IN=noop,blank_cubins nothing is compiled or launched,
// so that it is meshfuse's own memory, without the driver's or NVRTC's.
#include <unistd.h>

#include <fstream>

#include "measure.h"
#include "runtime/programs/new_work.h"
#include "stand_ins/counts.h"

namespace meshfuse::benchmark {
namespace {

double resident_mebibytes() {
  double mapped_pages = 0, resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize() / (1 << 20);
}

Progress at_each_tenth(std::string_view what, int count) {
  return [what, tenth = std::max(count / 10, 1)](int done) {
    if (done % tenth == 0)
      fmt::print("{{\"{}\": {}, \"resident_mib\": {:.1f}}}\n", what, done, resident_mebibytes());
  };
}

void watch_memory(Words arguments) {
  setenv("MESHFUSE_CACHE_MB", "0", 1);  // these kernels would push useful ones off the disk
  const int shapes = std::stoi(arguments[0]), kernels = std::stoi(arguments[1]);
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const CacheStatistics seen = run_new_shapes(device, shapes, at_each_tenth("shapes", shapes));
  fmt::print("{{\"distributions\": {}, \"plans\": {}, \"calls\": {}}}\n", seen.distributions, seen.plans,
             seen.calls);
  run_new_kernels(device, kernels, at_each_tenth("kernels", kernels));
  if (const stand_in::Counts* counts = stand_in::counts()) {
    fmt::print("{{\"device\": \"stand-in, not a GPU\", \"module_loads\": {}, \"module_unloads\": {}}}\n",
               counts->module_loads.load(), counts->module_unloads.load());
  }
}

}  // namespace
}  // namespace meshfuse::benchmark

int main(int argc, char** argv) {
  using namespace meshfuse::benchmark;
  return run_main({argv, argv + argc}, 2, "SHAPES KERNELS", watch_memory);
}
