#include "runtime/size_inference.h"

#include <algorithm>
#include <unordered_set>

#include "compile/rank_position.h"
#include "support/check.h"

namespace meshfuse {
namespace {

bool is_whole_dim(const ir::Tensor& tensor, int dim) {
  if (!tensor.sharding || !tensor.sharding->mesh) return true;
  const layout::Sharding& sharding = *tensor.sharding;
  return std::ranges::all_of(sharding.dims[dim],
                             [&](const layout::Cut& cut) { return sharding.mesh->axes[cut.axis].size == 1; });
}

}  // namespace

SizeInference::SizeInference(const compile::Program& program, int rank)
    : program_(program), rank_(rank), solver_(program.graph()) {
  const ir::Graph& graph = program.graph();
  const compile::RankPosition position(graph, rank);
  std::unordered_set<Expr> seen;
  for (size_t input = 0; input < graph.inputs.size(); ++input) {
    const ir::Tensor& tensor = graph[graph.inputs[input].tensor];
    for (int dim = 0; position.holds(tensor) && dim < tensor.rank(); ++dim) {
      if (!is_whole_dim(tensor, dim) || !seen.insert(tensor.shape[dim]).second) continue;
      solver_.add_observation(tensor.shape[dim], program.inputs()[input].extent_index(dim));
    }
  }
}

void SizeInference::run(const SizeValues& given, compile::Signature& signature) const {
  solver_.solve(given, signature.values);
  const auto& dims = program_.graph().dims;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (signature.values[dim] != SizeSolver::kUnknown) continue;
    fail("size '{}' must be given in RunOptions::sizes: no input on rank {} has it as an unsharded dim",
         dims[dim].name, rank_);
  }
}

}  // namespace meshfuse
