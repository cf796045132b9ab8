#include "runtime/call.h"

#include <algorithm>
#include <utility>

#include "ops/fusion_access.h"
#include "report/describe.h"
#include "report/options_text.h"
#include "runtime/device_memory.h"
#include "support/check.h"
#include "text/writer.h"

namespace meshfuse {

Call::Call(std::shared_ptr<RankRuntime> runtime)
    : runtime_(std::move(runtime)),
      program_(runtime_->program()),
      scalars_(program_.graph().scalars.size()),
      output_owners_(program_.outputs().size()),
      runner_(*runtime_) {}

void Call::bind(const TensorArguments& inputs, const TensorArguments& outputs, const RunOptions& options) {
  arguments_changed_ = true;
  stream_ = options.stream;
  workspace_ = options.workspace;
  allocator_ = options.allocator;
  runtime_->or_abort([&] {
    runtime_->reader().read(inputs, outputs, options.sizes, arguments_);
    for (size_t i = 0; i < scalars_.size(); ++i) scalars_[i] = program_.graph().scalars[i].default_value;
    scalars_changed_ = scalars_changed_ || !scalars_.empty();
    for (const auto& [name, value] : options.scalars) set_scalar(name, value);
  });
  if (RankAgreement* agreement = runtime_->agreement()) agreement->check(arguments_.signature);
  runtime_->or_abort([&] { prepare(); });
}

BlockSchedule Call::bind_on_demand(const TensorArguments& inputs, const TensorArguments& outputs,
                                   const RunOptions& options, const OnDemandCall::Delegates& delegates) {
  runtime_->or_abort([&] {
    if (options.allocator || !options.workspace.empty())
      fail("an on-demand call takes its memory from a block source, and no allocator or workspace");
    for (const auto& [name, output] : outputs.list()) {
      if (output.data != nullptr || output.byte_offset != 0)
        fail("an on-demand call takes only the layout of output '{}', so its data must be null", name);
    }
  });
  on_demand_ = true;
  bind(inputs, outputs, options);
  return runtime_->or_abort([&] {
    return plan_->uses_peers() && runtime_->communicator()->seating().threads_share_a_gpu
               ? schedule_blocks_around_call(program_, *plan_)
               : schedule_blocks(program_, *plan_, runtime_->device().impl(), delegates);
  });
}

void Call::prepare() {
  if (!arguments_changed_) return;
  if (!plan_ || plan_->call.signature != arguments_.signature) {
    auto found = runtime_->find(arguments_.signature);
    if (!found) dump_repro();
    use(found ? std::move(found) : runtime_->load(arguments_.signature, stream_));
  }
  if (!workspace_.empty()) {
    if (std::ssize(workspace_) < plan_->workspace_bytes) {
      fail("the workspace has {} bytes, but this call needs {}{}", workspace_.size(), plan_->workspace_bytes,
           runtime_->peers().fallback()
               ? ", now that it has gone back from peer memory to the communication library"
               : "");
    }
    if (reinterpret_cast<std::uintptr_t>(workspace_.data()) % compile::kWidestAccess != 0) {
      fail("the workspace must be aligned to {} bytes", compile::kWidestAccess);
    }
  }
  memory_check_.run(program_, plan_->call, arguments_, workspace_, on_demand_);
  arguments_changed_ = false;
}

void Call::use(std::shared_ptr<const LoadedPlan> plan) {
  plan_ = std::move(plan);
  runner_.use(*plan_);
  scalars_changed_ = true;
}

void Call::require_outputs() const {
  for (size_t i = 0; i < output_owners_.size(); ++i) {
    const compile::Argument& output = program_.outputs()[i];
    if (plan_->call.outputs[i] && !arguments_.signature.given(output)) {
      fail("{} is missing; rank {} holds a piece of it", output.label(), runtime_->rank());
    }
  }
}

void Call::allocate_outputs() {
  for (size_t i = 0; i < output_owners_.size(); ++i) {
    const size_t argument = program_.inputs().size() + i;
    if (!plan_->call.outputs[i] || arguments_.signature.given(program_.outputs()[i])) continue;
    output_owners_[i] = share_device_memory(runtime_->device(), allocator_,
                                            plan_->call.argument_spans[argument].end, stream_);
    arguments_.addresses[argument] = static_cast<std::byte*>(output_owners_[i].get());
  }
}

void Call::fix_output_layout(size_t output) {
  const compile::Argument& declared = program_.outputs()[output];
  const auto& layout = plan_->call.outputs[output];
  if (!layout || arguments_.signature.given(declared)) return;
  arguments_.signature.set_view(declared, layout->shape.data(), layout->strides.data());
}

void Call::release() {
  allocator_ = nullptr;
  std::ranges::fill(output_owners_, nullptr);
}

void Call::set_address(int argument, const void* data) {
  const compile::Argument& declared = program_.arguments()[argument];
  if (declared.into) {
    fail("{} overwrites {}, so set that instead", declared.label(),
         program_.inputs()[*declared.into].label());
  }
  if (declared.is_output) {
    const size_t output = argument - program_.inputs().size();
    if (!plan_->call.outputs[output]) return;  // this rank holds none of it
    // A plan that chose the layout goes on serving while the memory is aligned.
    if (data == nullptr || reinterpret_cast<std::uintptr_t>(data) % compile::kWidestAccess != 0)
      fix_output_layout(output);
  } else if (!runtime_->reader().holds_input(argument)) {
    return;
  }
  const auto set = [&](size_t index) {
    arguments_.signature.set_address(program_.arguments()[index], reinterpret_cast<std::uintptr_t>(data));
    arguments_.addresses[index] = static_cast<std::byte*>(const_cast<void*>(data));
  };
  set(argument);
  if (declared.overwritten_by) set(program_.inputs().size() + *declared.overwritten_by);
  arguments_changed_ = true;
}

void Call::set_scalar(std::string_view name, const Number& value) {
  assign_scalar(program_.graph(), name, value, scalars_);
  scalars_changed_ = true;
}

void Call::begin_run() {
  if (const CommunicatorImpl* communicator = runtime_->communicator()) communicator->check();
  prepare();
  if (IndexErrors& errors = runtime_->index_errors(); errors.are_possible()) {
    const ErrorFlag& flag = errors.flag_of_this_thread(last_flag_);
    errors.raise(flag);
    runner_.set_error_flag(flag);
  }
  if (scalars_changed_) runner_.set_scalars(scalars_);
  scalars_changed_ = false;
}

void Call::launch(const StepRunner::Memory& memory, RunMeasurements* measurements) {
  const auto on = [&](Stream stream) { runner_.run(memory, stream, measurements); };
  plan_->uses_peers() ? runtime_->peers().run_call(stream_, std::cref(on)) : on(stream_);
}

void Call::run(RunMeasurements* measurements) {
  runtime_->or_abort([&] {
    begin_run();
    const DeviceMemory own(runtime_->device(), allocator_.get(),
                           workspace_.empty() ? plan_->workspace_bytes : 0, stream_);
    launch({arguments_.addresses, workspace_.empty() ? own.data() : workspace_.data()}, measurements);
  });
}

void Call::compare_ranks_again() {
  RankAgreement* agreement = runtime_->agreement();
  if (agreement != nullptr && agreement->checks_every_call()) agreement->check(arguments_.signature);
}

void Call::rerun(RunMeasurements* measurements) {
  compare_ranks_again();
  run(measurements);
}

void Call::move_inputs(std::span<const void* const> inputs) {
  const std::span<const compile::Argument> declared = program_.inputs();
  if (inputs.size() != declared.size())
    fail("the program has {} inputs, but was given {} addresses", declared.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (plan_->call.argument_spans[i].size() == 0) continue;
    if (inputs[i] == nullptr) fail("{} has elements, but its data is null", declared[i].label());
    const auto past_aligned = reinterpret_cast<std::uintptr_t>(inputs[i]) % compile::kWidestAccess;
    if (const int64_t bound = arguments_.signature.misalignment(declared[i]);
        std::cmp_not_equal(past_aligned, bound)) {
      fail("{} was bound {} bytes past a multiple of {}, and now lies {} past one", declared[i].label(),
           bound, compile::kWidestAccess, past_aligned);
    }
    arguments_.addresses[i] = static_cast<std::byte*>(const_cast<void*>(inputs[i]));
    if (const auto output = declared[i].overwritten_by) {
      arguments_.addresses[declared.size() + *output] = arguments_.addresses[i];
      arguments_changed_ = true;  // it may now overlap another input
    }
  }
}

void Call::run_on_demand(std::span<const void* const> inputs, HeldBlocks& blocks, BlockSource& source) {
  compare_ranks_again();
  runtime_->or_abort([&] {
    move_inputs(inputs);
    begin_run();
    blocks.begin(std::span(arguments_.addresses).first(inputs.size()), source);
    blocks.reach(Moment::start());
    launch({.blocks = &blocks}, nullptr);
    blocks.reach(Moment::end());
  });
}

DeviceTensors Call::outputs() const {
  DeviceTensors views = output_views(program_, plan_->call, runtime_->device(), arguments_.addresses);
  for (size_t i = 0; i < output_owners_.size(); ++i) {
    if (output_owners_[i]) views.at(program_.outputs()[i].name).owner = output_owners_[i];
  }
  return views;
}

void Call::dump_repro() const {
  runtime_->dumps().write(report::Dump::Repro, [&] {
    text::CallFacts facts{.sizes = program_.named_sizes(arguments_.signature.values),
                          .with_origins = shows_origins(program_.fusion())};
    for (size_t i = 0; i < scalars_.size(); ++i)
      facts.scalars[program_.graph().scalars[i].name] = scalars_[i];
    for (size_t i = 0; i < program_.inputs().size(); ++i) {
      const compile::Argument& input = program_.inputs()[i];
      if (!arguments_.signature.given(input)) continue;
      const auto strides = arguments_.signature.strides(input);
      const auto past_base =
          reinterpret_cast<std::uintptr_t>(arguments_.addresses[i]) % compile::kBufferAlignment;
      facts.views[input.name] = {{strides.begin(), strides.end()},
                                 static_cast<int64_t>(past_base) / input.element_bytes};
    }
    return text::write_repro(program_.fusion(), facts) + report::replay_comments(program_.options());
  });
}

DeviceTensors output_views(const compile::Program& program, const compile::CallPlan& plan,
                           const Device& device, std::span<std::byte* const> addresses) {
  DeviceTensors views;
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    const compile::Argument& output = program.outputs()[i];
    if (const auto& layout = plan.outputs[i]) {
      views.emplace(output.name, DeviceTensor{addresses[program.inputs().size() + i], output.dtype,
                                              layout->shape, layout->strides, to_dlpack(device)});
    }
  }
  return views;
}

PlanDescription Call::describe(const LinkModel& links) {
  prepare();
  return report::describe_call(program_, plan_->call, runtime_->rank(), runtime_->device().arch(), links);
}

std::vector<StepTimer::Span> Call::measure(RunMeasurements& measurements) {
  measurements.counts.assign(plan_->steps.size(), {});
  rerun(&measurements);
  runtime_->or_abort([&] { runtime_->synchronize(stream_); });
  return measurements.timer.spans();
}

PlanDescription Call::profile(const LinkModel& links) {
  PlanDescription description = runtime_->or_abort([&] { return describe(links); });
  RunMeasurements measurements(runtime_->device().impl());
  const std::vector<StepTimer::Span> spans = measure(measurements);
  for (size_t i = 0; i < spans.size(); ++i) {
    description.steps[i].measured_start = spans[i].start;
    description.steps[i].measured_seconds = spans[i].seconds;
  }
  if (runtime_->device().kind() == DeviceKind::Emulator)
    report::add_counts(plan_->call, measurements.counts, description);
  return description;
}

TuningTrial Call::tune(int repeats, const std::function<void(const TuningTrial&)>& progress) {
  if (repeats < 1) fail("tuning needs at least one repeat, but was given {}", repeats);
  RunMeasurements measurements(runtime_->device().impl());
  const auto kernel_seconds = [&] {
    const std::vector<StepTimer::Span> spans = measure(measurements);
    double sum = 0;
    for (size_t i = 0; i < spans.size(); ++i) sum += plan_->steps[i].kernel != nullptr ? spans[i].seconds : 0;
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
