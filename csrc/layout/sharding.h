#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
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
  int64_t step = 1;  ///< negative after a flip
  Expr scale = 1;

  Expr index_of(const Expr& index) const { return (index * step + offset) / scale; }
  bool operator==(const Window&) const = default;
};

/// One chunk for each device.
struct Chunks {
  bool operator==(const Chunks&) const = default;
};

/// Blocks that are dealt out to the devices in turn. Only propagation makes one of symbolic length.
struct Cyclic {
  Expr block;
  bool operator==(const Cyclic&) const = default;
};

/// One device axis of a dim.
struct Cut {
  /// A block of 0 stands for chunks.
  Cut(int mesh_axis = 0, const Expr& block = 0) : axis(mesh_axis) {  // NOLINT(google-explicit-constructor)
    if (block != 0) kind = Cyclic{block};
  }

  int axis;
  /// A Window is chunks of another dim. It stands only on the first cut of a dim with no cyclic cuts, and
  /// holds for them all. Only propagation makes one, and no input or output has one.
  std::variant<Chunks, Cyclic, Window> kind;

  /// 0 unless it is cyclic.
  Expr cyclic_block() const {
    const auto* cyclic = std::get_if<Cyclic>(&kind);
    return cyclic != nullptr ? cyclic->block : 0;
  }
  const Window* window() const { return std::get_if<Window>(&kind); }
  bool operator==(const Cut&) const = default;
};

/// How a tensor lies on a mesh. It is replicated along the axes that appear nowhere here.
///
/// What one device holds is its *piece*. Along a partial axis the devices hold pieces of the same elements,
/// which are still to be combined. Mostly they are to be added: the tensor is then a *pending sum*, and they
/// its *addends*.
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
