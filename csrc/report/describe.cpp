#include "report/describe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "compile/declared_layout.h"
#include "cost/check_links.h"
#include "ir/op_info.h"
#include "ops/fusion_access.h"
#include "report/explain_exposure.h"
#include "report/peer_traffic.h"
#include "report/step_cost.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace meshfuse::report {
namespace {

/// A step's entries for buffers. Reading and writing one name make two entries.
class TensorUses {
 public:
  TensorUses(StepDescription& step, const compile::CallPlan& call) : uses_(step.tensors), call_(call) {
    for (size_t i = 0; i < uses_.size(); ++i) positions_[{uses_[i].name, uses_[i].written}] = i;
  }

  TensorUse& of(dataflow::BufferId buffer, bool written) {
    const std::string& name = call_.plan().buffers()[buffer].name;
    const auto [entry, is_new] = positions_.try_emplace({name, written}, uses_.size());
    if (is_new) uses_.push_back({name, written, call_.buffers[buffer].tensor_bytes});
    return uses_[entry->second];
  }

 private:
  std::vector<TensorUse>& uses_;
  const compile::CallPlan& call_;
  std::map<std::pair<std::string, bool>, size_t> positions_;
};

void describe_accesses(const host::Launch& launch, TensorUses& uses) {
  // One element that a whole row shares, as a gathered label's is, says nothing about the main body.
  std::map<std::pair<std::string, bool>, std::pair<bool, int>> narrowest;
  for (const host::Launch& part : launch.parts()) {
    for (const vectorize::AccessWidth& access : part.kernel.accesses) {
      TensorUse& use = uses.of(access.buffer, access.is_store);
      use.accesses.push_back(
          {access.is_store, access.projected_extent, access.width, access.limit, access.reason});
      const std::pair candidate(!access.moves_with_lanes, access.width);
      auto& best = narrowest.try_emplace({use.name, use.written}, candidate).first->second;
      best = std::min(best, candidate);
      use.vector_width = best.second;
    }
  }
}

void describe_kernel(const compile::CallPlan& call, const host::Launch& launch, const Bindings& bound,
                     StepDescription& step) {
  step.kernel_name = launch.kernel.name;
  step.scheduler = launch.kernel.scheduler;
  step.grid = call.launch(step.id).grid;
  step.block = launch.kernel.block;
  step.shared_bytes = launch.kernel.shared_bytes;
  step.kernels = static_cast<int>(launch.parts().size());
  for (const dataflow::Member& member : launch.segment.members) {
    if (call.plan().graph[member.tensor].as<ir::PeerReshard>() == nullptr) continue;
    step.computes.push_back(member.tensor);
    step.parts.push_back({member.tensor, bytes_from_peers(call.plan().graph, member.tensor, bound)});
    step.bytes_received = step.bytes_received.value_or(0) + step.parts.back().bytes_received;
  }
  step.exchanges = evaluate(launch.kernel.exchanges, bound);
  int accesses = 0, proved = 0;
  std::unordered_map<const codegen::KernelBody*, int> proved_of_body;  // which twins share
  for (const host::Launch& part : launch.parts()) {
    step.computes.insert(step.computes.end(), part.kernel.computes.begin(), part.kernel.computes.end());
    const lower::MemoryAccesses& own =
        (part.kernel.original ? *part.kernel.original : part.kernel).memory_accesses;
    const auto [known, is_new] = proved_of_body.try_emplace(part.kernel.body.get());
    if (is_new) known->second = own.prove_in_bounds(bound);
    accesses += own.size();
    proved += known->second;
  }
  std::ranges::sort(step.computes);
  step.computes.erase(std::unique(step.computes.begin(), step.computes.end()), step.computes.end());
  step.accesses_proved = accesses == 0 ? 1 : static_cast<double>(proved) / accesses;
}

StepDescription describe_step(const compile::CallPlan& call, host::StepId id, const Bindings& bound,
                              const LinkModel& links) {
  const host::Step& planned = call.plan().steps[id];
  StepDescription step{id, std::string(call.plan().kind_of(id)), call.reusable->step_origins[id].label};
  step.stream = planned.stream;
  step.after = planned.after;
  step.origins = call.reusable->step_origins[id].all;
  step.flops = flops_of(call, id);
  TensorUses uses(step, call);
  for (const host::Region& region : planned.reads) uses.of(region.buffer, false);
  for (const host::Region& region : planned.writes) uses.of(region.buffer, true);
  for (const Traffic& traffic : traffic_of(call, id, bound)) {
    const int64_t bytes = std::llround(traffic.bytes);
    uses.of(traffic.buffer, traffic.writes).bytes_moved += bytes;
    step.bytes_moved += bytes;
  }
  std::visit(Overloaded{[&](const host::Launch& launch) {
                          describe_kernel(call, launch, bound, step);
                          describe_accesses(launch, uses);
                        },
                        [&](const host::LibraryCall&) { step.computes = call.plan().results_of(id); },
                        [&](const host::Copy& copy) {
                          step.computes = {copy.tensor};
                          step.bytes_received = copy.crossing ? call.copy(id).written_bytes : 0;
                          step.parts = {{copy.tensor, *step.bytes_received}};
                        },
                        [&](const host::Collective&) {
                          step.computes = call.plan().results_of(id);
                          int64_t received = 0;
                          for (size_t i = 0; i < step.computes.size(); ++i) {
                            step.parts.push_back({step.computes[i], call.transfers(id)[i].bytes_received});
                            received += step.parts.back().bytes_received;
                          }
                          step.bytes_received = received;
                        }},
             planned.work);
  step.estimated_seconds = estimate_seconds(call, step, links);
  return step;
}

std::vector<TensorDescription> describe_tensors(const compile::CallPlan& call, const Bindings& bound,
                                                bool with_origins) {
  const ir::Graph& graph = call.plan().graph;
  std::vector<TensorDescription> described;
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    const ir::Tensor& tensor = graph[id];
    TensorDescription& entry = described.emplace_back(
        TensorDescription{graph.label(id), !tensor.name.empty(), std::string(ir::op_name(tensor)),
                          tensor.operands, tensor.dtype, compile::evaluate_each(tensor.shape, bound)});
    if (!tensor.sharding || call.plan().holds(id))
      entry.local_shape =
          tensor.sharding ? compile::evaluate_each(tensor.layout().extents(), bound) : entry.shape;
    if (tensor.sharding) entry.sharding = layout::to_string(*tensor.sharding);
    if (with_origins) entry.origin = tensor.origin;
  }
  return described;
}

PlanEffects effects_of(const compile::CallPlan& call) {
  const host::Program& plan = call.plan();
  PlanEffects effects;
  for (const host::Step& step : plan.steps) {
    StepEffects& entry = effects.steps.emplace_back();
    for (const host::Region& read : step.reads) entry.reads.push_back(plan.memory_of(read.buffer));
    for (const host::Region& write : step.writes) entry.writes.push_back(plan.memory_of(write.buffer));
    entry.communicates = step.moves_data();
  }
  for (const compile::CallPlan::Buffer& buffer : call.buffers)
    effects.workspace_bytes.push_back(buffer.argument < 0 ? buffer.span.size() : 0);
  return effects;
}

}  // namespace

const LinkModel& links_for(const compile::Program& program, const LinkModel& asked) {
  cost::check_links(asked);
  return asked == LinkModel() ? program.options().links : asked;
}

PlanDescription describe_call(const compile::Program& program, const compile::CallPlan& call, int rank,
                              std::string arch, const LinkModel& asked) {
  const LinkModel& links = links_for(program, asked);
  const Bindings bound = call.reusable->parameters.bind(call.signature);
  PlanDescription description{.rank = rank,
                              .world_size = program.graph().world_size(),
                              .arch = std::move(arch),
                              .sizes = program.named_sizes(call.signature.values),
                              .links = links,
                              .tensors = describe_tensors(call, bound, shows_origins(program.fusion())),
                              .workspace_bytes = call.workspace_bytes,
                              .peak_bytes = call.workspace_bytes,
                              .notes = call.plan().graph.notes};
  for (size_t i = 0; i < program.arguments().size(); ++i) {
    if (!program.arguments()[i].into) description.peak_bytes += call.argument_spans[i].size();
  }
  for (host::StepId id = 0; id < std::ssize(call.plan().steps); ++id)
    description.steps.push_back(describe_step(call, id, bound, links));
  const CollectivesBeside beside = predict_timeline(description);
  explain_exposure(description, beside, effects_of(call), program.options());
  return description;
}

void add_counts(const compile::CallPlan& call, std::span<const KernelCounts> counts,
                PlanDescription& description) {
  description.emulated = true;
  for (const auto& [position, kernel] : call.plan().kernels()) {
    StepDescription& step = description.steps[position];
    const KernelCounts& counted = counts[position];
    step.coalescing = counted.coalescing();
    step.bank_conflicts = counted.bank_conflicts;
    for (TensorUse& use : step.tensors) use.counted_bytes = 0;
    TensorUses uses(step, call);
    for (size_t i = 0; i < counted.bytes.size(); ++i) {
      const lower::KernelParameter& parameter = kernel->parameters[i];
      if (parameter.kind != lower::KernelParameter::Kind::Pointer) continue;
      auto& bytes = uses.of(parameter.buffer, parameter.written).counted_bytes;
      bytes = bytes.value_or(0) + counted.bytes[i];
    }
  }
}

}  // namespace meshfuse::report
