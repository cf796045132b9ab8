#include "sharding/reshard/traffic.h"

#include <algorithm>
#include <ranges>

#include "layout/tiled_layout.h"
#include "sharding/reshard/layout.h"

namespace meshfuse::sharding {
namespace {

constexpr int64_t kSampledDevices = 8;

/// Positions in the mesh: all of a small one, else the two ends and some scattered between them.
std::vector<int64_t> sampled_positions(const layout::Mesh& mesh) {
  const int64_t count = std::ssize(mesh.devices);
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < std::min(count, kSampledDevices); ++i) {
    positions.push_back(count <= kSampledDevices ? i : i * 2654435761 % 1000003 % count);
  }
  if (count > kSampledDevices) positions.back() = count - 1;
  return positions;
}

/// Whether the device at `position` has coordinate 0 on all other axes.
bool varies_only_along(const layout::Mesh& mesh, int64_t position, const Axes& axes) {
  for (int axis = static_cast<int>(mesh.axes.size()); axis-- > 0; position /= mesh.axes[axis].size) {
    if (position % mesh.axes[axis].size != 0 && !std::ranges::binary_search(axes, axis)) return false;
  }
  return true;
}

/// One device's pieces under two shardings.
struct TwoPieces {
  std::vector<Expr> from_coordinate, to_coordinate;
  bool in_both = true;

  TwoPieces(const layout::Sharding& from, const layout::Sharding& to, int64_t position)
      : to_coordinate(coordinate_at(*to.mesh, position)) {
    if (from.mesh == to.mesh) {
      from_coordinate = to_coordinate;
    } else if (const auto coordinate = from.mesh->coordinate_of(to.mesh->devices[position])) {
      from_coordinate.assign(coordinate->begin(), coordinate->end());
    } else {
      in_both = false;
    }
  }

  /// How many indices of a dim it needs, and how many of those it has where that has a closed form.
  std::pair<Expr, std::optional<Expr>> needed_and_held(const Expr& extent, const layout::Sharding& from,
                                                       const layout::Sharding& to, size_t d) const {
    const layout::LocalDim needed(extent, to.mesh.get(), to.dims[d], to_coordinate);
    if (!in_both) return {needed.extent(), 0};
    // Most dims of a move lose nothing, and a tiling is slow to set up.
    if (from.dims[d].empty() || (from.mesh == to.mesh && layout::refines(to.dims[d], from.dims[d])))
      return {needed.extent(), needed.extent()};
    if (!layout::DimTiling::exists(to, from, d)) return {needed.extent(), std::nullopt};
    return {needed.extent(), layout::DimTiling(needed, extent, to, from, d).cell(from_coordinate).extent};
  }
};

/// For each sampled device, how many elements of its new piece it does not have. Lazy, since the search asks
/// about thousands of moves whether any device lacks anything, and the first usually does.
auto lacking_by_device(layout::Shape extents, const layout::Sharding& from, const layout::Sharding& to,
                       const Bindings& sizes) {
  auto lacking_at = [extents = std::move(extents), source = layout::with_sizes(from, sizes),
                     target = layout::with_sizes(to, sizes)](int64_t position) {
    const TwoPieces pieces(source, target, position);
    double needed = 1;
    double held = pieces.in_both ? 1 : 0;
    for (size_t d = 0; d < extents.size(); ++d) {
      const auto [count, shared] = pieces.needed_and_held(extents[d], source, target, d);
      needed *= static_cast<double>(count.value());
      held *= static_cast<double>(
          (shared ? *shared : count / layout::part_count(source.mesh.get(), source.dims[d])).value());
    }
    return needed - held;
  };
  return sampled_positions(*to.mesh) | std::views::transform(std::move(lacking_at));
}

/// The axes of one mesh along which data moves.
Axes axes_crossed(const layout::Sharding& from, const layout::Sharding& to) {
  std::vector<layout::Cuts> removed;
  for (size_t d = 0; d < from.dims.size(); ++d) {
    const auto kept = static_cast<ptrdiff_t>(layout::common_prefix(from.dims[d], to.dims[d]));
    removed.emplace_back(from.dims[d].begin() + kept, from.dims[d].end());
  }
  return joined(axes_of(removed), without(from.partial, to.partial));
}

}  // namespace

Traffic Traffic::by_magnitude(const ir::Graph& graph, Guards& guards) {
  Bindings sizes;
  for (const ir::DimDeclaration& dim : graph.dims) sizes[dim.symbol] = guards.magnitude(dim.symbol);
  return {guards, std::move(sizes)};
}

Traffic Traffic::closely(const ir::Graph& graph, Guards& guards) {
  Bindings sizes;
  for (const ir::DimDeclaration& dim : graph.dims) {
    int64_t size = guards.magnitude(dim.symbol);
    const int64_t least_step = std::max<int64_t>(size / 32, 1);
    for (int64_t step = size / 4; step >= least_step; step /= 2) {
      if (guards.holds(le(dim.symbol, size - step))) size -= step;
    }
    sizes[dim.symbol] = size;
  }
  return {guards, std::move(sizes)};
}

layout::Shape Traffic::nominal(const layout::Shape& shape) const {
  layout::Shape extents;
  for (const Expr& extent : shape) {
    extents.push_back(extent.constant() ? extent : std::max<int64_t>(evaluate(extent, nominal_), 1));
  }
  return extents;
}

double Traffic::elements(const layout::Shape& shape) const {
  double count = 1;
  for (const Expr& extent : nominal(shape)) count *= static_cast<double>(extent.value());
  return count;
}

double Traffic::largest_piece(const layout::Shape& shape, const layout::Sharding& sharding) const {
  if (!sharding.mesh) return elements(shape);
  const layout::Shape extents = nominal(shape);
  const layout::Sharding concrete = layout::with_sizes(sharding, nominal_);
  const bool windowed = std::ranges::any_of(sharding.dims, layout::has_window);
  double largest = 0;
  for (const int64_t position : windowed ? sampled_positions(*sharding.mesh) : std::vector<int64_t>{0}) {
    const std::vector<Expr> coordinate = coordinate_at(*sharding.mesh, position);
    double held = 1;
    for (size_t d = 0; d < extents.size(); ++d) {
      const layout::LocalDim dim(extents[d], concrete.mesh.get(), concrete.dims[d], coordinate);
      held *= static_cast<double>(dim.extent().value());
    }
    largest = std::max(largest, held);
  }
  return largest;
}

Traffic::Matrix Traffic::largest_matrix(const layout::Shape& shape, const layout::Sharding& sharding) const {
  const double columns = largest_piece({shape.back()}, {sharding.mesh, {sharding.dims.back()}});
  return {largest_piece(shape, sharding) / std::max(columns, 1.0), columns};
}

double Traffic::most_lacking(const layout::Shape& shape, const layout::Sharding& from,
                             const layout::Sharding& to) const {
  return std::ranges::max(lacking_by_device(nominal(shape), from, to, nominal_));
}

cost::Communication Traffic::communication(ir::CommunicationKind kind, const layout::Shape& shape,
                                           DType dtype, const layout::Sharding& from,
                                           const layout::Sharding& to, const LinkModel& links) const {
  const layout::Mesh& mesh = *to.mesh;
  const auto is_remote = [&](int rank) {
    return rank / links.ranks_per_node != mesh.devices.front() / links.ranks_per_node;
  };
  cost::Communication communication{.kind = kind, .ranks = 1};
  if (from.mesh == to.mesh) {
    // The first device's group stands for all, and its farthest member along each axis for the others.
    for (const int axis : axes_crossed(from, to)) {
      std::vector<int64_t> farthest(mesh.axes.size());
      farthest[axis] = mesh.axes[axis].size - 1;
      communication.ranks *= mesh.axes[axis].size;
      communication.between_nodes |= is_remote(mesh.rank_at(farthest));
    }
  } else {
    communication.ranks = std::ssize(mesh.devices);
    communication.between_nodes =
        std::ranges::any_of(mesh.devices, is_remote) || std::ranges::any_of(from.mesh->devices, is_remote);
  }
  communication.ranks = std::max<int64_t>(communication.ranks, 2);

  using enum ir::CommunicationKind;
  const double of_others = 1 - 1 / static_cast<double>(communication.ranks);
  const double received = kind == AllReduce       ? 2 * largest_piece(shape, from) * of_others
                          : kind == ReduceScatter ? largest_piece(shape, from) * of_others
                                                  : most_lacking(shape, from, to);
  communication.bytes_received = received * size_of(dtype);
  return communication;
}

bool Traffic::moves_nothing(const layout::Shape& shape, const layout::Sharding& from,
                            const layout::Sharding& to) const {
  if (!from.mesh) return true;
  std::vector<size_t> differing;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (from.mesh != to.mesh || !layout::refines(to.dims[d], from.dims[d])) differing.push_back(d);
  }
  if (from.mesh == to.mesh && (differing.empty() || product(shape) == 0)) return true;
  // Different cuts may give the same pieces. The estimate spares most pairs the exact test.
  if (std::ranges::any_of(lacking_by_device(nominal(shape), from, to, nominal_),
                          [](double n) { return n > 0; }))
    return false;
  // On one mesh only the axes that cut the differing dims matter, and not those that merely cut further.
  layout::Sharding outer = to;
  Axes relevant;
  for (const size_t d : differing) {
    if (from.mesh != to.mesh) break;
    const layout::Cuts& held = from.dims[d];
    layout::Cuts& needed = outer.dims[d];
    if (std::ranges::mismatch(held, needed, {}, &layout::Cut::axis, &layout::Cut::axis).in1 == held.end())
      needed.resize(held.size());
    relevant = joined(relevant, joined(axes_of({&held, 1}), axes_of({&needed, 1})));
  }
  const auto has_its_piece = [&](int64_t position) {
    if (from.mesh == to.mesh && !varies_only_along(*to.mesh, position, relevant)) return true;
    const TwoPieces pieces(from, outer, position);
    Expr empty = 0;
    Expr whole = 1;
    for (const size_t d : differing) {
      const auto [count, shared] = pieces.needed_and_held(shape[d], from, outer, d);
      empty = either(empty, eq(count, 0));
      whole = both(whole, shared ? eq(*shared, count) : 0);
    }
    return pieces.in_both && guards_->holds(either(empty, whole));
  };
  return std::ranges::all_of(std::views::iota(int64_t{0}, std::ssize(to.mesh->devices)), has_its_piece);
}

}  // namespace meshfuse::sharding
