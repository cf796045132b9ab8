#include "report/describe.h"

#include <algorithm>
#include <array>

#include "compile/declared_layout.h"
#include "compile/rank_position.h"
#include "compile/step_queries.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace meshfuse::report {
namespace {

// An H100's rate without tensor cores, against its 16-bit rate with them.
constexpr double kWideMatmulSlowdown = 12;

double memory_seconds(const StepDescription& step, const LinkModel& links) {
  double bytes = 0;
  for (const TensorUse& tensor : step.tensors) bytes += static_cast<double>(tensor.local_bytes);
  return bytes / links.memory_bandwidth;
}

double arithmetic_seconds(const Gemm& gemm, const LinkModel& links) {
  double flops = size_of(gemm.operand_type) > 2 ? 2 * kWideMatmulSlowdown : 2;
  for (const int64_t extent : {gemm.batches, gemm.m, gemm.n, gemm.k}) flops *= static_cast<double>(extent);
  return flops / links.matmul_flops;
}

/// Links inside and between nodes work at once, in both directions; the busiest sets the time.
double transfer_seconds(const sharding::Transfer& transfer, int rank, const LinkModel& links) {
  const auto is_remote = [&](int peer) { return peer / links.ranks_per_node != rank / links.ranks_per_node; };
  const auto link_seconds = [&](int64_t bytes, bool remote) {
    if (bytes == 0) return 0.0;
    return remote ? links.inter_node_latency + static_cast<double>(bytes) / links.inter_node_bandwidth
                  : links.intra_node_latency + static_cast<double>(bytes) / links.intra_node_bandwidth;
  };
  if (const auto& collective = transfer.collective) {
    if (collective->own_group < 0) return 0;
    const int64_t bytes = transfer.kind == ir::CommunicationKind::Broadcast
                              ? collective->count * size_of(collective->dtype)
                              : transfer.bytes_received;
    return link_seconds(bytes, std::ranges::any_of(collective->groups[collective->own_group], is_remote));
  }
  double seconds = 0;
  for (const auto* runs : {&transfer.sends, &transfer.receives}) {
    int64_t near = 0, far = 0;
    for (const auto& run : *runs) (is_remote(run.peer) ? far : near) += run.bytes;
    seconds = std::max({seconds, link_seconds(near, false), link_seconds(far, true)});
  }
  return seconds;
}

/// A step's entry for a buffer. Reading and writing one name make two entries.
TensorUse& use_of(StepDescription& step, const compile::CallPlan& call, dataflow::BufferId buffer,
                  bool written) {
  const std::string& name = call.plan().buffers[buffer].name;
  for (TensorUse& use : step.tensors) {
    if (use.name == name && use.written == written) return use;
  }
  return step.tensors.emplace_back(TensorUse{name, written, call.buffers[buffer].tensor_bytes});
}

void describe_kernel(const compile::CallPlan& call, const codegen::GeneratedKernel& kernel,
                     StepDescription& step) {
  step.computes = kernel.computes;
  step.kernel_name = kernel.name;
  step.scheduler = kernel.scheduler;
  step.block = kernel.block;
  step.shared_bytes = kernel.shared_bytes;
  for (const vectorize::AccessWidth& access : kernel.accesses) {
    TensorUse& use = use_of(step, call, access.buffer, access.is_store);
    use.vector_width = use.accesses.empty() ? access.width : std::min(use.vector_width, access.width);
    use.accesses.push_back(
        {access.is_store, access.projected_extent, access.width, access.limit, access.reason});
  }
}

StepDescription describe_step(const compile::CallPlan& call, size_t position, int rank,
                              const LinkModel& links) {
  const compile::PlanStep& planned = call.plan().steps[position];
  StepDescription step{planned.id, std::string(compile::kind_of(call.plan(), planned)),
                       call.reusable->step_labels[position]};
  for (const compile::BufferUse& use : compile::buffers_used_by(planned))
    use_of(step, call, use.buffer, use.written);
  std::visit(Overloaded{[&](const codegen::GeneratedKernel& kernel) { describe_kernel(call, kernel, step); },
                        [&](const auto& other) { step.computes = {other.tensor}; }},
             planned.work);
  std::visit(Overloaded{[&](const compile::KernelCall& launch) {
                          step.grid = launch.grid;
                          if (std::ranges::count(launch.grid, 0) != 0) return;
                          step.estimated_seconds = links.launch_latency + memory_seconds(step, links);
                        },
                        [&](const compile::MatmulCall& matmul) {
                          step.estimated_seconds =
                              links.launch_latency +
                              std::max(memory_seconds(step, links), arithmetic_seconds(matmul.gemm, links));
                        },
                        [&](const compile::CommunicationCall& communication) {
                          step.bytes_received = communication.transfer.bytes_received;
                          step.estimated_seconds = transfer_seconds(communication.transfer, rank, links);
                        }},
             call.steps[position]);
  return step;
}

std::vector<TensorDescription> describe_tensors(const compile::CallPlan& call, int rank) {
  const ir::Graph& graph = call.plan().graph;
  const compile::RankPosition position(graph, rank);
  const Bindings bound = call.reusable->parameters.bind(call.signature);
  std::vector<TensorDescription> described;
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    const ir::Tensor& tensor = graph[id];
    TensorDescription& entry = described.emplace_back(
        TensorDescription{graph.label(id), !tensor.name.empty(), std::string(ir::name_of(tensor.op)),
                          tensor.operands, tensor.dtype, compile::evaluate_each(tensor.shape, bound)});
    if (position.holds(tensor))
      entry.local_shape =
          tensor.sharding ? compile::evaluate_each(tensor.layout().extents(), bound) : entry.shape;
    if (tensor.sharding) entry.sharding = layout::to_string(*tensor.sharding);
  }
  return described;
}

}  // namespace

void check_link_model(const LinkModel& links) {
  if (!(links.ranks_per_node > 0 && links.intra_node_bandwidth > 0 && links.inter_node_bandwidth > 0 &&
        links.memory_bandwidth > 0 && links.matmul_flops > 0)) {
    fail("the link model's ranks a node, bandwidths and matmul rate must be positive");
  }
  if (!(links.intra_node_latency >= 0 && links.inter_node_latency >= 0 && links.launch_latency >= 0)) {
    fail("the link model's latencies must not be negative");
  }
}

PlanDescription describe_call(const compile::Program& program, const compile::CallPlan& call, int rank,
                              std::string arch, const LinkModel& links) {
  check_link_model(links);
  PlanDescription description{.rank = rank,
                              .world_size = program.graph().world_size(),
                              .arch = std::move(arch),
                              .sizes = program.named_sizes(call.signature.values),
                              .links = links,
                              .tensors = describe_tensors(call, rank),
                              .workspace_bytes = call.workspace_bytes,
                              .peak_bytes = call.workspace_bytes};
  for (size_t i = 0; i < program.arguments().size(); ++i) {
    if (!program.arguments()[i].into) description.peak_bytes += call.argument_spans[i].size();
  }
  for (size_t position = 0; position < call.steps.size(); ++position) {
    description.steps.push_back(describe_step(call, position, rank, links));
    description.estimated_seconds += description.steps.back().estimated_seconds;
  }
  return description;
}

void add_counts(const compile::CallPlan& call, std::span<const KernelCounts> counts,
                PlanDescription& description) {
  for (const auto& [position, kernel] : compile::kernels_of(call.plan())) {
    StepDescription& step = description.steps[position];
    const KernelCounts& counted = counts[position];
    step.coalescing = counted.coalescing();
    step.bank_conflicts = counted.bank_conflicts;
    for (TensorUse& use : step.tensors) use.counted_bytes = 0;
    for (size_t i = 0; i < counted.bytes.size(); ++i) {
      const lower::KernelParameter& parameter = kernel->parameters[i];
      if (parameter.kind != lower::KernelParameter::Kind::Pointer) continue;
      auto& bytes = use_of(step, call, parameter.buffer, parameter.written).counted_bytes;
      bytes = bytes.value_or(0) + counted.bytes[i];
    }
  }
}

}  // namespace meshfuse::report
