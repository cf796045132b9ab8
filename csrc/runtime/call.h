#pragma once

#include "runtime/memory_check.h"
#include "runtime/step_runner.h"

namespace meshfuse {

/// One thread's call of an executor: its arguments, and the loaded plan that serves them. It is reused
/// from call to call, and redoes only what a change makes necessary.
class Call {
 public:
  explicit Call(std::shared_ptr<RankRuntime> runtime);

  const RankRuntime& runtime() const { return *runtime_; }

  void bind(const TensorArguments& inputs, const TensorArguments& outputs, const RunOptions& options);
  /// Binds it for `run_on_demand` alone.
  BlockSchedule bind_on_demand(const TensorArguments& inputs, const TensorArguments& outputs,
                               const RunOptions& options, const OnDemandCall::Delegates& delegates);
  /// Refuses an output that is held but was not given.
  void require_outputs() const;
  /// Allocates the outputs that were not given.
  void allocate_outputs();
  /// Lets go of the allocator and of the outputs that were allocated.
  void release();

  void set_address(int argument, const void* data);
  void set_scalar(std::string_view name, const Number& value);
  void set_stream(Stream stream) { stream_ = stream; }

  void run(RunMeasurements* measurements = nullptr);
  /// Like `run`, but apart from `bind`: it compares the ranks again where every call is to be compared.
  void rerun(RunMeasurements* measurements = nullptr);
  void run_on_demand(std::span<const void* const> inputs, HeldBlocks& blocks, BlockSource& source);
  DeviceTensors outputs() const;

  PlanDescription describe(const LinkModel& links);
  PlanDescription profile(const LinkModel& links);
  TuningTrial tune(int repeats, const std::function<void(const TuningTrial&)>& progress);

 private:
  /// Finds the plan for the arguments as they are now, and checks their memory.
  void prepare();
  /// Raises what earlier runs have left, and readies the runner.
  void begin_run();
  void launch(const StepRunner::Memory& memory, RunMeasurements* measurements);
  void compare_ranks_again();
  /// Takes addresses for which the plan still holds.
  void move_inputs(std::span<const void* const> inputs);
  void use(std::shared_ptr<const LoadedPlan> plan);
  /// Counts an output that was allocated here as given, in the layout that it has.
  void fix_output_layout(size_t output);
  void dump_repro() const;
  /// Runs once, waits, and gives each step's time.
  std::vector<StepTimer::Span> measure(RunMeasurements& measurements);

  std::shared_ptr<RankRuntime> runtime_;
  const compile::Program& program_;
  CallArguments arguments_;
  std::vector<Number> scalars_;
  Stream stream_ = nullptr;
  std::span<std::byte> workspace_;
  std::shared_ptr<Allocator> allocator_;
  std::vector<std::shared_ptr<void>> output_owners_;

  std::shared_ptr<const LoadedPlan> plan_;
  bool arguments_changed_ = true, scalars_changed_ = true;
  bool on_demand_ = false;
  IndexErrors::LastLookup last_flag_;
  MemoryCheck memory_check_;
  StepRunner runner_;
};

/// Views of the outputs that the rank holds, at `addresses` (by argument).
DeviceTensors output_views(const compile::Program& program, const compile::CallPlan& plan,
                           const Device& device, std::span<std::byte* const> addresses);

}  // namespace meshfuse
