#pragma once

#include <span>
#include <vector>

#include "layout/sharding.h"

// Facts about the cuts of one dim. They divide it into parts, numbered row-major by coordinate.
namespace meshfuse::layout {

using Cuts = std::vector<Cut>;

/// The cuts of `dim` but those by axes of size 1, which divide nothing.
Cuts effective_cuts(const Sharding& sharding, size_t dim);
/// `sharding` with no mention of axes of size 1.
Sharding effective(const Sharding& sharding);

/// Whether each part is one range of indices.
bool gives_intervals(std::span<const Cut> cuts);
bool has_window(std::span<const Cut> cuts);
size_t common_prefix(std::span<const Cut> a, std::span<const Cut> b);
/// Whether `fine` only cuts the parts of `coarse` further. Both are on one mesh.
bool refines(std::span<const Cut> fine, std::span<const Cut> coarse);
int64_t part_count(const Mesh* mesh, std::span<const Cut> cuts);

/// The condition that all parts have one length.
Expr cuts_evenly(const Expr& extent, const Mesh* mesh, std::span<const Cut> cuts);
/// The mesh coordinate of the devices that hold `index`, with 0 on the axes that do not cut.
std::vector<Expr> coordinate_holding(Expr index, Expr extent, const Mesh* mesh, std::span<const Cut> cuts);

/// `sharding` with its symbolic blocks and windows evaluated.
Sharding with_sizes(Sharding sharding, const Bindings& sizes);

}  // namespace meshfuse::layout
