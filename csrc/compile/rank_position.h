#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace meshfuse::compile {

/// Where one rank is in each mesh of a graph.
class RankPosition {
 public:
  RankPosition(const ir::Graph& graph, int rank) {
    for (const auto& mesh : graph.meshes) locate(*mesh, rank);
    for (const ir::Tensor& tensor : graph.tensors) {
      if (tensor.sharding && tensor.sharding->mesh) locate(*tensor.sharding->mesh, rank);
    }
  }

  bool holds(const ir::Tensor& tensor) const {
    return !tensor.sharding || !tensor.sharding->mesh || is_member_.at(tensor.sharding->mesh.get());
  }
  /// The meshes' coordinate parameters; 0 in a mesh that the rank is not in.
  const Bindings& coordinates() const { return coordinates_; }

 private:
  void locate(const layout::Mesh& mesh, int rank) {
    if (is_member_.contains(&mesh)) return;
    const auto coordinate = mesh.coordinate_of(rank);
    is_member_[&mesh] = coordinate.has_value();
    for (size_t axis = 0; axis < mesh.axes.size(); ++axis) {
      const Expr& parameter = mesh.axes[axis].coordinate;
      if (!parameter.constant()) coordinates_[parameter] = coordinate ? (*coordinate)[axis] : 0;
    }
  }

  std::unordered_map<const layout::Mesh*, bool> is_member_;
  Bindings coordinates_;
};

}  // namespace meshfuse::compile
