#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/graph.h"
#include "layout/cuts.h"

namespace meshfuse::sharding {

/// A mesh coordinate of constants.
using Coordinate = std::vector<Expr>;

/// For each dim, a range of part numbers.
using PartBox = std::vector<Interval>;

/// One side of a Communicate op at concrete sizes.
struct TransferEnd {
  TransferEnd(const ir::Tensor& tensor, const layout::Allocation& allocation, const layout::Sharding& other,
              const Bindings& sizes);

  std::optional<Coordinate> coordinate_of(int rank) const;
  int rank_at(const Coordinate& coordinate) const;
  layout::LocalDim held(size_t dim, const Coordinate& coordinate) const;
  int64_t element_count(const Coordinate& coordinate) const;

  /// The number of the part that the device at `coordinate` has along `cuts`.
  int64_t part_at(std::span<const layout::Cut> cuts, const Coordinate& coordinate) const;
  /// Moves `coordinate` to that part.
  void select_part(std::span<const layout::Cut> cuts, int64_t part, Coordinate& coordinate) const;

  layout::Shape shape;
  layout::Sharding sharding;  ///< with no axes of size 1
  std::vector<int> order;
  std::vector<bool> tiled;  ///< by dim
  layout::Cuts replicas;    ///< the axes along which devices hold the same, to be numbered like parts

 private:
  std::vector<int> positions_;  ///< in the mesh, by rank
};

/// A box that has every part of `other` which shares elements with a device's piece of `own`.
/// Nothing if that piece is empty.
std::optional<PartBox> parts_meeting(const TransferEnd& own, const Coordinate& coordinate,
                                     const TransferEnd& other);

}  // namespace meshfuse::sharding
