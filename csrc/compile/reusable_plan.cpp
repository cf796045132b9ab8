#include "compile/reusable_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "compile/rank_position.h"
#include "ops/fusion_access.h"
#include "symbolic/simplification_cache.h"

namespace meshfuse::compile {
namespace {

/// A stride's sign is part of its symbol's range, so the planners may rely on it.
std::vector<Expr> signature_symbols(const Program& program, const Signature& signature) {
  std::vector<Expr> symbols = program.dims();
  for (size_t i = 0; i < program.arguments().size(); ++i) {
    const Argument& argument = program.arguments()[i];
    const std::string prefix =
        argument.is_output ? fmt::format("out{}", i - program.inputs().size()) : fmt::format("in{}", i);
    symbols.push_back(Expr::parameter(prefix + "_given"));
    symbols.push_back(Expr::parameter(prefix + "_address"));
    for (int dim = 0; dim < argument.rank; ++dim) {
      const Interval range = signature.strides(argument)[dim] < 0 ? Interval{.max = -1} : Interval{.min = 0};
      symbols.push_back(Expr::parameter(fmt::format("{}_stride{}", prefix, dim), range));
    }
    for (int dim = 0; dim < argument.rank; ++dim) {
      symbols.push_back(Expr::parameter(fmt::format("{}_extent{}", prefix, dim)));
    }
  }
  return symbols;
}

dataflow::ExternalViews external_views(const Program& program, const Signature& signature,
                                       std::span<const Expr> symbols) {
  const auto view_of = [&](const Argument& argument) {
    const auto strides = symbols.subspan(argument.stride_index(0), argument.rank);
    return dataflow::ExternalView{symbols[argument.misalignment_index()], {strides.begin(), strides.end()}};
  };
  dataflow::ExternalViews views;
  for (const Argument& input : program.inputs()) views.inputs.push_back(view_of(input));
  for (const Argument& output : program.outputs()) {
    auto& view = views.outputs.emplace_back();
    if (output.into) {
      view = views.inputs[*output.into];
    } else if (signature.given(output)) {
      view = view_of(output);
    }
  }
  return views;
}

std::vector<ReusablePlan::Buffer> buffer_sizes(const Plan& plan) {
  std::vector<ReusablePlan::Buffer> buffers;
  for (const dataflow::PlanBuffer& buffer : plan.buffers()) {
    const ir::Tensor& tensor = plan.graph[buffer.tensor];
    const bool is_workspace = buffer.role == dataflow::PlanBuffer::Role::Workspace && buffer.last_use >= 0;
    buffers.push_back({tensor.layout().element_count() * size_of(tensor.dtype),
                       is_workspace ? plan.region_of(buffer.tensor).bytes : 0});
  }
  return buffers;
}

void add_step_expressions(const host::Step& step, std::vector<Expr>& all) {
  if (const auto* launch = step.as<host::Launch>()) {
    all.insert(all.end(), launch->kernel.grid.begin(), launch->kernel.grid.end());
    for (const lower::KernelParameter& parameter : launch->kernel.parameters) all.push_back(parameter.value);
    return;
  }
  for (const host::Region& region : step.regions()) all.push_back(region.offset);
  if (const auto* copy = step.as<host::Copy>()) {
    for (const host::Region& region : step.regions()) all.push_back(region.bytes);
    if (copy->crossing) all.push_back(copy->crossing->longest_bytes);
  }
  if (const auto* call = step.as<host::LibraryCall>()) {
    std::visit([&](const auto& function) { std::ranges::copy(function.sizes(), std::back_inserter(all)); },
               call->function);
  }
}

NumberProgram numbers_of_steps(const Plan& plan) {
  std::vector<ir::TensorId> wanted;
  for (const auto& [position, kernel] : plan.kernels()) {
    for (const lower::KernelParameter& parameter : kernel->parameters) {
      if (parameter.kind == lower::KernelParameter::Kind::Number) wanted.push_back(parameter.tensor);
    }
  }
  for (const host::Step& step : plan.steps) {
    if (const auto* call = step.as<host::LibraryCall>()) {
      std::ranges::copy_if(plan.graph[call->tensor].operands, std::back_inserter(wanted),
                           [&](ir::TensorId operand) { return plan.graph[operand].is_number; });
    }
  }
  return {plan.graph, wanted};
}

std::vector<int> negative_values(const Signature& signature) {
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(signature.values); ++i) {
    if (signature.values[i] < 0) positions.push_back(i);
  }
  return positions;
}

}  // namespace

Bindings PlanParameters::bind(const Signature& signature) const {
  Bindings bound = coordinates;
  for (size_t i = 0; i < symbols.size(); ++i) bound.emplace(symbols[i], signature.values[i]);
  return bound;
}

std::shared_ptr<const ReusablePlan> make_plan(const Program& program, const Distribution& distribution,
                                              const Signature& signature, const PipelineOptions& options) {
  const SimplificationCache simplifications;
  PlanParameters parameters{signature_symbols(program, signature),
                            coordinates_of_rank(options.rank, distribution.graph)};
  const dataflow::ExternalViews views = external_views(program, signature, parameters.symbols);
  Guards guards(parameters.bind(signature));
  Plan plan = plan_rank(distribution.graph, views, options, guards);

  NumberProgram numbers = numbers_of_steps(plan);
  std::vector<Expr> expressions = numbers.sizes();
  std::vector<std::optional<ReusablePlan::Output>> outputs(views.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ir::Tensor& tensor = plan.graph[plan.graph.outputs[i].tensor];
    if (!rank_holds(options.rank, tensor)) continue;
    const layout::LocalLayout layout = tensor.layout(plan.memory[plan.graph.outputs[i].tensor].allocation);
    const auto& supplied = views.outputs[i];
    const auto& output = outputs[i].emplace(ReusablePlan::Output{
        layout.stored_extents(), supplied ? supplied->strides : layout.strides, supplied.has_value()});
    expressions.insert(expressions.end(), output.extents.begin(), output.extents.end());
    expressions.insert(expressions.end(), output.strides.begin(), output.strides.end());
  }
  std::vector<ReusablePlan::Buffer> buffers = buffer_sizes(plan);
  for (const auto& buffer : buffers)
    expressions.insert(expressions.end(), {buffer.tensor_bytes, buffer.workspace_bytes});
  std::vector<StepOrigins> origins;
  for (host::StepId id = 0; id < std::ssize(plan.steps); ++id) {
    add_step_expressions(plan.steps[id], expressions);
    origins.push_back(origins_of_step(plan, id, shows_origins(program.fusion())));
  }

  ExpressionTable guard_table(parameters.symbols, parameters.coordinates, plan.guards);
  ExpressionTable expression_table(parameters.symbols, parameters.coordinates, expressions);
  return std::make_shared<const ReusablePlan>(ReusablePlan{
      std::move(plan), std::move(parameters), std::move(outputs), std::move(buffers), std::move(origins),
      std::move(numbers), negative_values(signature), std::move(guard_table), std::move(expression_table)});
}

std::optional<ExpressionTable::Values> ReusablePlan::match(const Program& program,
                                                           const Signature& signature) const {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& output = outputs[i];
    if (output && output->supplied && !signature.given(program.outputs()[i])) return std::nullopt;
  }
  if (negative_values(signature) != negative_strides || !guards.all_hold(signature.values))
    return std::nullopt;
  ExpressionTable::Values values = expressions.evaluate(signature.values);
  // A plan that chose an output's layout also serves a caller who supplies just that layout.
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Argument& argument = program.outputs()[i];
    const auto& output = outputs[i];
    if (!output || output->supplied || !signature.given(argument)) continue;
    if (signature.misalignment(argument) != 0) return std::nullopt;
    for (int dim = 0; dim < argument.rank; ++dim) {
      if (signature.extents(argument)[dim] > 1 &&
          signature.strides(argument)[dim] != values(output->strides[dim])) {
        return std::nullopt;
      }
    }
  }
  return values;
}

}  // namespace meshfuse::compile
