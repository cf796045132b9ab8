#pragma once

#include "runtime/call_streams.h"
#include "runtime/held_blocks.h"
#include "runtime/rank_runtime.h"
#include "runtime/step_timer.h"

namespace meshfuse {

/// What one run measured.
struct RunMeasurements {
  explicit RunMeasurements(DeviceImpl& device) : timer(device) {}

  StepTimer timer;
  std::vector<KernelCounts> counts;  ///< by step
};

/// Enqueues a loaded plan's steps. It keeps its lists from run to run, so that a warm run allocates nothing.
class StepRunner {
 public:
  /// Either all is there from the start, or it comes in blocks.
  struct Memory {
    std::span<std::byte* const> arguments;  ///< of the program's inputs and outputs
    std::byte* workspace = nullptr;
    HeldBlocks* blocks = nullptr;
  };

  explicit StepRunner(const RankRuntime& runtime);

  /// `plan` must outlive its runs.
  void use(const LoadedPlan& plan);
  void set_scalars(std::span<const Number> scalars);
  void set_error_flag(const ErrorFlag& flag);
  /// Even if it throws, later work on `stream` follows all that it has launched.
  void run(const Memory& memory, Stream stream, RunMeasurements* measurements);

 private:
  /// Queues all steps, and has the emulator run them in some order that their events allow.
  void run_on_emulated_streams(Stream stream, RunMeasurements* measurements);
  void launch_steps(Stream stream, RunMeasurements* measurements, bool are_queued);
  /// Lets blocks come and go. `callers` is the call's stream.
  void reach(Moment moment, Stream callers, bool are_queued) const;
  /// Call it while handling `error`.
  [[noreturn]] void blame(host::StepId id, const Error& error) const;
  /// The step's buffers that span this address.
  std::string buffers_at(host::StepId id, std::uintptr_t address) const;
  void trace(std::string_view event, std::string_view label, Stream stream) const;
  std::byte* address_of(dataflow::BufferId buffer) const;
  /// Of a step's read number `region`; its writes follow its reads. The step is no launch.
  std::byte* address_of_region(host::StepId id, size_t region) const;
  void run_step(host::StepId id, Stream stream, KernelCounts* counts);
  void launch_kernel(host::StepId id, Stream stream, KernelCounts* counts);
  /// What the workspace has beyond the plan's buffers, for libraries.
  std::span<std::byte> scratch() const;
  void multiply(host::StepId id, Stream stream);
  void call_function(host::StepId id, ir::TensorId first_result, Stream stream);
  void copy(host::StepId id, Stream stream);
  void communicate(host::StepId id, Stream stream);

  const RankRuntime& runtime_;
  DeviceImpl& device_;
  bool traces_steps_;
  const LoadedPlan* plan_ = nullptr;
  Memory memory_;
  size_t next_pointer_ = 0;  ///< the first of the plan's `pointer_arguments` that this run has yet to fill in
  CallStreams streams_;

  std::vector<std::uint64_t> kernel_arguments_;
  std::vector<void*> kernel_argument_addresses_;
  std::vector<Number> number_slots_;
  std::vector<std::vector<StridedTensor>> strided_calls_;
  std::vector<CollectiveCall> collectives_;
  std::vector<Message> sends_, receives_;
};

}  // namespace meshfuse
