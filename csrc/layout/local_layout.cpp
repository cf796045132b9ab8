#include "layout/local_layout.h"

#include "layout/tiled_layout.h"
#include "symbolic/linearize.h"

namespace meshfuse::layout {

Expr LocalDim::Level::count_below(const Expr& index) const {
  if (!cyclic) return min(block, max(index - start, 0));
  const Expr period = block * devices;
  return index / period * block + min(block, max(index % period - start, 0));
}

Expr LocalDim::Level::to_inner(const Expr& index) const {
  return cyclic ? recombine(index / (block * devices) * block + index % block) : index - start;
}

Expr LocalDim::Level::to_outer(const Expr& index) const {
  return (cyclic ? index / block * block * devices + index % block : index) + start;
}

LocalDim::LocalDim(const Expr& global_extent, const Mesh* mesh, std::span<const Cut> cuts,
                   std::span<const Expr> coordinate)
    : extent_(global_extent) {
  const Window* window = !cuts.empty() && cuts.front().window ? &*cuts.front().window : nullptr;
  if (window != nullptr) extent_ = window->extent;
  for (const Cut& cut : cuts) {
    const MeshAxis& axis = mesh->axes[cut.axis];
    if (axis.size == 1) continue;
    const bool cyclic = cut.cyclic_block != 0;
    Level level{.block = cyclic ? cut.cyclic_block : ceil_div(extent_, axis.size),
                .coordinate = coordinate.empty() ? axis.coordinate : coordinate[cut.axis],
                .devices = axis.size,
                .cyclic = cyclic};
    level.start = level.coordinate * level.block;
    const bool even = !cyclic && level.block * axis.size == extent_;
    extent_ = even ? level.block : level.count_below(extent_);
    levels_.push_back(level);
  }
  if (window != nullptr) look_through(*window, global_extent);
}

/// Replaces the range held of the viewed dim by the range of indices that view it.
void LocalDim::look_through(const Window& window, const Expr& global_extent) {
  const auto first_reaching = [&](const Expr& viewed) {
    return min(global_extent, ceil_div(max(viewed * window.scale - window.offset, 0), window.step));
  };
  const Expr viewed_start = to_global(0);
  const Expr start = first_reaching(viewed_start);
  extent_ = max(first_reaching(viewed_start + extent_) - start, 0);
  levels_ = {{.block = extent_, .start = start, .devices = 1, .cyclic = false}};
}

Expr LocalDim::to_global(const Expr& local) const {
  Expr index = local;
  for (size_t i = levels_.size(); i-- > 0;) index = levels_[i].to_outer(index);
  return index;
}

Expr LocalDim::consecutive_from(const Expr& local) const {
  Expr count = extent_ - local, index = local;
  for (size_t i = levels_.size(); i-- > 0;) {
    const Level& level = levels_[i];
    if (level.cyclic) count = min(count, level.block - index % level.block);
    index = level.to_outer(index);
  }
  return count;
}

Expr LocalDim::to_local(const Expr& global) const {
  Expr index = global;
  for (const Level& level : levels_) index = level.to_inner(index);
  return index;
}

Expr LocalDim::holds(const Expr& global) const {
  Expr held = 1;
  Expr index = global;
  for (const Level& level : levels_) {
    const Expr inner = level.to_inner(index);
    held = both(held, level.cyclic ? eq(index / level.block % level.devices, level.coordinate)
                                   : both(le(0, inner), lt(inner, level.block)));
    index = inner;
  }
  return held;
}

Expr LocalDim::count_below(const Expr& global) const {
  Expr count = global;
  for (const Level& level : levels_) count = level.count_below(count);
  return count;
}

Shape LocalLayout::extents() const {
  Shape extents;
  for (const LocalDim& dim : dims) extents.push_back(dim.extent());
  return extents;
}

Expr LocalLayout::element_count() const { return product(extents()); }

Expr LocalLayout::offset(std::span<const Expr> global_coordinates) const {
  if (allocation.tiled_by) return recombine(tiled_offset(*this, global_coordinates));
  std::vector<Term> terms;
  for (size_t d = 0; d < dims.size(); ++d) {
    if (dims[d].extent() != 1) terms.push_back({1, dims[d].to_local(global_coordinates[d]) * strides[d]});
  }
  return recombine(sum(std::move(terms)));
}

LocalLayout local_layout(const Shape& shape, const Sharding& sharding, const Allocation& allocation,
                         std::span<const Expr> coordinate) {
  LocalLayout layout{
      .strides = allocation.strides, .global_shape = shape, .sharding = sharding, .allocation = allocation};
  for (size_t d = 0; d < shape.size(); ++d)
    layout.dims.emplace_back(shape[d], sharding.mesh.get(), sharding.dims[d], coordinate);
  if (allocation.strides.empty()) {
    layout.strides.resize(shape.size());
    Expr stride = 1;
    for (size_t i = shape.size(); i-- > 0;) {
      const size_t d = allocation.order.empty() ? i : allocation.order[i];
      layout.strides[d] = stride;
      stride = stride * layout.dims[d].extent();
    }
  }
  return layout;
}

}  // namespace meshfuse::layout
