#include "runtime/step_runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <set>

#include "device/emulator/stream_queues.h"
#include "device/profiler_range.h"
#include "runtime/external_step.h"
#include "runtime/library_functions.h"
#include "support/check.h"
#include "support/environment.h"
#include "support/overloaded.h"

namespace meshfuse {
namespace {

CollectiveCall::Kind library_kind(ir::CommunicationKind kind) {
  switch (kind) {
    using enum ir::CommunicationKind;
    case AllGather: return CollectiveCall::Kind::AllGather;
    case ReduceScatter: return CollectiveCall::Kind::ReduceScatter;
    case AllReduce: return CollectiveCall::Kind::AllReduce;
    case Broadcast: return CollectiveCall::Kind::Broadcast;
    case AllToAll:
    case Exchange: break;
  }
  internal_error("{} crosses as messages, not as a collective", ir::name_of(kind));
}

void append_messages(std::span<const sharding::TransferRun> runs, std::byte* base,
                     std::vector<Message>& messages) {
  for (const auto& [peer, offset, bytes] : runs)
    messages.push_back({peer, base + offset, static_cast<size_t>(bytes)});
}

}  // namespace

StepRunner::StepRunner(const RankRuntime& runtime)
    : runtime_(runtime),
      device_(runtime.device().impl()),
      traces_steps_(environment("MESHFUSE_TRACE_STEPS") == "1"),
      streams_(device_, runtime.communicator()) {}

void StepRunner::use(const LoadedPlan& plan) {
  plan_ = &plan;
  streams_.use(plan);
  kernel_arguments_ = plan.call.kernel_arguments;
  number_slots_ = plan.call.number_slots;
  strided_calls_ = plan.call.strided_calls;
  kernel_argument_addresses_.clear();
  for (std::uint64_t& argument : kernel_arguments_) kernel_argument_addresses_.push_back(&argument);
}

void StepRunner::set_error_flag(const ErrorFlag& flag) {
  for (const int index : plan_->call.flag_arguments) {
    kernel_arguments_[index] = reinterpret_cast<std::uintptr_t>(flag.address());
  }
}

void StepRunner::set_scalars(std::span<const Number> scalars) {
  plan_->call.reusable->numbers.run(scalars, number_slots_);
  for (const auto& [index, slot, dtype] : plan_->call.number_arguments) {
    kernel_arguments_[index] = compile::argument_bits(number_slots_[slot], dtype);
  }
}

void StepRunner::run(const Memory& memory, Stream stream, RunMeasurements* measurements) {
  memory_ = memory;
  next_pointer_ = 0;
  if (plan_->uses_two_streams && device_.kind() == DeviceKind::Emulator) {
    run_on_emulated_streams(stream, measurements);
  } else {
    launch_steps(stream, measurements, /*are_queued=*/false);
  }
}

void StepRunner::run_on_emulated_streams(Stream stream, RunMeasurements* measurements) {
  constexpr std::uint64_t kSeedsBetweenRanks = 1000003;
  emulator::StreamQueues queues(
      stream, runtime_.emulator_seed() + kSeedsBetweenRanks * runtime_.rank(),
      {runtime_.rank(), [this](host::StepId id) { return plan_->call.reusable->step_origins[id].label; },
       [this](host::StepId id, std::uintptr_t address) { return buffers_at(id, address); }});
  launch_steps(stream, measurements, /*are_queued=*/true);
  try {
    queues.finish();
  } catch (const Error& error) {
    blame(queues.step(), error);
  }
}

void StepRunner::launch_steps(Stream stream, RunMeasurements* measurements, bool are_queued) {
  std::unique_lock<std::mutex> turn;
  if (measurements != nullptr) turn = measurements->timer.start(*plan_, stream);
  // The caller frees the workspace next, in the order of its stream, so that must wait after an error too.
  const CallStreams::Run run(streams_, stream);
  for (host::StepId id = 0; id < std::ssize(plan_->steps); ++id) {
    const std::string& title = plan_->call.reusable->step_origins[id].title;
    // A communication may wait for a rank that is itself waiting for its turn.
    if (turn && plan_->call.plan().steps[id].as<host::Collective>() != nullptr) turn.unlock();
    if (turn && plan_->steps[id].arena != nullptr) turn.unlock();
    if (are_queued) emulator::StreamQueues::current()->begin_step(id);
    try {
      const ProfilerRange range(title.c_str());
      Stream own = streams_.begin_step(id);
      reach(Moment::before(id), stream, are_queued);
      if (measurements != nullptr) measurements->timer.begin_step(id, own);
      if (traces_steps_) trace("starts", title, own);
      run_step(id, own, measurements != nullptr ? &measurements->counts[id] : nullptr);
      if (traces_steps_) trace("has ended", title, own);
      if (measurements != nullptr) measurements->timer.end_step(id, own);
      reach(Moment::after(id), stream, are_queued);
      streams_.end_step(id);
    } catch (const Error& error) {
      blame(are_queued ? emulator::StreamQueues::current()->step() : id, error);
    }
  }
  streams_.join();
}

void StepRunner::reach(Moment moment, Stream callers, bool are_queued) const {
  if (memory_.blocks == nullptr || !memory_.blocks->has_changes_by(moment)) return;
  // The emulator's blocks are host memory, whose allocator waits for no stream.
  if (are_queued) emulator::StreamQueues::current()->catch_up(callers);
  memory_.blocks->reach(moment);
}

void StepRunner::blame(host::StepId id, const Error& error) const {
  const std::string& label = plan_->call.reusable->step_origins[id].label;
  if (std::string_view(error.what()).find(label) != std::string_view::npos) throw;
  fail("{} on rank {}: {}", plan_->call.reusable->step_origins[id].title, runtime_.rank(), error.what());
}

std::string StepRunner::buffers_at(host::StepId id, std::uintptr_t address) const {
  std::vector<dataflow::BufferId> used = plan_->steps[id].fresh_buffers;
  for (const host::Region& region : plan_->call.plan().steps[id].regions()) used.push_back(region.buffer);
  std::set<std::string> names;
  for (const dataflow::BufferId buffer : used) {
    const auto offset = static_cast<int64_t>(address - reinterpret_cast<std::uintptr_t>(address_of(buffer)));
    const compile::ByteRange& span = plan_->call.buffers[buffer].span;
    if (span.begin <= offset && offset < span.end) names.insert(plan_->call.plan().buffers()[buffer].name);
  }
  return names.empty() ? "memory outside its buffers" : fmt::to_string(fmt::join(names, " or "));
}

// A GPU reports a fault at some later call, and a hang never. Waiting around each step pins either to its
// step, and leaves nothing to overlap.
void StepRunner::trace(std::string_view event, std::string_view label, Stream stream) const {
  if (device_.is_capturing(stream)) return;
  device_.synchronize(stream);
  if (const CommunicatorImpl* communicator = runtime_.communicator()) communicator->check();
  std::fputs(fmt::format("meshfuse: rank {} {} {}\n", runtime_.rank(), event, label).c_str(), stderr);
}

std::byte* StepRunner::address_of(dataflow::BufferId buffer) const {
  if (memory_.blocks != nullptr) return memory_.blocks->address_of(buffer);
  const compile::CallPlan::Buffer& place = plan_->call.buffers[buffer];
  return place.argument >= 0 ? memory_.arguments[place.argument] : memory_.workspace + place.workspace_offset;
}

std::byte* StepRunner::address_of_region(host::StepId id, size_t region) const {
  const host::Step& step = plan_->call.plan().steps[id];
  const size_t reads = step.reads.size();
  std::byte* base = address_of((region < reads ? step.reads[region] : step.writes[region - reads]).buffer);
  return base != nullptr ? base + plan_->call.region_offsets[plan_->call.slots[id].first_region + region]
                         : nullptr;
}

void StepRunner::run_step(host::StepId id, Stream stream, KernelCounts* counts) {
  for (const dataflow::BufferId buffer : plan_->steps[id].fresh_buffers) {
    // The results of a delegated step have no memory yet, and one that is written in place has a past.
    const std::optional<dataflow::BufferId>& old = plan_->call.plan().buffers()[buffer].may_replace;
    if (std::byte* address = address_of(buffer); address != nullptr && !(old && address_of(*old) == address))
      device_.discard(address, plan_->call.buffers[buffer].span.size(), stream);
  }
  std::visit(Overloaded{[&](const host::Launch&) { launch_kernel(id, stream, counts); },
                        [&](const host::LibraryCall& call) {
                          std::visit(Overloaded{[&](const host::MatrixProduct&) { multiply(id, stream); },
                                                [&](const host::StridedCall&) {
                                                  call_function(id, call.tensor, stream);
                                                }},
                                     call.function);
                        },
                        [&](const host::Copy&) { copy(id, stream); },
                        [&](const host::Collective&) { communicate(id, stream); }},
             plan_->call.plan().steps[id].work);
}

void StepRunner::launch_kernel(host::StepId id, Stream stream, KernelCounts* counts) {
  const compile::LaunchValues& launch = plan_->call.launch(id);
  const auto end =
      launch.first_argument + std::ssize(plan_->call.plan().steps[id].as<host::Launch>()->kernel.parameters);
  const std::vector<compile::CallPlan::LateArgument>& pointers = plan_->call.pointer_arguments;
  for (; next_pointer_ < pointers.size() && pointers[next_pointer_].index < end; ++next_pointer_) {
    const compile::CallPlan::LateArgument& pointer = pointers[next_pointer_];
    kernel_arguments_[pointer.index] = reinterpret_cast<std::uintptr_t>(address_of(pointer.source));
  }
  const LoadedPlan::Step& loaded = plan_->steps[id];
  loaded.kernel->launch(launch.grid, kernel_argument_addresses_.data() + launch.first_argument, stream,
                        {loaded.bounds, counts});
}

std::span<std::byte> StepRunner::scratch() const {
  size_t spare = plan_->workspace_bytes - plan_->call.workspace_bytes;
  if (spare == 0) return {};
  void* start =
      memory_.blocks != nullptr ? memory_.blocks->scratch() : memory_.workspace + plan_->call.workspace_bytes;
  const size_t bytes = spare - compile::kBufferAlignment;
  return {static_cast<std::byte*>(std::align(compile::kBufferAlignment, bytes, start, spare)), bytes};
}

void StepRunner::call_function(host::StepId id, ir::TensorId first_result, Stream stream) {
  const ir::Graph& graph = plan_->call.plan().graph;
  const std::vector<ir::TensorId>& operands = graph[first_result].operands;
  const std::span<StridedTensor> pieces = strided_calls_[plan_->call.slots[id].values];
  const auto locate_pieces = [&] {
    for (size_t i = 0, region = 0; i < pieces.size(); ++i) {
      if (i < operands.size() && graph[operands[i]].is_number) {
        pieces[i].number = number_slots_[plan_->call.reusable->numbers.slot_of(operands[i])];
      } else {
        pieces[i].data = address_of_region(id, region++);
      }
    }
  };
  locate_pieces();
  const FunctionCall call{graph[first_result], pieces.first(operands.size()), pieces.subspan(operands.size()),
                          scratch().data()};
  if (memory_.blocks == nullptr || !memory_.blocks->is_delegated(id))
    return run_function(call, device_, stream);
  const auto delegate = [&] {
    memory_.blocks->delegate(id, call.operands);
    locate_pieces();
  };
  run_delegated_step(call, device_, stream, std::cref(delegate));
}

void StepRunner::multiply(host::StepId id, Stream stream) {
  const size_t operands = plan_->call.plan().steps[id].reads.size();
  Gemm gemm = plan_->call.product(id);
  gemm.a.data = address_of_region(id, 0);
  gemm.b.data = address_of_region(id, 1);
  if (operands > 2 && gemm.fp8) {
    gemm.fp8->a_scales = address_of_region(id, 2);
    gemm.fp8->b_scales = address_of_region(id, 3);
  } else if (operands > 2) {
    gemm.bias = address_of_region(id, 2);
  }
  gemm.result.data = address_of_region(id, operands);
  gemm.workspace = scratch().data();
  // No more than is worth giving, so that its choice of algorithm does not depend on the plan's other steps.
  gemm.workspace_bytes = std::min(scratch().size(), device_.gemm_workspace_bytes());
  device_.gemm(gemm, stream);
}

void StepRunner::copy(host::StepId id, Stream stream) {
  const size_t reads = plan_->call.plan().steps[id].reads.size();
  const std::byte* source = reads > 0 ? address_of_region(id, 0) : nullptr;
  std::byte* target = address_of_region(id, reads);
  if (const auto& between_ranks = plan_->steps[id].peer_copy)
    return between_ranks->enqueue(device_, source, target, stream);
  device_.copy(target, source, plan_->call.copy(id).written_bytes, stream);
}

void StepRunner::communicate(host::StepId id, Stream stream) {
  const host::Step& step = plan_->call.plan().steps[id];
  const std::vector<host::Collective::Part>& parts = step.as<host::Collective>()->parts;
  collectives_.clear();
  sends_.clear();
  receives_.clear();
  for (size_t position = 0; position < parts.size(); ++position) {
    const host::Collective::Part& part = parts[position];
    const compile::TransferValues& transfer = plan_->call.transfers(id)[position];
    std::byte* source = part.read ? address_of_region(id, *part.read) : nullptr;
    std::byte* target = part.write ? address_of_region(id, step.reads.size() + *part.write) : nullptr;
    if (transfer.collective) {
      collectives_.push_back({library_kind(transfer.kind), plan_->steps[id].groups[position], source, target,
                              static_cast<size_t>(transfer.library_count), transfer.collective->dtype});
      continue;
    }
    for (const sharding::SelfCopy& copy : transfer.copies)
      device_.copy(target + copy.target_offset, source + copy.source_offset, copy.bytes, stream);
    append_messages(transfer.sends, source, sends_);
    append_messages(transfer.receives, target, receives_);
  }
  if (CommunicatorImpl* communicator = runtime_.communicator())
    communicator->launch({collectives_, sends_, receives_},
                         {plan_->call.reusable->step_origins[id].title, stream});
}

}  // namespace meshfuse
