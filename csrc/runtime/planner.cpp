#include "meshfuse/planner.h"

#include "codegen/prelude.h"
#include "comm/seating.h"
#include "compile/declared_layout.h"
#include "compile/plan_cache.h"
#include "device/cuda/nvrtc.h"
#include "ops/fusion_access.h"
#include "report/describe.h"
#include "report/options_text.h"
#include "report/plan_dumps.h"
#include "runtime/shared_options.h"
#include "support/check.h"
#include "text/writer.h"

namespace meshfuse {
namespace {

/// With grids among peers that are resident on that architecture's GPU.
std::shared_ptr<const compile::Program> fitted_to(const std::string& arch,
                                                  const std::shared_ptr<const compile::Program>& program) {
  if (!program->options().peer_memory) return program;
  const int blocks = peer_blocks_on_own_gpus(Target::named(arch).multiprocessors);
  if (program->options().peer_blocks <= blocks) return program;
  compile::SharedOptions options = program->options();
  options.peer_blocks = blocks;
  return std::make_shared<const compile::Program>(program->fusion(), std::move(options));
}

compile::CallPlan plan_as_declared(const compile::Program& program, const PlanOptions& options) {
  const int world = program.graph().world_size();
  if (options.rank < 0 || options.rank >= world) {
    fail("there is no rank {}: the program runs on ranks 0 to {}", options.rank, world - 1);
  }
  const int ranks_per_node = report::links_for(program, options.links).ranks_per_node;
  const report::PlanDumps observer(program.graph(), options.rank);
  compile::PlanCache plans(
      program, fit_to_nvrtc(Target::named(options.arch)), options.rank,
      [&](int rank) { return rank / ranks_per_node; }, &observer);
  observer.dumps().write(report::Dump::Repro, [&] {
    return text::write_repro(program.fusion(),
                             {.sizes = options.sizes, .with_origins = shows_origins(program.fusion())}) +
           report::replay_comments(program.options());
  });
  return plans.plan_call(compile::declared_signature(program, options.rank, options.sizes));
}

}  // namespace

Planner::Planner(const Fusion& fusion, const PlannerOptions& options)
    : program_(std::make_shared<const compile::Program>(fusion, shared_options(options))) {}

Planner::Planner(std::shared_ptr<const compile::Program> program) : program_(std::move(program)) {}

const Fusion& Planner::fusion() const { return program_->fusion(); }

Piece Planner::input_piece(std::string_view name, int rank, const SizeValues& sizes) const {
  const ir::Graph& graph = program_->graph();
  const ir::InputDeclaration& input = graph.inputs[program_->position_of(name, false)];
  return compile::piece_of(graph[input.tensor], input.steps, rank,
                           program_->bindings(program_->sizes_from(sizes)));
}

Piece Planner::output_piece(std::string_view name, int rank, const SizeValues& sizes) const {
  const std::vector<int64_t> values = program_->sizes_from(sizes);
  const auto distribution = program_->distribution(values);
  const ir::Graph& graph = distribution->graph;
  const int position = program_->position_of(name, true);
  return compile::piece_of(graph[graph.outputs[position].tensor],
                           program_->allocation_steps(graph.inputs.size() + position), rank,
                           program_->bindings(values));
}

PlanDescription Planner::describe(const PlanOptions& options) const {
  const auto program = fitted_to(options.arch, program_);
  return report::describe_call(*program, plan_as_declared(*program, options), options.rank, options.arch,
                               options.links);
}

std::vector<EmittedKernel> Planner::emit(EmitFormat format, const PlanOptions& options) const {
  const auto program = fitted_to(options.arch, program_);
  const compile::CallPlan call = plan_as_declared(*program, options);
  std::vector<EmittedKernel> emitted;
  for (const auto& [position, kernel] : call.plan().kernels()) {
    if (format == EmitFormat::Cuda) {
      emitted.push_back({kernel->name, std::string(cuda_intrinsics()) + kernel->readable_source()});
    } else {
      NvrtcOutput output = compile_with_nvrtc(kernel->readable_source(), Target::named(options.arch));
      emitted.push_back({kernel->name, std::move(format == EmitFormat::Ptx ? output.ptx : output.cubin)});
    }
  }
  return emitted;
}

std::string Planner::emit_source(const PlanOptions& options) const {
  return emit_module(EmitFormat::Cuda, options);
}

std::string Planner::emit_module(EmitFormat format, const PlanOptions& options) const {
  const auto program = fitted_to(options.arch, program_);
  const compile::CallPlan call = plan_as_declared(*program, options);
  std::string functions;
  for (const auto& [position, kernel] : call.plan().kernels())
    functions.append(functions.empty() ? "" : "\n").append(kernel->readable_function());
  if (functions.empty()) return functions;
  // Each kernel's own prelude has only the parts that it calls.
  const std::string source = codegen::prelude_for(functions) + functions;
  if (format == EmitFormat::Cuda) return std::string(cuda_intrinsics()) + source;
  NvrtcOutput output = compile_with_nvrtc(source, Target::named(options.arch));
  return std::move(format == EmitFormat::Ptx ? output.ptx : output.cubin);
}

}  // namespace meshfuse
