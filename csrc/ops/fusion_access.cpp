#include "ops/fusion_access.h"

#include <algorithm>

#include "ops/access.h"
#include "ops/number_evaluation.h"

namespace meshfuse {

const ir::Graph& graph_of(const Fusion& fusion) { return ops::Access::builder(fusion).graph; }

Bindings bind_sizes(const ir::Graph& graph, const SizeValues& sizes) {
  for (const auto& [name, value] : sizes) {
    if (std::ranges::count(graph.dims, name, &ir::DimDeclaration::name) == 0)
      fail("the program has no dim named {}", name);
    if (value < 0) fail("dim {} is {}, and a size cannot be negative", name, value);
  }
  Bindings bindings;
  for (const ir::DimDeclaration& dim : graph.dims) {
    const auto given = sizes.find(dim.name);
    const auto value = given != sizes.end() ? given->second : dim.default_value;
    if (!value) fail("dim {} has no default, and was given no value", dim.name);
    bindings.emplace(dim.symbol, *value);
  }
  for (const ir::Requirement& requirement : graph.requirements) {
    if (evaluate(requirement.condition, bindings) != 0) continue;
    std::string values;
    for (const Expr& symbol : symbols_of(requirement.condition))
      values += fmt::format(" {}={}", symbol.name(), bindings.at(symbol));
    fail("{}; the call has{}", requirement.message, values);
  }
  return bindings;
}

std::vector<Number> bind_scalars(const ir::Graph& graph, const ScalarValues& scalars) {
  std::vector<Number> values;
  values.reserve(graph.scalars.size());
  for (const ir::ScalarDeclaration& scalar : graph.scalars) values.push_back(scalar.default_value);
  for (const auto& [name, given] : scalars) {
    const auto found = std::ranges::find(graph.scalars, name, &ir::ScalarDeclaration::name);
    if (found == graph.scalars.end()) fail("the program has no scalar named {}", name);
    Number& value = values[found - graph.scalars.begin()];
    const DType dtype = ops::dtype_of(value);
    value = ops::convert_number(given, dtype);
    if (dtype != DType::F64 && ops::convert_number(value, ops::dtype_of(given)) != given) {
      fail("scalar {} is {}, and cannot hold {}", name, name_of(dtype),
           std::get<double>(ops::convert_number(given, DType::F64)));
    }
  }
  return values;
}

}  // namespace meshfuse
