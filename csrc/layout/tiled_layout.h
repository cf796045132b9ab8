#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "layout/cuts.h"
#include "layout/local_layout.h"

// A tiled allocation stores a device's piece as one dense tile for each part of another sharding.
// In every dim the other sharding divides the held indices into cells; a tile is a product of
// cells. Tiles follow each other in the allocation's order, and so do the elements of a tile.
//
// A piece of [2, 4] whose columns the other sharding cuts in two has these offsets, so each half is one run:
//
//   0 1 | 4 5
//   2 3 | 6 7
namespace meshfuse::layout {

/// The held indices of one dim that fall in one part of the other sharding.
struct Cell {
  Expr before;  ///< how many held indices fall in earlier parts
  Expr extent;
};

/// How the other sharding divides the indices of one dim that a device holds.
class DimTiling {
 public:
  /// Whether cells have a closed form. A dim without one is stored as a single cell.
  static bool exists(const Sharding& own, const Sharding& other, size_t dim);

  DimTiling(LocalDim held, const Expr& global_extent, const Sharding& own, const Sharding& other, size_t dim);

  /// `other_coordinate` must agree with the device's own on the cuts that both shardings start with.
  Cell cell(std::span<const Expr> other_coordinate) const;
  /// The cell of a held index, and its position in that cell.
  std::pair<Cell, Expr> locate(const Expr& global) const;

 private:
  enum class Form : std::uint8_t {
    Single,          ///< one cell
    Nested,          ///< the other's remaining cuts apply to local indices
    OtherIntervals,  ///< each of the other's parts is a range
    OwnInterval,     ///< the device holds a range
    Periodic,        ///< two cyclic cuts, which repeat together
  };
  static std::optional<Form> form_of(const Sharding& own, const Sharding& other, size_t dim);
  std::optional<Expr> even_extent() const;
  /// The cell as it would be if the dim ended at `end`, a local index in the nested form.
  Cell cell_up_to(const Expr& end, std::span<const Expr> coordinate) const;
  std::pair<Cell, Expr> locate_periodic(const Expr& global) const;
  Expr periodic_count(const Expr& end, const Expr& parts) const;

  Form form_;
  LocalDim held_;
  Expr extent_;  ///< of what `other_` cuts
  const Mesh *own_mesh_, *other_mesh_;
  Cuts own_, other_;
};

/// Where a tile starts in the piece. All three are by dim, and `order` is outermost first.
Expr tile_start(std::span<const Cell> cells, std::span<const Expr> piece_extents, std::span<const int> order);

/// `LocalLayout::offset` for an allocation that is `tiled_by` another sharding.
Expr tiled_offset(const LocalLayout& layout, std::span<const Expr> global_coordinates);

}  // namespace meshfuse::layout
