#include "compile/rank_position.h"

#include <unordered_set>

namespace meshfuse::compile {

Bindings coordinates_of_rank(int rank, const ir::Graph& graph) {
  Bindings coordinates;
  std::unordered_set<const layout::Mesh*> seen;
  const auto locate = [&](const layout::Mesh& mesh) {
    if (!seen.insert(&mesh).second) return;
    const auto coordinate = mesh.coordinate_of(rank);
    for (size_t axis = 0; axis < mesh.axes.size(); ++axis) {
      const Expr& parameter = mesh.axes[axis].coordinate;
      if (!parameter.constant()) coordinates[parameter] = coordinate ? (*coordinate)[axis] : 0;
    }
  };
  for (const auto& mesh : graph.meshes) locate(*mesh);
  for (const ir::Tensor& tensor : graph.tensors) {
    if (tensor.sharding && tensor.sharding->mesh) locate(*tensor.sharding->mesh);
  }
  return coordinates;
}

}  // namespace meshfuse::compile
