#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "layout/local_layout.h"
#include "meshfuse/parallel_type.h"
#include "symbolic/guards.h"

namespace meshfuse::layout {

using AxisId = int;
/// A set of root axes: bit i is the i-th root.
using RootSet = std::uint64_t;

struct Axis {
  Expr extent;
  Expr index;  ///< a variable in [0, extent), or 0 where the extent is 1
  ParallelType parallel = ParallelType::Serial;
  RootSet roots = 0;                    ///< those it was made from
  const MeshAxis* mesh_axis = nullptr;  ///< of a device axis, whose index is this device's coordinate
};

struct Transform {
  enum class Kind : std::uint8_t { Split, OuterSplit, Merge, Peel, Device };
  Kind kind = Kind::Split;
  std::vector<AxisId> inputs, outputs;
  Expr parameter;                             ///< a split's factor, or a peel's head
  bool exact = false;                         ///< the split leaves no remainder
  std::shared_ptr<const DeviceSplit> device;  ///< its outputs are device axes, then what this device holds
};

struct SplitAxes {
  AxisId outer, inner;
};

/// An axis as whole vectors of `lane` elements, and the `edge` elements before and after them.
struct PeeledAxes {
  AxisId vectors, lane, edge;
};

/// What one loop nest makes of a domain.
struct LoopIndexing {
  struct Predicate {
    Expr condition;
    RootSet roots;  ///< whose indices are out of range where it fails
  };
  Substitution indices;  ///< of every axis that the loops determine, over the loops' variables
  std::vector<Predicate> predicates;
  std::unordered_map<AxisId, Expr> by_axis;  ///< the same, before any head is resolved

  /// `e`, which is over axis indices, over the loops' variables.
  Expr resolve(const Expr& e) const;
  /// Where the given roots are all in range.
  Expr in_range(RootSet roots = ~RootSet{0}) const;
};

/// Root axes and everything derived from them. An axis may be transformed more than once, so that
/// the stages of a kernel can each cover it with loops of their own.
class Domain {
 public:
  /// Roots come before any transform, so root i is axis i.
  AxisId add_root(const Expr& extent);

  /// The inner axis has extent `factor`. `exact` promises that it divides the extent.
  SplitAxes split(AxisId axis, const Expr& factor, bool exact = false);
  /// The outer axis has extent `factor`.
  SplitAxes outer_split(AxisId axis, const Expr& factor);
  AxisId merge(AxisId outer, AxisId inner);
  /// Outermost first. No axes give one of extent 1.
  AxisId merge(std::span<const AxisId> axes);
  /// Vectors start after `head` elements: fewer than `width`, no more than the extent, and possibly a
  /// function of other axes. With 11 elements, a head of 1 and a width of 4, the vectors are 1-4 and 5-8, and
  /// the edge is 0, 9 and 10.
  PeeledAxes peel(AxisId axis, const Expr& head, int64_t width);
  /// Returns the axis that this device holds.
  AxisId split_over_devices(AxisId axis, const DeviceSplit& split,
                            std::span<const MeshAxis* const> mesh_axes);
  /// A device axis that is made of no other, as that of a pending sum is.
  AxisId add_device_axis(const MeshAxis& mesh_axis, RootSet roots = 0);
  /// Returns `axis`.
  AxisId parallelize(AxisId axis, ParallelType type);
  /// Gives a loop the constant extent that it is guarded to have; the outer axis of a split may overshoot.
  void fix_extent(AxisId axis, int64_t extent);
  /// Ties the plan to the sizes that these axes' extents are made of. They become constants in every extent,
  /// and in whatever a loop nest resolves, so that strides still match the extents that they are products of.
  void pin_extents(std::span<const AxisId> axes, Guards& guards);

  const Axis& operator[](AxisId axis) const { return axes_[axis]; }
  int size() const { return static_cast<int>(axes_.size()); }
  int root_count() const { return root_count_; }
  const std::vector<Transform>& transforms() const { return transforms_; }
  /// The roots whose indices `e` mentions.
  RootSet roots_in(const Expr& e) const;
  /// The roots that `axis` steps through, innermost first.
  std::vector<AxisId> roots_inside_out(AxisId axis) const;

  /// Inverts the transforms, last to first. Loop i takes the values of `variables[i]`, which may overshoot
  /// its extent. For roots of 3 and 5, merged and then split by 4 into loops `a` and `b`:
  ///
  ///   merged axis   p = 4a + b, where p < 15
  ///   roots         p / 5 and p % 5
  LoopIndexing index(std::span<const AxisId> loops, std::span<const Expr> variables) const;
  /// With each loop's own index as its variable.
  LoopIndexing index(std::span<const AxisId> loops) const;

 private:
  AxisId add_axis(const Expr& extent, RootSet roots);
  SplitAxes add_split(Transform transform, const Expr& outer_extent, const Expr& inner_extent);

  std::vector<Axis> axes_;
  std::vector<Transform> transforms_;
  Substitution pinned_sizes_;
  int root_count_ = 0;
};

inline bool is_block_index(ParallelType type) {
  return type >= ParallelType::BIDx && type <= ParallelType::BIDz;
}
inline bool is_thread_index(ParallelType type) {
  return type >= ParallelType::TIDx && type <= ParallelType::TIDz;
}
inline bool is_launch_index(ParallelType type) { return is_block_index(type) || is_thread_index(type); }

}  // namespace meshfuse::layout
