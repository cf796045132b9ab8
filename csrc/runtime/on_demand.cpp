#include "meshfuse/on_demand.h"

#include "runtime/call.h"
#include "support/check.h"

namespace meshfuse {

void BlockSource::run_step(int /*step*/, std::span<const Number> /*numbers*/, std::span<void*> /*results*/) {
  fail("a step was delegated to a block source that does not override run_step");
}

struct OnDemandCall::State {
  Call call;
  std::optional<HeldBlocks> blocks;

  explicit State(std::shared_ptr<RankRuntime> runtime) : call(std::move(runtime)) {}
};

OnDemandCall::OnDemandCall(const Executor& executor, const TensorArguments& inputs,
                           const TensorArguments& outputs, const RunOptions& options,
                           const Delegates& delegates)
    : state_(std::make_unique<State>(executor.runtime())) {
  state_->blocks.emplace(state_->call.bind_on_demand(inputs, outputs, options, delegates));
}

OnDemandCall::OnDemandCall(OnDemandCall&&) noexcept = default;
OnDemandCall& OnDemandCall::operator=(OnDemandCall&&) noexcept = default;
OnDemandCall::~OnDemandCall() = default;

std::span<const Block> OnDemandCall::blocks() const { return state_->blocks->schedule().blocks; }

std::span<const DelegatedStep> OnDemandCall::delegated_steps() const {
  return state_->blocks->schedule().delegated_steps;
}

DeviceTensors OnDemandCall::outputs() const {
  DeviceTensors layouts = state_->call.outputs();
  for (auto& [name, layout] : layouts) layout.data = nullptr;
  return layouts;
}

void OnDemandCall::set_scalar(std::string_view name, const Number& value) {
  state_->call.set_scalar(name, value);
}

void OnDemandCall::run(std::span<const void* const> inputs, BlockSource& source, Stream stream) {
  state_->call.set_stream(stream);
  state_->call.run_on_demand(inputs, *state_->blocks, source);
}

}  // namespace meshfuse
