#include <algorithm>

#include "codegen/cuda_writer.h"
#include "host/passes.h"
#include "lower/passes.h"
#include "schedule/schedule_printer.h"
#include "schedule/schedulers.h"
#include "support/check.h"

namespace meshfuse::host {
namespace {

/// A launch over the target's limits is blamed on the tensor that shapes it.
lower::LoweredKernel lower_or_blame(const schedule::SchedulingContext& context,
                                    const schedule::KernelSchedule& schedule) {
  try {
    return lower::lower_kernel(context, schedule);
  } catch (const Error& error) {
    const dataflow::KernelProblem& problem = context.problem;
    throw Error(ir::located(problem.by_hand != nullptr
                                ? problem.graph[problem.by_hand->tensor].hand_schedule.back().origin
                                : problem.graph[problem.reference->tensor].origin,
                            error.what()));
  }
}

codegen::GeneratedKernel generate(const schedule::SchedulingContext& context, StepId id,
                                  ir::DomainPrinter* printer) {
  schedule::KernelSchedule schedule = schedule::schedule_kernel(context);
  lower::LoweredKernel lowered = lower_or_blame(context, schedule);
  codegen::GeneratedKernel kernel =
      codegen::write_cuda(lowered.kernel, context.problem.graph, schedule.scheduler, id);

  if (printer != nullptr) {
    kernel.loop_domains = schedule::loop_domains_text(context.problem, schedule, *printer);
    kernel.kernel_ir = lower::to_string(lowered.kernel);
  }
  kernel.accesses = std::move(lowered.widths);
  kernel.memory_accesses = std::move(lowered.accesses);
  kernel.computes = context.problem.flow.evaluated();
  std::ranges::sort(kernel.computes);
  kernel.computes.erase(std::unique(kernel.computes.begin(), kernel.computes.end()), kernel.computes.end());
  kernel.scheduler = std::move(schedule.scheduler);
  kernel.decisions = std::move(schedule.notes);
  return kernel;
}

/// Those that the kernel has a parameter for, in the order of its parameters.
std::vector<Region> touched(std::span<const Region> regions, const codegen::GeneratedKernel& kernel) {
  std::vector<Region> kept;
  for (const lower::KernelParameter& parameter : kernel.parameters) {
    const auto region = std::ranges::find(regions, parameter.buffer, &Region::buffer);
    if (parameter.kind == lower::KernelParameter::Kind::Pointer && region != regions.end())
      kept.push_back(*region);
  }
  return kept;
}

}  // namespace

Program generate_kernels(Program program, const KernelOptions& options, Guards& guards) {
  ir::DomainPrinter printer(program.graph, guards.call());
  if (options.keep_intermediate_text)
    program.tensor_domains = schedule::tensor_domains_text(program.graph, program.memory, printer);
  for (StepId id = 0; id < std::ssize(program.steps); ++id) {
    Step& step = program.steps[id];
    auto* launch = std::get_if<Launch>(&step.work);
    if (launch == nullptr) continue;
    const dataflow::KernelProblem problem(program.graph, program.memory, launch->segment);
    launch->kernel = generate({{problem, options.target, guards}, options.variant}, id,
                              options.keep_intermediate_text ? &printer : nullptr);
    step.reads = touched(step.reads, launch->kernel);
    step.writes = touched(step.writes, launch->kernel);
  }
  return program;
}

}  // namespace meshfuse::host
