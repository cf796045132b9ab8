#pragma once

#include "ir/graph.h"

// Where one rank is in the meshes of a graph.
namespace meshfuse::compile {

inline bool rank_holds(int rank, const ir::Tensor& tensor) {
  return !tensor.sharding || tensor.sharding->includes(rank);
}

/// The value of each mesh's coordinate parameters; 0 in a mesh that the rank is not in.
Bindings coordinates_of_rank(int rank, const ir::Graph& graph);

}  // namespace meshfuse::compile
