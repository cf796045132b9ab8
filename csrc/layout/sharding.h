#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "symbolic/expr.h"

namespace meshfuse::layout {

struct MeshAxis {
  std::string name;
  int64_t size = 1;
  Expr coordinate;  ///< the parameter that stands for this device's place on the axis
};

struct Mesh {
  std::string name;
  std::vector<MeshAxis> axes;
  std::vector<int> devices;  ///< ranks, in row-major order

  /// Adds an axis, and makes its coordinate parameter.
  void add_axis(std::string axis_name, int64_t size);
  /// Nothing if `rank` is not in the mesh.
  std::optional<std::vector<int64_t>> coordinate_of(int rank) const;
  int rank_at(std::span<const int64_t> coordinate) const;
};

/// Says that a dim is cut as if it were a view of another dim, of `extent`. That is how a slice,
/// a concat's operand or a reshape lies when its elements stay on the devices that have them.
struct Window {
  Expr extent;
  Expr offset = 0;
  int64_t step = 1;
  Expr scale = 1;

  Expr index_of(const Expr& index) const { return (index * step + offset) / scale; }
  bool operator==(const Window&) const = default;
};

/// One device split of a dim.
struct Cut {
  int axis = 0;
  Expr cyclic_block = 0;  ///< 0 cuts into one chunk a device
  /// Only on the first cut of a dim with no cyclic cuts, and it holds for them all. Only
  /// propagation makes windows and symbolic blocks, and no input or output has one.
  std::optional<Window> window;
  bool operator==(const Cut&) const = default;
};

/// How a tensor lies on a mesh. It is replicated along the axes that appear nowhere here.
struct Sharding {
  std::shared_ptr<const Mesh> mesh;    ///< null: whole on every rank
  std::vector<std::vector<Cut>> dims;  ///< for each dim, outermost cut first
  std::vector<int> partial;            ///< ascending axes along which devices hold pieces to be combined

  static Sharding replicated(std::shared_ptr<const Mesh> mesh, size_t rank);
  bool includes(int rank) const { return !mesh || mesh->coordinate_of(rank); }
  bool operator==(const Sharding&) const = default;
};

/// As in program files: "[dp, [a, b], None, cyclic(tp, 64)]", then any partial axes.
std::string to_string(const Sharding& sharding);

}  // namespace meshfuse::layout
