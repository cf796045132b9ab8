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
  std::unordered_set<Expr> seen;
  for (size_t input = 0; input < graph.inputs.size(); ++input) {
    const ir::Tensor& tensor = graph[graph.inputs[input].tensor];
    const auto dims = layout::dims_of_stored_axes(tensor.rank(), graph.inputs[input].steps);
    if (!compile::rank_holds(rank, tensor)) continue;
    for (int axis = 0; axis < std::ssize(dims); ++axis) {
      const std::optional<int> dim = dims[axis];
      if (!dim || !is_whole_dim(tensor, *dim) || !seen.insert(tensor.shape[*dim]).second) continue;
      solver_.add_observation(tensor.shape[*dim], program.inputs()[input].extent_index(axis));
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
