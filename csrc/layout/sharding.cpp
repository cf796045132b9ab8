#include "layout/sharding.h"

#include <fmt/format.h>

#include <algorithm>

namespace meshfuse::layout {

void Mesh::add_axis(std::string axis_name, int64_t size) {
  Expr coordinate = Expr::parameter(axis_name, {0, size - 1});
  axes.push_back({std::move(axis_name), size, std::move(coordinate)});
}

std::optional<std::vector<int64_t>> Mesh::coordinate_of(int rank) const {
  // Most meshes list ranks in order, and searching thousands of them for each tensor would show.
  const bool in_place = rank >= 0 && rank < std::ssize(devices) && devices[rank] == rank;
  int64_t position = in_place ? rank : std::ranges::find(devices, rank) - devices.begin();
  if (position == std::ssize(devices)) return std::nullopt;
  std::vector<int64_t> coordinate(axes.size());
  for (size_t i = axes.size(); i-- > 0;) {
    coordinate[i] = position % axes[i].size;
    position /= axes[i].size;
  }
  return coordinate;
}

int Mesh::rank_at(std::span<const int64_t> coordinate) const {
  int64_t position = 0;
  for (size_t i = 0; i < axes.size(); ++i) position = position * axes[i].size + coordinate[i];
  return devices[position];
}

Sharding Sharding::replicated(std::shared_ptr<const Mesh> mesh, size_t rank) {
  return {.mesh = std::move(mesh), .dims = std::vector<std::vector<Cut>>(rank)};
}

std::string to_string(const Sharding& sharding) {
  std::vector<std::string> dims;
  for (const std::vector<Cut>& cuts : sharding.dims) {
    std::vector<std::string> names;
    for (const Cut& cut : cuts) {
      const std::string& axis = sharding.mesh->axes[cut.axis].name;
      names.push_back(cut.cyclic_block() == 0
                          ? axis
                          : fmt::format("cyclic({}, {})", axis, to_string(cut.cyclic_block())));
    }
    if (names.empty()) names.emplace_back("None");
    dims.push_back(names.size() == 1 ? names.front() : fmt::format("[{}]", fmt::join(names, ", ")));
    if (const Window* window = cuts.empty() ? nullptr : cuts.front().window()) {
      const Expr index = window->index_of(Expr::parameter("i"));
      dims.back() =
          fmt::format("window({}, {} of {})", dims.back(), to_string(index), to_string(window->extent));
    }
  }
  std::string text = fmt::format("[{}]", fmt::join(dims, ", "));
  if (sharding.partial.empty()) return text;
  std::vector<std::string> partial;
  partial.reserve(sharding.partial.size());
  for (const int axis : sharding.partial) partial.push_back(sharding.mesh->axes[axis].name);
  return fmt::format("{} partial=[{}]", text, fmt::join(partial, ", "));
}

}  // namespace meshfuse::layout
