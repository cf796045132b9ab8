#include <algorithm>

#include "report/describe.h"
#include "runtime/call.h"
#include "support/check.h"

// Describing, timing and tuning a bound call.
namespace meshfuse {

PlanDescription Call::describe(const LinkModel& links) {
  prepare();
  return report::describe_call(program_, plan_->call, runtime_->rank(), runtime_->device().arch(), links);
}

std::vector<double> Call::measure(RunMeasurements& measurements) {
  const size_t steps = plan_->steps.size();
  measurements.counts.assign(steps, {});
  while (measurements.events.size() <= steps) {
    measurements.events.push_back(runtime_->device().impl().create_event());
  }
  rerun(&measurements);
  runtime_->or_abort([&] { runtime_->synchronize(stream_); });
  std::vector<double> seconds(steps);
  for (size_t i = 0; i < steps; ++i) {
    seconds[i] = measurements.events[i + 1]->seconds_since(*measurements.events[i]);
  }
  return seconds;
}

PlanDescription Call::profile(const LinkModel& links) {
  PlanDescription description = runtime_->or_abort([&] { return describe(links); });
  RunMeasurements measurements;
  const std::vector<double> seconds = measure(measurements);
  for (size_t i = 0; i < seconds.size(); ++i) description.steps[i].measured_seconds = seconds[i];
  if (runtime_->device().kind() == DeviceKind::Emulator)
    report::add_counts(plan_->call, measurements.counts, description);
  return description;
}

TuningTrial Call::tune(int repeats, const std::function<void(const TuningTrial&)>& progress) {
  if (repeats < 1) fail("tuning needs at least one repeat, but was given {}", repeats);
  RunMeasurements measurements;
  const auto kernel_seconds = [&] {
    const std::vector<double> seconds = measure(measurements);
    double sum = 0;
    for (size_t i = 0; i < seconds.size(); ++i) sum += plan_->steps[i].kernel != nullptr ? seconds[i] : 0;
    return sum;
  };

  // The outputs exist already, so every variant must keep their layout.
  for (size_t i = 0; i < program_.outputs().size(); ++i) fix_output_layout(i);
  arguments_changed_ = true;
  runtime_->or_abort([&] { prepare(); });
  const std::shared_ptr<const LoadedPlan> original = plan_;

  // Every rank tries every variant as often, so that their communication stays in step.
  std::vector<std::shared_ptr<const LoadedPlan>> plans;
  TuningTrial best;
  for (int variant = 0; variant < compile::kLaunchVariants; ++variant) {
    plans.push_back(runtime_->or_abort([&] { return runtime_->load_variant(original->call, variant); }));
    use(plans.back());
    arguments_changed_ = true;  // a variant may need more workspace
    kernel_seconds();           // warms up
    std::vector<double> times(repeats);
    std::ranges::generate(times, kernel_seconds);
    std::ranges::sort(times);
    const TuningTrial trial{variant, times[times.size() / 2]};
    if (variant == 0 || trial.seconds < best.seconds) best = trial;
    if (progress) progress(trial);
  }
  runtime_->adopt_variant(*plans[0], *plans[best.variant], best.variant);
  use(plans[best.variant]);
  return best;
}

}  // namespace meshfuse
