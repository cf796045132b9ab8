#include "runtime/rank_runtime.h"

#include <algorithm>

#include "compile/tuning_record.h"
#include "device/emulator/stream_queues.h"
#include "ir/attention.h"
#include "ops/fusion_access.h"
#include "runtime/library_functions.h"
#include "runtime/shared_options.h"
#include "support/check.h"

namespace meshfuse {
namespace {

Planner planner_for(const Fusion& fusion, const Device& device,
                    const std::optional<Communicator>& communicator, const ExecutorOptions& options) {
  compile::SharedOptions shared =
      shared_options({options.strict_communication, options.links, options.overlap_budget,
                      options.peer_memory, options.memory_budget});
  // Where there is room for none, setting up refuses the groups, and says why.
  if (communicator) shared.peer_blocks = std::max(communicator->impl().seating().peer_blocks, 1);
  // Asking a GPU loads cuDNN.
  if (shared.features.fused_attention && std::ranges::any_of(graph_of(fusion).tensors, ir::is_attention))
    shared.why_no_fused_attention = device.impl().why_no_fused_attention();
  return Planner(std::make_shared<const compile::Program>(fusion, std::move(shared)));
}

sharding::NodeOfRank nodes_of(const std::optional<Communicator>& communicator) {
  if (!communicator) return {};
  return [nodes = communicator->impl().nodes()](int rank) { return nodes[rank]; };
}

/// Those of its steps, and then the one that its copies signal with, if it has any.
std::vector<KernelSource> kernel_sources(const compile::Plan& plan) {
  std::vector<KernelSource> sources;
  for (const auto& [position, kernel] : plan.kernels()) {
    KernelSource& source = sources.emplace_back(KernelSource{
        kernel->name, kernel->source, kernel->synchronizes, kernel->block, kernel->shared_bytes});
    source.function = kernel->function;
    source.takes_table = kernel->takes_table();
    for (const lower::KernelParameter& parameter : kernel->parameters) {
      source.parameters.push_back({parameter.name, parameter.written});
    }
  }
  const auto is_copy = [](const host::Step& step) { return step.as<host::Copy>() != nullptr; };
  if (std::ranges::any_of(plan.steps, is_copy)) sources.push_back(PeerCopy::signal_source());
  return sources;
}

void add_emulator_checks(LoadedPlan& loaded) {
  const compile::CallPlan& call = loaded.call;
  for (const auto& [position, kernel] : call.plan().kernels()) {
    for (const lower::KernelParameter& parameter : kernel->parameters) {
      ParameterBounds& bounds = loaded.steps[position].bounds.emplace_back();
      if (parameter.kind == lower::KernelParameter::Kind::Pointer) {
        const compile::CallPlan::Buffer& buffer = call.buffers[parameter.buffer];
        bounds = {buffer.span.begin, buffer.span.end, parameter.fully_written ? buffer.tensor_bytes : -1};
      } else if (parameter.kind == lower::KernelParameter::Kind::ErrorFlag) {
        bounds.end = sizeof(std::int32_t);
      }
    }
  }
  for (dataflow::BufferId id = 0; id < std::ssize(call.buffers); ++id) {
    if (call.buffers[id].argument >= 0 || call.buffers[id].span.size() == 0) continue;
    // A copy fills only its part, and the other stream may be filling another.
    const host::StepId first = call.plan().buffers()[id].first_use;
    if (call.plan().steps[first].as<host::Copy>() == nullptr) loaded.steps[first].fresh_buffers.push_back(id);
  }
}

void load_copies(LoadedPlan& loaded, const LoadedPlans::Kernels& kernels) {
  for (host::StepId id = 0; id < std::ssize(loaded.steps); ++id) {
    const auto* copy = loaded.call.plan().steps[id].as<host::Copy>();
    if (copy == nullptr || !copy->crossing) continue;
    LoadedPlan::Step& step = loaded.steps[id];
    step.arena = &loaded.arena_of(copy->crossing->group);
    step.peer_copy = std::make_shared<const PeerCopy>(loaded.call, id, *step.arena, kernels.back());
  }
}

void number_events(LoadedPlan& loaded) {
  for (const host::Step& step : loaded.call.plan().steps) {
    loaded.uses_two_streams = loaded.uses_two_streams || step.stream != host::kCallersStream;
    for (const host::StepId awaited : step.after) {
      if (int& event = loaded.steps[awaited].event; event < 0) event = loaded.event_count++;
    }
  }
}

}  // namespace

RankRuntime::RankRuntime(const Fusion& fusion, Device device, std::optional<Communicator> communicator,
                         const ExecutorOptions& options)
    : planner_(planner_for(fusion, device, communicator, options)),
      program_(*planner_.program()),
      device_(std::move(device)),
      communicator_(std::move(communicator)),
      emulator_seed_(device_.kind() == DeviceKind::Emulator ? emulator::seed_from_environment() : 0),
      reader_(program_, rank(), device_),
      peers_(program_, this->communicator()),
      index_errors_(device_.impl(), rank()),
      dumps_(program_.graph(), rank()),
      plans_(program_, device_.impl().target(), rank(), nodes_of(communicator_), &dumps_,
             [this](const compile::Plan& plan) {
               return recorded_variant(plan, device_.impl().target(), device_.kind() == DeviceKind::Emulator);
             }),
      loaded_(options.max_plans) {
  if (fusion.world_size() > world_size()) {
    fail("the program runs on {} ranks, but its executor was given {}", fusion.world_size(),
         communicator_ ? fmt::format("a communicator of {}", world_size()) : "no communicator");
  }
  if (communicator_ && world_size() > 1) {
    agreement_.emplace(program_, *communicator_, options.check_ranks_every_call);
  }
}

CacheStatistics RankRuntime::statistics() const {
  return {program_.distribution_count(), plans_.plan_count(), call_count_};
}

RankRuntime::Forecast RankRuntime::forecast(const compile::Signature& signature) {
  const std::scoped_lock lock(planning_);
  const std::optional<compile::PeerUse> peer_use = peers_.known_use(signature);
  const int64_t after_giving_up = peer_use ? 0 : workspace_bytes(plan(signature, compile::PeerUse::GivenUp));
  compile::CallPlan call = plan(signature, peer_use.value_or(compile::PeerUse::AsAsked));
  const int64_t bytes = std::max(workspace_bytes(call), after_giving_up);
  return {std::move(call), bytes};
}

compile::CallPlan RankRuntime::plan(const compile::Signature& signature, compile::PeerUse peer_use) {
  compile::CallPlan call = plans_.plan_call(signature, peer_use);
  keep_plan_of(call);
  return call;
}

int64_t RankRuntime::workspace_bytes(const compile::CallPlan& call) const {
  size_t scratch = call.products.empty() ? 0 : device_.impl().gemm_workspace_bytes();
  for (host::StepId id = 0; id < std::ssize(call.slots); ++id) {
    if (const auto function = function_call_of(call, id))
      scratch = std::max(scratch, scratch_bytes_of(*function, device_.impl()));
  }
  return call.workspace_bytes + (scratch > 0 ? static_cast<int64_t>(scratch) + compile::kBufferAlignment : 0);
}

std::shared_ptr<const LoadedPlan> RankRuntime::load(const compile::Signature& signature, Stream stream) {
  const std::scoped_lock lock(planning_);
  if (auto found = find(signature)) return found;  // another thread has just loaded it
  compile::CallPlan call = plan(signature, peers_.settle_use(signature, stream));
  const auto& kernels = loaded_.kernels_for(call.reusable, [&] { return compile(*call.reusable); });
  auto loaded = load_call(std::move(call), kernels);
  ++call_count_;
  loaded_.add_call(loaded);
  device_.impl().unload_idle_kernels(stream);
  return loaded;
}

std::shared_ptr<const LoadedPlan> RankRuntime::load_variant(const compile::CallPlan& call, int variant) {
  const std::scoped_lock lock(planning_);
  compile::CallPlan varied = plans_.plan_variant(call, variant, peers_.known_use(call.signature).value());
  const LoadedPlans::Kernels kernels = compile(*varied.reusable);
  return load_call(std::move(varied), kernels);
}

void RankRuntime::adopt_variant(const LoadedPlan& heuristic, const LoadedPlan& best, int variant) {
  compile::record_variant(heuristic.call.plan(), device_.impl().target(),
                          device_.kind() == DeviceKind::Emulator, variant);
  const std::scoped_lock lock(planning_);
  plans_.prefer(best.call, peers_.known_use(best.call.signature).value());
  keep_plan_of(best.call);
  loaded_.forget_calls();
}

// Ranks evict at different times, which is safe: a rank plans alone, and its communication follows from the
// program's distribution, which is never evicted.
void RankRuntime::keep_plan_of(const compile::CallPlan& call) {
  if (const auto evicted = loaded_.keep(call.reusable)) plans_.forget(evicted);
}

LoadedPlans::Kernels RankRuntime::compile(const compile::ReusablePlan& reusable) {
  index_errors_.add_plan(reusable);
  return device_.impl().compile(kernel_sources(reusable.plan));
}

std::shared_ptr<const LoadedPlan> RankRuntime::load_call(compile::CallPlan call,
                                                         const LoadedPlans::Kernels& kernels) {
  auto loaded = std::make_shared<LoadedPlan>();
  loaded->workspace_bytes = workspace_bytes(call);
  loaded->steps.resize(call.slots.size());
  auto next_kernel = kernels.begin();
  for (host::StepId id = 0; id < std::ssize(call.slots); ++id) {
    const host::Step& step = call.plan().steps[id];
    if (step.as<host::Launch>() != nullptr) loaded->steps[id].kernel = *next_kernel++;
    if (step.as<host::Collective>() == nullptr) continue;
    for (const sharding::Transfer& transfer : call.transfers(id)) {
      MESHFUSE_ASSERT(!transfer.collective || communicator() != nullptr);
      loaded->steps[id].groups.push_back(
          transfer.collective
              ? communicator()->prepare(transfer.collective->groups, call.reusable->step_origins[id].label)
              : 0);
    }
  }
  loaded->call = std::move(call);
  peers_.attach(*loaded);
  load_copies(*loaded, kernels);
  // A lone rank's collectives are copies, and any of its threads may be running or capturing a call.
  if (world_size() > 1) number_events(*loaded);
  if (device_.kind() == DeviceKind::Emulator) add_emulator_checks(*loaded);
  peers_.name_steps(*loaded);
  return loaded;
}

void RankRuntime::synchronize(Stream stream) const {
  if (communicator_) {
    communicator_->impl().synchronize(stream);
  } else {
    device_.synchronize(stream);
  }
  index_errors_.raise_after_synchronizing();
}

}  // namespace meshfuse
