#include "report/plan_dumps.h"

#include <fmt/format.h>

#include "compile/step_queries.h"
#include "device/cuda/nvrtc.h"
#include "ir/printer.h"
#include "support/overloaded.h"

namespace meshfuse::report {
namespace {

/// Each kernel's text under its step's label.
template <typename TextOf>
std::string text_by_kernel(const compile::ReusablePlan& reusable, const TextOf& text_of) {
  std::string text;
  for (const auto& [position, kernel] : compile::kernels_of(reusable.plan)) {
    text += reusable.step_labels[position] + ":\n" + text_of(*kernel, position);
  }
  return text;
}

std::string indented_lines(std::span<const std::string> lines) {
  std::string text;
  for (const std::string& line : lines) text += "  " + line + "\n";
  return text;
}

std::string segments_text(const compile::ReusablePlan& reusable) {
  const compile::Plan& plan = reusable.plan;
  std::string text;
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    std::vector<std::string> read, written, computed;
    for (const compile::BufferUse& use : compile::buffers_used_by(plan.steps[position])) {
      (use.written ? written : read).push_back(plan.buffers[use.buffer].name);
    }
    text += fmt::format("{}:\n  reads {}\n  writes {}\n", reusable.step_labels[position],
                        fmt::join(read, ", "), fmt::join(written, ", "));
    if (const auto* kernel = std::get_if<codegen::GeneratedKernel>(&plan.steps[position].work)) {
      for (const ir::TensorId id : kernel->computes) computed.push_back(plan.graph.label(id));
      text += fmt::format("  computes {}\n", fmt::join(computed, ", "));
    }
  }
  return text + "notes:\n" + indented_lines(plan.segmentation_notes);
}

std::string widths_text(const compile::Plan& plan, const codegen::GeneratedKernel& kernel) {
  std::string text;
  for (const vectorize::AccessWidth& access : kernel.accesses) {
    text += fmt::format("  {} {}: width {} of {}, projected extent {}. {}\n",
                        access.is_store ? "store" : "load", plan.buffers[access.buffer].name, access.width,
                        access.limit, access.projected_extent, access.reason);
  }
  return text;
}

std::string launch_text(const compile::CallPlan& call, const codegen::GeneratedKernel& kernel, int position) {
  const auto& launch = std::get<compile::KernelCall>(call.steps[position]);
  std::string text =
      fmt::format("  grid ({}), block ({}), {} bytes of shared memory\n", fmt::join(launch.grid, ", "),
                  fmt::join(kernel.block, ", "), kernel.shared_bytes);
  const Bindings bound = call.reusable->parameters.bind(call.signature);
  for (const lower::KernelParameter& parameter : kernel.parameters) {
    if (parameter.kind == lower::KernelParameter::Kind::Index ||
        parameter.kind == lower::KernelParameter::Kind::Divisor) {
      text += fmt::format("  {} = {} = {}\n", parameter.name, to_string(parameter.value),
                          evaluate(parameter.value, bound));
    }
  }
  return text;
}

std::string host_program_text(const compile::CallPlan& call) {
  const compile::Plan& plan = call.plan();
  std::string text = fmt::format("workspace of {} bytes\n", call.workspace_bytes);
  for (size_t id = 0; id < plan.buffers.size(); ++id) {
    const dataflow::PlanBuffer& buffer = plan.buffers[id];
    const std::string place =
        buffer.role == dataflow::PlanBuffer::Role::Workspace
            ? fmt::format("workspace + {}", call.buffers[id].workspace_offset)
            : fmt::format("{} {}", buffer.role == dataflow::PlanBuffer::Role::Input ? "input" : "output",
                          buffer.position);
    text += fmt::format("%{} {}: {} bytes at {}\n", id, buffer.name, call.buffers[id].span.size(), place);
  }
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    std::vector<std::string> read, written;
    for (const compile::BufferUse& use : compile::buffers_used_by(plan.steps[position])) {
      (use.written ? written : read).push_back(fmt::format("%{}", use.buffer));
    }
    text += fmt::format("{}: ({}) -> ({})\n", call.reusable->step_labels[position], fmt::join(read, ", "),
                        fmt::join(written, ", "));
  }
  text += "valid while:\n";
  for (const Expr& guard : plan.guards) text += "  " + to_string(guard) + "\n";
  return text;
}

std::string transfer_text(const sharding::Transfer& transfer) {
  std::string text;
  if (const auto& collective = transfer.collective; collective && collective->own_group >= 0) {
    text += fmt::format("  {} {} elements among ranks {}\n", collective->count, name_of(collective->dtype),
                        fmt::join(collective->groups[collective->own_group], ", "));
  }
  for (const auto& run : transfer.sends) {
    text += fmt::format("  send {} bytes at {} to rank {}\n", run.bytes, run.offset, run.peer);
  }
  for (const auto& run : transfer.receives) {
    text += fmt::format("  receive {} bytes at {} from rank {}\n", run.bytes, run.offset, run.peer);
  }
  for (const sharding::SelfCopy& copy : transfer.copies) {
    text +=
        fmt::format("  keep {} bytes, from {} to {}\n", copy.bytes, copy.source_offset, copy.target_offset);
  }
  return text;
}

std::string communications_text(const compile::CallPlan& call) {
  const ir::Graph& graph = call.plan().graph;
  const auto sharding = [](const ir::Tensor& t) { return t.sharding ? layout::to_string(*t.sharding) : ""; };
  std::string text;
  for (size_t position = 0; position < call.steps.size(); ++position) {
    const auto* communication = std::get_if<compile::CommunicationCall>(&call.steps[position]);
    if (communication == nullptr) continue;
    const ir::Tensor& result =
        graph[std::get<host::CommunicationStep>(call.plan().steps[position].work).tensor];
    text += fmt::format("{}: {} -> {}, {} bytes received\n{}", call.reusable->step_labels[position],
                        sharding(graph[result.operands[0]]), sharding(result),
                        communication->transfer.bytes_received, transfer_text(communication->transfer));
  }
  return text.empty() ? "none\n" : text;
}

}  // namespace

PlanDumps::PlanDumps(const ir::Graph& program, int rank) : dumps_(Dumps::from_environment(rank)) {
  dumps_.write(Dump::FusionIrOriginal, [&] { return ir::math_text(program); });
}

bool PlanDumps::wants_intermediate_text() const {
  return dumps_.wants(Dump::FusionIr) || dumps_.wants(Dump::KernelIr);
}

void PlanDumps::saw_plan(const compile::ReusablePlan& reusable, const Target& target) const {
  const compile::Plan& plan = reusable.plan;
  const auto by_kernel = [&](Dump dump, const auto& text_of) {
    dumps_.write(dump,
                 [&] { return text_by_kernel(reusable, [&](const auto& k, int) { return text_of(k); }); });
  };
  dumps_.write(Dump::FusionIrMath, [&] { return ir::math_text(plan.graph); });
  dumps_.write(Dump::FusionIr, [&] {
    return plan.tensor_domains + text_by_kernel(reusable, [](const auto& k, int) { return k.loop_domains; });
  });
  dumps_.write(Dump::SegmentedFusion, [&] { return segments_text(reusable); });
  by_kernel(Dump::SchedulerParams,
            [](const codegen::GeneratedKernel& k) { return indented_lines(k.decisions); });
  by_kernel(Dump::Vectorization, [&](const codegen::GeneratedKernel& k) { return widths_text(plan, k); });
  by_kernel(Dump::KernelIr, [](const codegen::GeneratedKernel& k) { return k.kernel_ir; });
  for (const auto& entry : compile::kernels_of(plan)) {
    const codegen::GeneratedKernel& kernel = *entry.second;
    dumps_.write(Dump::CudaKernel, [&] { return kernel.source.substr(kernel.function_start); });
    dumps_.write(Dump::Ptx, [&] { return compile_with_nvrtc(kernel.source, target).ptx; });
  }
  by_kernel(Dump::PtxasVerbose,
            [&](const codegen::GeneratedKernel& k) { return compile_with_nvrtc(k.source, target).log; });
}

void PlanDumps::saw_call(const compile::CallPlan& call) const {
  dumps_.write(Dump::LaunchParam, [&] {
    return text_by_kernel(*call.reusable,
                          [&](const auto& k, int position) { return launch_text(call, k, position); });
  });
  dumps_.write(Dump::HostIr, [&] { return host_program_text(call); });
  dumps_.write(Dump::Communication, [&] { return communications_text(call); });
}

}  // namespace meshfuse::report
