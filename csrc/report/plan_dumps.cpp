#include "report/plan_dumps.h"

#include <fmt/format.h>

#include "device/cuda/nvrtc.h"
#include "ir/printer.h"

namespace meshfuse::report {
namespace {

/// Each kernel's text under its step's label.
template <typename TextOf>
std::string text_by_kernel(const compile::ReusablePlan& reusable, const TextOf& text_of) {
  std::string text;
  for (const auto& [position, kernel] : reusable.plan.kernels()) {
    text += reusable.step_origins[position].title + ":\n" + text_of(*kernel, position);
  }
  return text;
}

/// The same with each part of a batch under a heading of its own.
template <typename TextOf>
std::string text_by_part(const compile::ReusablePlan& reusable, const TextOf& text_of) {
  std::string text;
  for (const auto& [position, kernel] : reusable.plan.kernels()) {
    const std::span<const host::Launch> parts =
        std::get<host::Launch>(reusable.plan.steps[position].work).parts();
    for (size_t i = 0; i < parts.size(); ++i) {
      text += fmt::format("{}{}:\n{}", reusable.step_origins[position].title,
                          parts.size() > 1 ? fmt::format(", part {}", i) : "", text_of(parts[i].kernel));
    }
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
  const auto names_of = [&](std::span<const host::Region> regions) {
    std::vector<std::string_view> names;
    for (const host::Region& region : regions) names.push_back(plan.buffers()[region.buffer].name);
    return fmt::format("{}", fmt::join(names, ", "));
  };
  std::string text;
  for (host::StepId id = 0; id < std::ssize(plan.steps); ++id) {
    const host::Step& step = plan.steps[id];
    text += fmt::format("{}:\n  reads {}\n  writes {}\n", reusable.step_origins[id].label,
                        names_of(step.reads), names_of(step.writes));
    for (const std::string& origin : reusable.step_origins[id].all) text += "  from " + origin + "\n";
    const auto* launch = step.as<host::Launch>();
    if (launch == nullptr) continue;
    for (const host::Launch& part : launch->parts()) {
      std::vector<std::string> computed;
      for (const ir::TensorId tensor : part.kernel.computes) computed.push_back(plan.graph.label(tensor));
      text += fmt::format("  computes {}\n  {}\n", fmt::join(computed, ", "), part.why_apart);
    }
  }
  return text;
}

/// Quoted, since a backslash at the end of a comment would join the next line to it.
std::string origin_comments(const compile::StepOrigins& origins) {
  std::string comments;
  for (const std::string& origin : origins.all) comments += fmt::format("// from \"{}\"\n", origin);
  return comments;
}

std::string widths_text(const compile::Plan& plan, const codegen::GeneratedKernel& kernel) {
  std::string text;
  for (const vectorize::AccessWidth& access : kernel.accesses) {
    text += fmt::format("  {} {}: width {} of {}, projected extent {}. {}\n",
                        access.is_store ? "store" : "load", plan.buffers()[access.buffer].name, access.width,
                        access.limit, access.projected_extent, access.reason);
  }
  return text;
}

std::string launch_text(const compile::CallPlan& call, const codegen::GeneratedKernel& kernel, int position) {
  const auto& launch = call.launch(position);
  std::string text =
      fmt::format("  grid ({}), block ({}), {} bytes of shared memory\n", fmt::join(launch.grid, ", "),
                  fmt::join(kernel.block, ", "), kernel.shared_bytes);
  const Bindings bound = call.reusable->parameters.bind(call.signature);
  for (const lower::KernelParameter& parameter : kernel.parameters) {
    if (parameter.name.empty()) break;  // the rest of a table is padding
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
  for (size_t id = 0; id < plan.buffers().size(); ++id) {
    const dataflow::PlanBuffer& buffer = plan.buffers()[id];
    const std::string place =
        buffer.role == dataflow::PlanBuffer::Role::Workspace
            ? fmt::format("workspace + {}", call.buffers[id].workspace_offset)
            : fmt::format("{} {}", buffer.role == dataflow::PlanBuffer::Role::Input ? "input" : "output",
                          buffer.position);
    text += fmt::format("%{} {}: {} bytes at {}\n", id, buffer.name, call.buffers[id].span.size(), place);
  }
  const Bindings bound = call.reusable->parameters.bind(call.signature);
  const auto regions_text = [&](std::span<const host::Region> regions) {
    std::vector<std::string> parts;
    for (const host::Region& region : regions) {
      const int64_t first = evaluate(region.offset, bound);
      parts.push_back(fmt::format("%{}[{}:{}]", region.buffer, first, first + evaluate(region.bytes, bound)));
    }
    return fmt::format("{}", fmt::join(parts, ", "));
  };
  for (host::StepId id = 0; id < std::ssize(plan.steps); ++id) {
    const host::Step& step = plan.steps[id];
    text += fmt::format("{}: ({}) -> ({}) on stream {}{}{}\n", call.reusable->step_origins[id].title,
                        regions_text(step.reads), regions_text(step.writes), step.stream,
                        step.after.empty() ? "" : " after step ", fmt::join(step.after, ", "));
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
  for (host::StepId id = 0; id < std::ssize(call.plan().steps); ++id) {
    const auto* collective = call.plan().steps[id].as<host::Collective>();
    if (collective == nullptr) continue;
    for (size_t part = 0; part < collective->parts.size(); ++part) {
      const ir::Tensor& result = graph[collective->parts[part].tensor];
      const sharding::Transfer& transfer = call.transfers(id)[part];
      const std::string which = collective->parts.size() == 1
                                    ? ""
                                    : fmt::format(", part {} ({} of {})", part, ir::name_of(transfer.kind),
                                                  graph.label(collective->parts[part].tensor));
      text += fmt::format("{}{}: {} -> {}, {} bytes received\n{}", call.reusable->step_origins[id].title,
                          which, sharding(graph[result.operands[0]]), sharding(result),
                          transfer.bytes_received, transfer_text(transfer));
    }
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
  const auto by_part = [&](Dump dump, const auto& text_of) {
    dumps_.write(dump, [&] { return text_by_part(reusable, text_of); });
  };
  dumps_.write(Dump::FusionIrMath, [&] { return ir::math_text(plan.graph); });
  dumps_.write(Dump::FusionIr, [&] {
    return plan.tensor_domains + text_by_part(reusable, [](const auto& k) { return k.loop_domains; });
  });
  dumps_.write(Dump::SegmentedFusion, [&] { return segments_text(reusable); });
  by_part(Dump::SchedulerParams,
          [](const codegen::GeneratedKernel& k) { return indented_lines(k.decisions); });
  by_part(Dump::Vectorization, [&](const codegen::GeneratedKernel& k) { return widths_text(plan, k); });
  by_part(Dump::KernelIr, [](const codegen::GeneratedKernel& k) { return k.kernel_ir; });
  for (const auto& entry : plan.kernels()) {
    const codegen::GeneratedKernel& kernel = *entry.second;
    dumps_.write(Dump::CudaKernel, [&] {
      return origin_comments(reusable.step_origins[entry.first]) + kernel.readable_function();
    });
    dumps_.write(Dump::Ptx, [&] { return compile_with_nvrtc(kernel.readable_source(), target).ptx; });
  }
  dumps_.write(Dump::PtxasVerbose, [&] {
    return text_by_kernel(reusable, [&](const codegen::GeneratedKernel& k, int) {
      return compile_with_nvrtc(k.readable_source(), target).log;
    });
  });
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
