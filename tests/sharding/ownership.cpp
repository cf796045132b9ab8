#include "sharding/ownership.h"

#include <algorithm>
#include <numeric>

namespace meshfuse::sharding_tests {

std::shared_ptr<const layout::Mesh> make_mesh(const std::vector<int64_t>& sizes, std::vector<int> devices) {
  auto mesh = std::make_shared<layout::Mesh>();
  int64_t count = 1;
  for (const int64_t size : sizes) {
    mesh->add_axis(std::string(1, static_cast<char>('a' + mesh->axes.size())), size);
    count *= size;
  }
  if (devices.empty()) {
    devices.resize(count);
    std::iota(devices.begin(), devices.end(), 0);
  }
  mesh->devices = std::move(devices);
  return mesh;
}

Index extents_of(const ir::Tensor& tensor, const Bindings& sizes) {
  Index extents;
  for (const Expr& extent : tensor.shape) extents.push_back(evaluate(extent, sizes));
  return extents;
}

Index held_indices(const ir::Tensor& tensor, size_t dim, int rank, const Bindings& sizes) {
  const layout::Sharding sharding = tensor.layout().sharding;
  if (!sharding.includes(rank)) return {};
  const std::vector<layout::Cut>& cuts = sharding.dims[dim];
  const int64_t extent = evaluate(tensor.shape[dim], sizes);
  const layout::Window* window = cuts.empty() ? nullptr : cuts.front().window();
  Index held(window ? evaluate(window->extent, sizes) : extent);
  std::iota(held.begin(), held.end(), 0);
  for (const layout::Cut& cut : cuts) {
    const int64_t devices = sharding.mesh->axes[cut.axis].size;
    const int64_t place = sharding.mesh->coordinate_of(rank).value_or(Index{})[cut.axis];
    const int64_t block = cut.cyclic_block() == 0 ? (std::ssize(held) + devices - 1) / devices
                                                  : evaluate(cut.cyclic_block(), sizes);
    Index kept;
    for (int64_t i = 0; i < std::ssize(held); ++i) {
      if (i / block % devices == place) kept.push_back(held[i]);
    }
    held = kept;
  }
  if (!window) return held;
  Index viewing;
  for (int64_t i = 0; i < extent; ++i) {
    if (std::ranges::count(held, evaluate(window->index_of(i), sizes)) > 0) viewing.push_back(i);
  }
  return viewing;
}

std::vector<Index> held_elements(const ir::Tensor& tensor, int rank, const Bindings& sizes) {
  if (!tensor.layout().sharding.includes(rank)) return {};
  std::vector<Index> elements{{}};
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    const Index indices = held_indices(tensor, d, rank, sizes);
    std::vector<Index> longer;
    for (const Index& element : elements) {
      for (const int64_t index : indices) longer.emplace_back(element).push_back(index);
    }
    elements = std::move(longer);
  }
  return elements;
}

std::vector<int> Dice::permutation(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

std::shared_ptr<const layout::Mesh> Dice::mesh() {
  const std::vector<Index> shapes{{1},    {2},    {3},       {4},       {2, 2},
                                  {2, 3}, {4, 2}, {2, 1, 2}, {2, 2, 2}, {3, 2, 2}};
  const Index& shape = shapes[below(std::ssize(shapes))];
  if (below(2) == 0) return make_mesh(shape);
  const auto count = static_cast<int>(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  std::vector<int> devices = permutation(count + below(3));
  devices.resize(count);
  return make_mesh(shape, devices);
}

layout::Sharding Dice::sharding(const std::shared_ptr<const layout::Mesh>& mesh, size_t rank,
                                bool may_be_partial) {
  layout::Sharding sharding = layout::Sharding::replicated(mesh, rank);
  for (const int axis : permutation(static_cast<int>(mesh->axes.size()))) {
    if (may_be_partial && below(5) == 0) {
      sharding.partial.push_back(axis);
    } else if (rank > 0 && below(4) > 0) {
      sharding.dims[below(static_cast<int64_t>(rank))].emplace_back(axis, below(4) == 0 ? 1 + below(3) : 0);
    }
  }
  std::ranges::sort(sharding.partial);
  return sharding;
}

}  // namespace meshfuse::sharding_tests
