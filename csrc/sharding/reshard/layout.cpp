#include "sharding/reshard/layout.h"

#include <algorithm>
#include <iterator>

#include "ir/op_info.h"
#include "support/check.h"

namespace meshfuse::sharding {

size_t hash_of(const Layout& layout) {
  auto hash = static_cast<size_t>(layout.pending);
  const auto mix = [&](size_t value) { hash = hash * 1000003 + value + 1; };
  for (const layout::Cuts& cuts : layout.sharding.dims) {
    mix(cuts.size());
    for (const layout::Cut& cut : cuts) {
      mix(cut.axis);
      mix(cut.cyclic_block().hash());
      if (const auto* window = cut.window()) mix(window->offset.hash() + 31 * window->extent.hash());
    }
  }
  for (const int axis : layout.sharding.partial) mix(axis);
  return hash;
}

const layout::Sharding& sharding_of(const ir::Tensor& tensor) {
  if (!tensor.sharding) internal_error("a {} op has no sharding", ir::op_name(tensor));
  return *tensor.sharding;
}

bool uses_axis(const layout::Sharding& sharding, int axis) {
  return std::ranges::count(sharding.partial, axis) > 0 ||
         std::ranges::any_of(sharding.dims, [&](const layout::Cuts& cuts) {
           return std::ranges::count(cuts, axis, &layout::Cut::axis) > 0;
         });
}

std::vector<Expr> coordinate_at(const layout::Mesh& mesh, int64_t position) {
  std::vector<Expr> coordinate(mesh.axes.size());
  for (size_t axis = mesh.axes.size(); axis-- > 0;) {
    coordinate[axis] = position % mesh.axes[axis].size;
    position /= mesh.axes[axis].size;
  }
  return coordinate;
}

Axes axes_of(std::span<const layout::Cuts> dims) {
  Axes axes;
  for (const layout::Cuts& cuts : dims) {
    for (const layout::Cut& cut : cuts) axes.push_back(cut.axis);
  }
  std::ranges::sort(axes);
  return axes;
}

Axes without(const Axes& axes, const Axes& removed) {
  Axes result;
  std::ranges::set_difference(axes, removed, std::back_inserter(result));
  return result;
}

Axes joined(const Axes& a, const Axes& b) {
  Axes result;
  std::ranges::set_union(a, b, std::back_inserter(result));
  return result;
}

Axes common(const Axes& a, const Axes& b) { return without(a, without(a, b)); }

}  // namespace meshfuse::sharding
