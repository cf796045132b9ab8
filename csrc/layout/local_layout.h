#pragma once

#include <optional>
#include <span>
#include <vector>

#include "layout/domain_step.h"
#include "layout/sharding.h"

namespace meshfuse::layout {

using Shape = std::vector<Expr>;

/// How a device's piece of a tensor lies in its memory. Its *stored axes* are its dims, unless `steps` make
/// others of them.
struct Allocation {
  std::vector<int> order;     ///< stored axes from outermost to innermost; empty is row-major
  std::vector<Expr> strides;  ///< by stored axis, in elements; empty is dense in `order`
  /// The other end of a reshard. The piece is then stored as dense tiles, one for each part that
  /// the other sharding cuts it into, so that each message is one run of memory.
  std::optional<Sharding> tiled_by;
  std::vector<DomainStep> steps;  ///< a split that leaves a remainder pads memory
  bool operator==(const Allocation&) const = default;
};

/// Takes this device's share of an index range.
struct DeviceSplit {
  Expr block;  ///< the chunk length, or the cyclic block
  Expr coordinate;
  Expr start;  ///< of the device's first block
  int64_t devices;
  bool cyclic;
  Expr held;  ///< the extent that it leaves

  Expr count_below(const Expr& index) const;
  Expr to_inner(const Expr& index) const;
  Expr to_outer(const Expr& index) const;
};

/// The indices of one dim that a device holds, in ascending order. A *global* index counts in the whole
/// dim, and a *local* one among those held. For a dim of 10, on the second device of an axis `a` of 2:
///
///   cut             holds        extent   to_global(2)   count_below(7)
///   a               5 6 7 8 9    5        7              2
///   cyclic(a, 2)    2 3 6 7      4        6              3
class LocalDim {
 public:
  LocalDim(const Expr& global_extent, const Mesh* mesh, std::span<const Cut> cuts,
           std::span<const Expr> coordinate);

  const Expr& extent() const { return extent_; }
  /// One for each cut by more than one device, outermost first; one for all the cuts of a window.
  std::span<const DeviceSplit> splits() const { return splits_; }
  Expr to_global(const Expr& local) const;
  /// How many held indices, from position `local` on, are consecutive in the global dim.
  Expr consecutive_from(const Expr& local) const;
  /// For an index that the device holds.
  Expr to_local(const Expr& global) const;
  /// For an index within the global extent.
  Expr holds(const Expr& global) const;
  /// How many held indices are below `global`, which may be anything from 0 to the global extent.
  Expr count_below(const Expr& global) const;

 private:
  void look_through(const Window& window, const Expr& global_extent);

  std::vector<DeviceSplit> splits_;
  Expr extent_;
};

/// The memory from the lowest element of a strided view to the highest, in elements from the one at index 0.
struct Reach {
  Expr first, count;

  /// The sign of each stride must be known from its range.
  static Reach of(std::span<const Expr> extents, std::span<const Expr> strides);
};

/// What a device holds of a tensor, and where.
struct LocalLayout {
  std::vector<LocalDim> dims;
  std::vector<Expr> strides;  ///< by stored axis, of an allocation that is not tiled
  Shape global_shape;
  Sharding sharding;
  Allocation allocation;

  Shape extents() const;
  Expr element_count() const;
  /// The shape in which the piece crosses the API. It includes any padding.
  Shape stored_extents() const;
  Reach reach() const;
  /// In elements from the start of the piece.
  Expr offset(std::span<const Expr> global_coordinates) const;
};

/// The one answer to "what does this device hold?". `coordinate` has an entry for each mesh axis;
/// left empty, it is the mesh's coordinate parameters, so that the answer serves every device.
LocalLayout local_layout(const Shape& shape, const Sharding& sharding, const Allocation& allocation = {},
                         std::span<const Expr> coordinate = {});

}  // namespace meshfuse::layout
