#include <algorithm>

#include "actions.h"
#include "console.h"
#include "launch.h"
#include "refuse.h"

namespace meshfuse::command {
namespace {

constexpr int kRepeatsOnGpu = 20;
constexpr int kRepeatsOnEmulator = 3;

/// What a communication receives; else the tensors that the step touches, each counted whole and once.
std::int64_t bytes_of(const StepDescription& step) {
  std::int64_t bytes = 0;
  for (const TensorUse& tensor : step.tensors) bytes += tensor.local_bytes;
  return step.bytes_received.value_or(bytes);
}

double median_seconds(const std::vector<PlanDescription>& runs, size_t step) {
  std::vector<double> seconds(runs.size());
  std::ranges::transform(runs, seconds.begin(),
                         [&](const auto& run) { return run.steps[step].measured_seconds.value_or(0); });
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

void print_timing(std::string_view label, double seconds, std::int64_t bytes) {
  const double rate = seconds > 0 ? static_cast<double>(bytes) / seconds : 0;
  print_message(stdout,
                fmt::format("{:>12.1f} {:>14} {:>10.2f}  {}", seconds * 1e6, bytes, rate / 1e9, label));
}

void print_timings(const std::vector<PlanDescription>& runs, const Communicator& communicator) {
  fmt::print("device: {}\nrank 0, median of {} runs\n", describe_ranks(communicator), runs.size());
  if (communicator.device().kind() == DeviceKind::Emulator)
    fmt::print("These are the emulator's times, and say nothing of a GPU's.\n");
  else
    fmt::print("Each run starts from a cold L2, on a stream that is kept busy.\n");
  fmt::print("{:>12} {:>14} {:>10}\n", "microseconds", "bytes", "GB/s");
  double total_seconds = 0;
  std::int64_t total_bytes = 0;
  for (size_t i = 0; i < runs[0].steps.size(); ++i) {
    const StepDescription& step = runs[0].steps[i];
    const double seconds = median_seconds(runs, i);
    print_timing(step.label, seconds, bytes_of(step));
    total_seconds += seconds;
    total_bytes += bytes_of(step);
  }
  print_timing("total", total_seconds, total_bytes);
}

void bench_rank(const Fusion& fusion, const HostTensors& inputs, const Options& options,
                const Communicator& communicator) {
  const auto progress = [&](const std::string& line) {
    if (communicator.rank() == 0) print_message(stderr, line);
  };
  const int repeats = options.repeats.value_or(
      communicator.device().kind() == DeviceKind::Cuda ? kRepeatsOnGpu : kRepeatsOnEmulator);
  const SizeValues sizes = fusion.default_sizes();
  const Executor executor(fusion, communicator, {.strict_communication = options.strict});
  const DeviceTensors pieces = executor.scatter(inputs, sizes);
  progress("compiling");
  BoundCall call = executor.bind(pieces, {}, {.sizes = sizes});
  if (options.tune) {
    const TuningTrial best = call.tune(repeats, [&](const TuningTrial& trial) {
      progress(
          fmt::format("tuning: variant {} takes {:.1f} microseconds", trial.variant, trial.seconds * 1e6));
    });
    progress(fmt::format("tuning: keeping variant {}", best.variant));
  }

  progress("warming up");
  call.profile();
  std::vector<PlanDescription> runs;
  for (int run = 0; run < repeats; ++run) {
    if (run % std::max(repeats / 4, 1) == 0) progress(fmt::format("run {} of {}", run + 1, repeats));
    runs.push_back(call.profile());
  }
  executor.synchronize();
  if (communicator.rank() == 0) print_timings(runs, communicator);
}

}  // namespace

void bench(const Fusion& fusion, const Options& options) {
  const HostTensors inputs = load_inputs(fusion, options);
  on_each_rank(fusion.world_size(), options,
               [&](const Communicator& communicator) { bench_rank(fusion, inputs, options, communicator); });
}

}  // namespace meshfuse::command
