#include <algorithm>
#include <array>
#include <numeric>

#include "actions.h"
#include "console.h"
#include "inputs.h"
#include "launch.h"
#include "output_files.h"
#include "refuse.h"

namespace meshfuse::command {
namespace {

constexpr int kRepeatsOnGpu = 20;
constexpr int kRepeatsOnEmulator = 3;

/// What a communication receives; else the tensors that the step touches, each counted whole and once.
std::int64_t bytes_of(const StepDescription& step) {
  std::int64_t bytes = 0;
  for (const TensorUse& tensor : step.tensors) bytes += tensor.local_bytes;
  return step.kind == "kernel" ? bytes : step.bytes_received.value_or(bytes);
}

double median_seconds(const std::vector<PlanDescription>& runs, size_t step) {
  std::vector<double> seconds(runs.size());
  std::ranges::transform(runs, seconds.begin(),
                         [&](const auto& run) { return run.steps[step].measured_seconds.value_or(0); });
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

/// From the start of the call to the end of its last step.
double call_seconds(const PlanDescription& run) {
  double end = 0;
  for (const StepDescription& step : run.steps)
    end = std::max(end, step.measured_start.value_or(0) + step.measured_seconds.value_or(0));
  return end;
}

size_t median_run(const std::vector<PlanDescription>& runs) {
  std::vector<size_t> order(runs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t run) { return call_seconds(runs[run]); });
  return order[order.size() / 2];
}

void print_timing(std::FILE* out, std::string_view label, double seconds, std::int64_t bytes) {
  const double rate = seconds > 0 ? static_cast<double>(bytes) / seconds : 0;
  print_message(out, fmt::format("{:>12.1f} {:>14} {:>10.2f}  {}", seconds * 1e6, bytes, rate / 1e9, label));
}

void print_timings(std::FILE* out, const std::vector<PlanDescription>& runs,
                   const Communicator& communicator) {
  fmt::print(out, "device: {}\nrank 0, median of {} runs\n", describe_ranks(communicator), runs.size());
  if (communicator.device().kind() == DeviceKind::Emulator)
    fmt::print(out, "These are the emulator's times, and say nothing of a GPU's.\n");
  else
    fmt::print(out, "Each run starts from a cold L2, on a stream that is kept busy.\n");
  fmt::print(out, "{:>12} {:>14} {:>10}\n", "microseconds", "bytes", "GB/s");
  double total_seconds = 0;
  std::int64_t total_bytes = 0;
  for (size_t i = 0; i < runs[0].steps.size(); ++i) {
    const StepDescription& step = runs[0].steps[i];
    const double seconds = median_seconds(runs, i);
    print_timing(out, step.label, seconds, bytes_of(step));
    total_seconds += seconds;
    total_bytes += bytes_of(step);
  }
  print_timing(out, "total", total_seconds, total_bytes);
  if (std::ranges::any_of(runs[0].steps, [](const StepDescription& step) { return step.stream != 0; }))
    print_timing(out, "the call, in which steps overlap", call_seconds(runs[median_run(runs)]), total_bytes);
}

/// Every rank's timeline of the run that is rank 0's median. The other ranks get nothing.
std::optional<std::string> gather_trace(const std::vector<PlanDescription>& runs,
                                        const Communicator& communicator) {
  const size_t run =
      std::stoul(communicator.all_gather_host(std::to_string(median_run(runs)), "the choice of a run")[0]);
  const std::vector<std::string> traces =
      communicator.all_gather_host(to_measured_trace({&runs.at(run), 1}), "the trace");
  if (communicator.rank() != 0) return std::nullopt;
  return merge_traces(traces);
}

std::vector<PlanDescription> time_rank(const Fusion& fusion, const HostTensors& inputs,
                                       const Options& options, const Communicator& communicator) {
  const auto progress = [&](const std::string& line) {
    if (communicator.rank() == 0) print_message(stderr, line);
  };
  const int repeats = options.repeats.value_or(
      communicator.device().kind() == DeviceKind::Cuda ? kRepeatsOnGpu : kRepeatsOnEmulator);
  const SizeValues sizes = fusion.default_sizes();
  const Executor executor(fusion, communicator, options.for_executor());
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
  return runs;
}

}  // namespace

void bench(const Fusion& fusion, const Options& options) {
  const HostTensors inputs = load_inputs(fusion, options);
  std::optional<std::string> trace;
  on_each_rank(fusion.world_size(), options, [&](const Communicator& communicator) {
    const bool is_first = communicator.rank() == 0;
    if (is_first)
      check_output_path(options.trace, std::array{options.file, options.links_file, options.inputs});
    const std::vector<PlanDescription> runs = time_rank(fusion, inputs, options, communicator);
    if (is_first) print_timings(is_standard_output(options.trace) ? stderr : stdout, runs, communicator);
    if (options.trace.empty()) return;
    if (auto gathered = gather_trace(runs, communicator)) trace = std::move(gathered);
  });
  if (!trace) return;
  flush_standard_output();
  write_output_files(std::array{OutputFile{options.trace, {*trace}}});
}

}  // namespace meshfuse::command
