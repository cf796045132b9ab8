#include "sharding/reshard/wire_layout.h"

#include <algorithm>

#include "layout/cuts.h"
#include "layout/memory_order.h"
#include "layout/tiled_layout.h"

namespace meshfuse::sharding {
namespace {

bool is_undivided(const layout::Sharding& own, const layout::Sharding& other, size_t dim) {
  const layout::Cuts theirs = layout::effective_cuts(other, dim);
  return theirs.empty() || (own.mesh == other.mesh && layout::refines(own.dims[dim], theirs));
}

/// Whether a dense piece in `order` already has its tiles one after another: only its outermost
/// dim of more than one element is divided, and into ranges.
bool order_suffices(const layout::Shape& shape, const layout::Sharding& own, const layout::Sharding& other,
                    std::span<const int> order) {
  bool outermost = true;
  for (const int d : order) {
    const bool undivided = is_undivided(own, other, d);
    if (undivided && !outermost) continue;  // whatever its extent, which is slow to work out
    if (layout::LocalDim(shape[d], own.mesh.get(), own.dims[d], {}).extent().range().max <= 1) continue;
    const layout::Cuts theirs = layout::effective_cuts(other, d);
    const size_t shared = own.mesh == other.mesh ? layout::common_prefix(own.dims[d], theirs) : 0;
    const bool ranges =
        layout::gives_intervals(std::span(theirs).subspan(shared == own.dims[d].size() ? shared : 0));
    if (!undivided && !(outermost && ranges)) return false;
    outermost = false;
  }
  return true;
}

}  // namespace

WireLayout wire_layout(const ir::Graph& graph, ir::TensorId tensor, std::span<const int> preferred_order) {
  const ir::Tensor& result = graph[tensor];

  const layout::Sharding source = layout::effective(graph[result.operands.front()].layout().sharding);
  const layout::Sharding target = layout::effective(result.layout().sharding);
  std::vector<int> order = layout::explicit_order(preferred_order, result.shape.size());
  // A dim that cannot be tiled takes a message for each run of it, and for each index of the dims outside it.
  std::ranges::stable_partition(order, [&](int d) {
    return !layout::DimTiling::exists(source, target, d) || !layout::DimTiling::exists(target, source, d);
  });
  WireLayout wire{.source = {.order = order}, .target = {.order = order}};
  if (!order_suffices(result.shape, source, target, order)) wire.source.tiled_by = target;
  if (!order_suffices(result.shape, target, source, order)) wire.target.tiled_by = source;
  return wire;
}

Division division_of(const layout::Shape& shape, const layout::Sharding& own, const layout::Sharding& other) {
  if (order_suffices(shape, own, other, layout::row_major_order(shape.size()))) return Division::Outermost;
  return is_undivided(own, other, shape.size() - 1) ? Division::Rows : Division::Columns;
}

std::optional<std::vector<int>> order_without_tiles(const layout::Shape& shape, const layout::Sharding& own,
                                                    const layout::Sharding& other) {
  for (int d = 0; d + 1 < std::ssize(shape); ++d) {
    std::vector<int> order = layout::row_major_order(shape.size());
    std::rotate(order.begin(), order.begin() + d, order.begin() + d + 1);
    if (order_suffices(shape, own, other, order)) return order;
  }
  return std::nullopt;
}

}  // namespace meshfuse::sharding
