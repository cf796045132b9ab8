#include "meshfuse/executor.h"

#include "runtime/call.h"
#include "runtime/whole_tensors.h"
#include "support/check.h"

namespace meshfuse {

/// The runtime, and the calls that no thread is using. A warm run takes one whose lists are already sized.
class Executor::State {
 public:
  class Lease {
   public:
    explicit Lease(State& state) : state_(state) {
      const std::scoped_lock lock(state.mutex_);
      if (state.idle_.empty()) {
        state.idle_.reserve(++state.call_count_);
        call_ = std::make_unique<Call>(state.runtime);
      } else {
        call_ = std::move(state.idle_.back());
        state.idle_.pop_back();
      }
    }
    ~Lease() {
      call_->release();
      const std::scoped_lock lock(state_.mutex_);
      state_.idle_.push_back(std::move(call_));
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    Call* operator->() const { return call_.get(); }

   private:
    State& state_;
    std::unique_ptr<Call> call_;
  };

  State(const Fusion& fusion, const Device& device, const std::optional<Communicator>& communicator,
        const ExecutorOptions& options)
      : runtime(std::make_shared<RankRuntime>(fusion, device, communicator, options)) {}

  const std::shared_ptr<RankRuntime> runtime;

 private:
  ForkSafeMutex mutex_;
  std::vector<std::unique_ptr<Call>> idle_;
  size_t call_count_ = 0;
};

Executor::Executor(const Fusion& fusion, const Communicator& communicator, const ExecutorOptions& options) {
  try {
    state_ = std::make_shared<State>(fusion, communicator.device(), communicator, options);
  } catch (const std::exception& error) {
    if (communicator.size() > 1) communicator.abort(error.what());
    throw;
  }
}

Executor::Executor(const Fusion& fusion, const Device& device, const ExecutorOptions& options)
    : state_(std::make_shared<State>(fusion, device, std::nullopt, options)) {}

DeviceTensors Executor::run(const TensorArguments& inputs, const RunOptions& options) const {
  const State::Lease call(*state_);
  call->bind(inputs, {}, options);
  state_->runtime->or_abort([&] { call->allocate_outputs(); });
  call->run();
  return call->outputs();
}

void Executor::run_into(const TensorArguments& inputs, const TensorArguments& outputs,
                        const RunOptions& options) const {
  const State::Lease call(*state_);
  call->bind(inputs, outputs, options);
  state_->runtime->or_abort([&] { call->require_outputs(); });
  call->run();
}

BoundCall Executor::bind(const TensorArguments& inputs, const TensorArguments& outputs,
                         const RunOptions& options) const {
  auto call = std::make_unique<Call>(state_->runtime);
  call->bind(inputs, outputs, options);
  state_->runtime->or_abort([&] { call->allocate_outputs(); });
  return BoundCall(std::move(call));
}

void Executor::synchronize(Stream stream) const { state_->runtime->synchronize(stream); }

CallLayout Executor::layout(const TensorArguments& inputs, const TensorArguments& outputs,
                            const RunOptions& options) const {
  RankRuntime& runtime = *state_->runtime;
  CallArguments arguments;
  runtime.reader().read(inputs, outputs, options.sizes, arguments);
  const auto layout_of = [&](const compile::CallPlan& plan, int64_t workspace_bytes) {
    return CallLayout{runtime.program().named_sizes(arguments.signature.values),
                      output_views(runtime.program(), plan, runtime.device(), arguments.addresses),
                      static_cast<size_t>(workspace_bytes)};
  };
  if (const auto loaded = runtime.find(arguments.signature))
    return layout_of(loaded->call, loaded->workspace_bytes);
  const RankRuntime::Forecast forecast = runtime.forecast(arguments.signature);
  return layout_of(forecast.call, forecast.workspace_bytes);
}

const std::shared_ptr<RankRuntime>& Executor::runtime() const { return state_->runtime; }
const Planner& Executor::planner() const { return state_->runtime->planner(); }
int Executor::rank() const { return state_->runtime->rank(); }
const Device& Executor::device() const { return state_->runtime->device(); }
CacheStatistics Executor::statistics() const { return state_->runtime->statistics(); }

std::optional<std::string> Executor::peer_memory_fallback() const {
  return state_->runtime->peers().fallback();
}

DeviceTensors Executor::scatter(const HostTensors& inputs, const SizeValues& sizes) const {
  return state_->runtime->or_abort([&] { return scatter_inputs(*state_->runtime, inputs, sizes); });
}

Executor::Gathered Executor::gather(const DeviceTensors& outputs, const SizeValues& sizes,
                                    Stream stream) const {
  return state_->runtime->or_abort([&] { return gather_outputs(*state_->runtime, outputs, sizes, stream); });
}

BoundCall::BoundCall(std::unique_ptr<Call> call) : call_(std::move(call)) {}
BoundCall::BoundCall(BoundCall&&) noexcept = default;
BoundCall& BoundCall::operator=(BoundCall&&) noexcept = default;
BoundCall::~BoundCall() = default;

void BoundCall::set_input(int position, const void* data) {
  const auto count = std::ssize(call_->runtime().program().inputs());
  if (position < 0 || position >= count) fail("there is no input {}: the program has {}", position, count);
  call_->set_address(position, data);
}

void BoundCall::set_output(int position, void* data) {
  const compile::Program& program = call_->runtime().program();
  const auto count = std::ssize(program.outputs());
  if (position < 0 || position >= count) fail("there is no output {}: the program has {}", position, count);
  call_->set_address(static_cast<int>(program.inputs().size()) + position, data);
}

void BoundCall::set_input(std::string_view name, const void* data) {
  set_input(call_->runtime().program().position_of(name, false), data);
}

void BoundCall::set_output(std::string_view name, void* data) {
  set_output(call_->runtime().program().position_of(name, true), data);
}

void BoundCall::set_scalar(std::string_view name, const Number& value) { call_->set_scalar(name, value); }
void BoundCall::set_stream(Stream stream) { call_->set_stream(stream); }
void BoundCall::run() { call_->rerun(); }
DeviceTensors BoundCall::outputs() const { return call_->outputs(); }
PlanDescription BoundCall::describe(const LinkModel& links) { return call_->describe(links); }
PlanDescription BoundCall::profile(const LinkModel& links) { return call_->profile(links); }

TuningTrial BoundCall::tune(int repeats, const std::function<void(const TuningTrial&)>& progress) {
  return call_->tune(repeats, progress);
}

}  // namespace meshfuse
