#include "ops/fusion_access.h"

#include <algorithm>

#include "ops/access.h"
#include "ops/number_evaluation.h"
#include "ops/size_solver.h"

namespace meshfuse {

const ir::Graph& graph_of(const Fusion& fusion) { return ops::Access::builder(fusion).graph; }

bool shows_origins(const Fusion& fusion) { return !ops::Access::builder(fusion).is_program_file; }

Bindings bind_dims(const ir::Graph& graph, const SizeValues& sizes, std::span<const Expr> wanted) {
  std::vector<int64_t> values(graph.dims.size());
  SizeSolver(graph).solve(sizes, values);
  Bindings bindings;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != SizeSolver::kUnknown) bindings.emplace(graph.dims[i].symbol, values[i]);
  }
  for (const Expr& dim : wanted) {
    if (!bindings.contains(dim)) fail("dim {} has no default, and was given no value", dim.name());
  }
  return bindings;
}

Bindings bind_sizes(const ir::Graph& graph, const SizeValues& sizes) {
  std::vector<Expr> dims(graph.dims.size());
  std::ranges::transform(graph.dims, dims.begin(), &ir::DimDeclaration::symbol);
  Bindings bindings = bind_dims(graph, sizes, dims);
  for (const ir::Requirement& requirement : graph.requirements) {
    if (evaluate(requirement.condition, bindings) != 0) continue;
    std::string values;
    for (const Expr& symbol : symbols_of(requirement.condition))
      values += fmt::format(" {}={}", symbol.name(), bindings.at(symbol));
    fail("{}; the call has{}", requirement.message, values);
  }
  return bindings;
}

void assign_scalar(const ir::Graph& graph, std::string_view name, const Number& given,
                   std::span<Number> values) {
  const auto found = std::ranges::find(graph.scalars, name, &ir::ScalarDeclaration::name);
  if (found == graph.scalars.end()) fail("the program has no scalar named '{}'", name);
  const DType dtype = ops::dtype_of(found->default_value);
  const Number value = ops::convert_number(given, dtype);
  if (dtype != DType::F64 && ops::convert_number(value, ops::dtype_of(given)) != given) {
    fail("scalar '{}' is {}, so it cannot be {}", name, name_of(dtype),
         std::get<double>(ops::convert_number(given, DType::F64)));
  }
  values[found - graph.scalars.begin()] = value;
}

std::vector<Number> bind_scalars(const ir::Graph& graph, const ScalarValues& scalars) {
  std::vector<Number> values(graph.scalars.size());
  std::ranges::transform(graph.scalars, values.begin(), &ir::ScalarDeclaration::default_value);
  for (const auto& [name, given] : scalars) assign_scalar(graph, name, given, values);
  return values;
}

}  // namespace meshfuse
