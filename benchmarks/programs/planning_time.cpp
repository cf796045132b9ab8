// The CPU time from reading each program file to having its plan, or its cubins, for sm_90.
#include <fstream>

#include "measure.h"
#include "meshfuse/planner.h"

namespace meshfuse::benchmark {
namespace {

/// Not from getrusage, whose figure starts at that of the process that ran this one.
std::int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  std::int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

void time_each(Words arguments) {
  const bool to_cubin = std::string_view(arguments[0]) == "cubin";
  const PlanOptions options{.rank = std::stoi(arguments[1])};
  for (const char* path : arguments.subspan(2)) {
    const double start = cpu_seconds();
    const Planner planner(read_program_file(path));
    const size_t steps =
        to_cubin ? planner.emit(EmitFormat::Cubin, options).size() : planner.describe(options).steps.size();
    const double seconds = cpu_seconds() - start;
    fmt::print("{{\"seconds\": {}, \"steps\": {}, \"peak_bytes\": {}}}\n", seconds, steps,
               peak_resident_bytes());
  }
}

}  // namespace
}  // namespace meshfuse::benchmark

int main(int argc, char** argv) {
  using namespace meshfuse::benchmark;
  return run_main({argv, argv + argc}, 3, "plan|cubin RANK FILE...", time_each);
}
