// Every stage between a program and one rank's plan, in order.
#include "compile/pipeline.h"

#include <fmt/core.h>

#include <algorithm>

#include "codegen/cuda_writer.h"
#include "fuse/segmentation.h"
#include "lower/passes.h"
#include "meshfuse/error.h"
#include "schedule/reduction_limits.h"
#include "schedule/schedule_printer.h"
#include "schedule/schedulers.h"
#include "sharding/propagate/absent_addends.h"
#include "sharding/propagate/propagation.h"
#include "support/overloaded.h"
#include "transforms/simplify.h"

namespace meshfuse::compile {
namespace {

/// A launch over the target's limits is blamed on the tensor that shapes it.
lower::LoweredKernel lower_or_blame(const schedule::SchedulingContext& context,
                                    const schedule::KernelSchedule& schedule) {
  try {
    return lower::lower_kernel(context, schedule);
  } catch (const Error& error) {
    const ir::Tensor& tensor = context.problem.graph[context.problem.reference->tensor];
    throw Error(ir::located(tensor.hand_schedule.empty() ? tensor.origin : tensor.hand_schedule.back().origin,
                            error.what()));
  }
}

codegen::GeneratedKernel generate_kernel(const fuse::Segmentation& segmentation,
                                         const dataflow::KernelSegment& segment, int step_id,
                                         const PipelineOptions& options, Guards& guards) {
  const dataflow::KernelProblem problem(segmentation.graph, segmentation.memory, segment);
  const schedule::SchedulingContext context{{problem, options.target, guards}, options.variant};
  schedule::KernelSchedule schedule = schedule::schedule_kernel(context);
  lower::LoweredKernel lowered = lower_or_blame(context, schedule);
  codegen::GeneratedKernel kernel = codegen::write_cuda(
      lowered.kernel, segmentation.graph, fmt::format("step{}_{}", step_id, schedule.scheduler), step_id);

  if (options.keep_intermediate_text) {
    kernel.loop_domains = schedule::loop_domains_text(problem, schedule, guards.call());
    kernel.kernel_ir = lower::to_string(lowered.kernel);
  }
  kernel.accesses = std::move(lowered.widths);
  kernel.computes = problem.flow.evaluated();
  std::ranges::sort(kernel.computes);
  kernel.computes.erase(std::unique(kernel.computes.begin(), kernel.computes.end()), kernel.computes.end());
  kernel.scheduler = std::move(schedule.scheduler);
  kernel.decisions = std::move(schedule.notes);
  return kernel;
}

}  // namespace

ir::Graph distribute(const ir::Graph& program, bool strict_communication, Guards& guards) {
  ir::Graph graph = transforms::specialize_sizes(program, guards);
  graph = transforms::remove_redundancy(graph);
  graph = transforms::fuse_online_softmax(graph, schedule::kMaxRowInRegisters, guards);
  graph = transforms::fit_ops_to_kernels(graph);
  graph = sharding::propagate_shardings(graph, strict_communication, guards);
  graph = sharding::mask_absent_addends(graph);
  return transforms::remove_redundancy(graph);
}

Plan plan_rank(const ir::Graph& distributed, const dataflow::ExternalViews& views,
               const PipelineOptions& options, Guards& guards) {
  fuse::Segmentation segmentation = fuse::segment(distributed, views, options.rank, options.target, guards);
  Plan plan;
  for (const fuse::Segment& part : segmentation.segments) {
    PlanStep& step = plan.steps.emplace_back(PlanStep{.id = static_cast<int>(plan.steps.size())});
    std::visit(Overloaded{[&](const dataflow::KernelSegment& kernel) {
                            step.work = generate_kernel(segmentation, kernel, step.id, options, guards);
                          },
                          [&](const auto& library_call) { step.work = library_call; }},
               part);
  }
  for (const ir::OutputDeclaration& output : segmentation.graph.outputs)
    plan.output_allocations.push_back(segmentation.memory[output.tensor].allocation);
  if (options.keep_intermediate_text)
    plan.tensor_domains =
        schedule::tensor_domains_text(segmentation.graph, segmentation.memory, guards.call());
  plan.graph = std::move(segmentation.graph);
  plan.buffers = std::move(segmentation.memory.buffers());
  plan.segmentation_notes = std::move(segmentation.notes);
  plan.guards = guards.conditions();
  return plan;
}

}  // namespace meshfuse::compile
