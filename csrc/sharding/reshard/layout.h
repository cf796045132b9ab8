#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "layout/cuts.h"

namespace meshfuse::sharding {

/// Mesh axes, ascending.
using Axes = std::vector<int>;

/// A sharding with no axes of size 1, and how the pieces along its partial axes combine.
struct Layout {
  layout::Sharding sharding;
  ir::ReduceKind pending = ir::ReduceKind::Sum;
  bool operator==(const Layout&) const = default;
};

size_t hash_of(const Layout& layout);

/// Of a tensor that has one.
const layout::Sharding& sharding_of(const ir::Tensor& tensor);
/// Whether the axis cuts a dim or is partial.
bool uses_axis(const layout::Sharding& sharding, int axis);
/// The coordinate of `mesh.devices[position]`.
std::vector<Expr> coordinate_at(const layout::Mesh& mesh, int64_t position);

Axes axes_of(std::span<const layout::Cuts> dims);
Axes without(const Axes& axes, const Axes& removed);
Axes joined(const Axes& a, const Axes& b);
Axes common(const Axes& a, const Axes& b);

}  // namespace meshfuse::sharding
