#include "layout/cuts.h"

#include <algorithm>

#include "layout/local_layout.h"

namespace meshfuse::layout {

Cuts effective_cuts(const Sharding& sharding, size_t dim) {
  Cuts cuts = sharding.dims[dim];
  std::erase_if(cuts, [&](const Cut& cut) { return sharding.mesh->axes[cut.axis].size == 1; });
  return cuts;
}

Sharding effective(const Sharding& sharding) {
  Sharding result{.mesh = sharding.mesh, .partial = sharding.partial};
  for (size_t d = 0; d < sharding.dims.size(); ++d) result.dims.push_back(effective_cuts(sharding, d));
  std::erase_if(result.partial, [&](int axis) { return sharding.mesh->axes[axis].size == 1; });
  return result;
}

bool gives_intervals(std::span<const Cut> cuts) {
  return std::ranges::all_of(cuts, [](const Cut& cut) { return cut.cyclic_block() == 0; });
}

bool has_window(std::span<const Cut> cuts) { return !cuts.empty() && cuts.front().window() != nullptr; }

size_t common_prefix(std::span<const Cut> a, std::span<const Cut> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

bool refines(std::span<const Cut> fine, std::span<const Cut> coarse) {
  return common_prefix(fine, coarse) == coarse.size();
}

int64_t part_count(const Mesh* mesh, std::span<const Cut> cuts) {
  int64_t count = 1;
  for (const Cut& cut : cuts) count *= mesh->axes[cut.axis].size;
  return count;
}

Expr cuts_evenly(const Expr& extent, const Mesh* mesh, std::span<const Cut> cuts) {
  if (has_window(cuts)) return 0;
  Expr even = 1;
  int64_t parts = 1;
  for (const Cut& cut : cuts) {
    parts *= mesh->axes[cut.axis].size;
    even = both(even, eq(extent % (cut.cyclic_block() == 0 ? parts : cut.cyclic_block() * parts), 0));
  }
  return even;
}

std::vector<Expr> coordinate_holding(Expr index, Expr extent, const Mesh* mesh, std::span<const Cut> cuts) {
  std::vector<Expr> coordinate(mesh != nullptr ? mesh->axes.size() : 0);
  if (has_window(cuts)) {
    index = cuts.front().window()->index_of(index);
    extent = cuts.front().window()->extent;
  }
  for (const Cut& windowed : cuts) {
    const Cut cut{windowed.axis, windowed.cyclic_block()};
    const int64_t devices = mesh->axes[cut.axis].size;
    const bool cyclic = cut.cyclic_block() != 0;
    const Expr block = cyclic ? cut.cyclic_block() : ceil_div(extent, devices);
    coordinate[cut.axis] = cyclic ? index / block % devices : index / block;
    const LocalDim part(extent, mesh, {&cut, 1}, coordinate);
    index = cyclic ? part.to_local(index) : index % block;
    extent = part.extent();
  }
  return coordinate;
}

Sharding with_sizes(Sharding sharding, const Bindings& sizes) {
  for (Cuts& cuts : sharding.dims) {
    for (Cut& cut : cuts) {
      if (auto* cyclic = std::get_if<Cyclic>(&cut.kind))
        cyclic->block = std::max<int64_t>(evaluate(cyclic->block, sizes), 1);
      auto* window = std::get_if<Window>(&cut.kind);
      if (window == nullptr) continue;
      for (Expr* field : {&window->extent, &window->offset, &window->scale}) {
        *field = evaluate(*field, sizes);
      }
    }
  }
  return sharding;
}

}  // namespace meshfuse::layout
