#include "vectorize/layout_chain.h"

#include <fmt/format.h>

#include <functional>
#include <numeric>
#include <optional>

#include "meshfuse/dtype.h"

namespace meshfuse::harness {
namespace {

constexpr int64_t kMaxElements = 3000;

Extents position_of(int64_t flat, const Extents& shape) {
  Extents at(shape.size());
  for (size_t d = shape.size(); d-- > 0; flat /= shape[d]) at[d] = flat % shape[d];
  return at;
}

/// Gives the chain a new shape; `source` turns a position in it into one in the old shape.
void remap(LayoutChain& chain, const Extents& shape, const std::function<void(Extents&)>& source) {
  std::vector<int64_t> addresses(volume(shape));
  for (int64_t i = 0; i < std::ssize(addresses); ++i) {
    Extents at = position_of(i, shape);
    source(at);
    int64_t flat = 0;
    bool inside = true;
    for (size_t d = 0; d < at.size(); ++d) {
      inside = inside && at[d] >= 0 && at[d] < chain.shape[d];
      flat = flat * chain.shape[d] + at[d];
    }
    addresses[i] = inside ? chain.address_in_x[flat] : LayoutChain::kPadding;
  }
  chain.shape = shape;
  chain.address_in_x = std::move(addresses);
}

std::string add_reshape(LayoutChain& chain, Draws& draws, int dim, const std::string& operand) {
  Extents& shape = chain.shape;
  if (dim + 1 < std::ssize(shape) && draws.chance(60)) {
    shape[dim] *= shape[dim + 1];
    shape.erase(shape.begin() + dim + 1);
  }
  if (const int64_t factor = draws.between(2, 8); shape[dim] % factor == 0 && draws.chance(70)) {
    shape[dim] /= factor;
    shape.insert(shape.begin() + dim + draws.index(2), factor);
  }
  return fmt::format("reshape({}, [{}])", operand, fmt::join(shape, ", "));
}

std::string add_layout_op(LayoutChain& chain, Draws& draws, const std::string& operand,
                          std::string_view dtype) {
  Extents shape = chain.shape;
  const int dim = draws.chance(50) ? static_cast<int>(shape.size()) - 1 : draws.index(shape.size());
  const auto amount = [&] { return draws.one_of<int64_t>({0, 0, 1, 2, 3, 4, 8}); };
  switch (draws.index(volume(shape) * 3 > kMaxElements ? 3 : 6)) {
    case 0: return add_reshape(chain, draws, dim, operand);
    case 1: {
      const std::vector<int> order = draws.permutation(shape.size());
      for (size_t d = 0; d < order.size(); ++d) shape[d] = chain.shape[order[d]];
      remap(chain, shape, [&](Extents& at) {
        const Extents result = at;
        for (size_t d = 0; d < order.size(); ++d) at[order[d]] = result[d];
      });
      return fmt::format("permute({}, [{}])", operand, fmt::join(order, ", "));
    }
    case 2: {
      const int64_t start = std::min(amount(), shape[dim] - 1);
      const int64_t stop = std::max(shape[dim] - amount(), start + 1);
      const int64_t step = draws.chance(12) ? 2 : 1;
      shape[dim] = (stop - start + step - 1) / step;
      remap(chain, shape, [&](Extents& at) { at[dim] = start + at[dim] * step; });
      return fmt::format("slice({}, {}, {}, {}, {})", operand, dim, start, stop, step);
    }
    case 3: {
      const int64_t before = amount();
      const int64_t after = amount();
      shape[dim] += before + after;
      remap(chain, shape, [&](Extents& at) { at[dim] -= before; });
      return fmt::format("pad({}, {}, {}, {})", operand, dim, before, after);
    }
    case 4: {
      Extents other = shape;
      other[dim] = amount() + 1;
      shape[dim] += other[dim];
      remap(chain, shape, [&](Extents& at) { at[dim] -= other[dim]; });
      return fmt::format("cat([full({}, [{}], 1), {}], {})", dtype, fmt::join(other, ", "), operand, dim);
    }
    default: {
      shape.insert(shape.begin() + dim, draws.between(2, 3));
      remap(chain, shape, [&](Extents& at) { at.erase(at.begin() + dim); });
      return fmt::format("expand(unsqueeze({}, {}), [{}])", operand, dim, fmt::join(shape, ", "));
    }
  }
}

/// The steps that cut x as `cuts` do, one to a dim. The last dim goes first, so that the others keep their
/// places.
std::string device_axis_steps(const std::vector<std::vector<layout::Cut>>& cuts, const Extents& mesh) {
  std::string steps;
  for (size_t d = cuts.size(); d-- > 0;) {
    if (cuts[d].empty()) continue;
    const int64_t block = cuts[d][0].cyclic_block().value(), devices = mesh[cuts[d][0].axis];
    steps += block == 0 ? fmt::format("x.outer_split({}, {})\n", d, devices)
                        : fmt::format("x.split({0}, {1})\nx.split({0}, {2})\n", d, block, devices);
    steps += fmt::format("x.parallelize({}, {})\n", d + (block == 0 ? 0 : 1), "ab"[cuts[d][0].axis]);
  }
  return steps;
}

/// Stores one dim of x in blocks, which are padded if they do not divide it, with the axes in any order.
struct Blocking {
  size_t dim;
  int64_t block;
  std::vector<int> order;

  std::string steps() const {
    return fmt::format("x.split({}, {})\nx.reorder([{}])\nx.set_allocation()\n", dim, block,
                       fmt::join(order, ", "));
  }

  int64_t address(Extents at, Extents extents) const {
    const auto inner = static_cast<std::ptrdiff_t>(dim) + 1;
    at.insert(at.begin() + inner, at[dim] % block);
    at[dim] /= block;
    extents.insert(extents.begin() + inner, block);
    extents[dim] = (extents[dim] + block - 1) / block;
    int64_t address = 0;
    for (const int axis : order) address = address * extents[axis] + at[axis];
    return address;
  }
};

/// Declares the mesh and x.
void add_input(LayoutChain& chain, Draws& draws, std::string_view dtype) {
  const size_t dims = chain.shape.size();
  std::vector<std::vector<layout::Cut>> cuts(dims);
  std::vector<std::vector<std::string>> cut_names(dims);
  const Extents mesh = draws.chance(50) ? Extents{draws.between(1, 3), 2} : Extents{};
  if (!mesh.empty()) chain.program += fmt::format("m = mesh(a={}, b={})\n", mesh[0], mesh[1]);
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    if (draws.chance(25)) continue;
    const int dim = draws.index(dims);
    const int64_t block = draws.chance(25) ? draws.one_of<int64_t>({1, 2, 3, 4, 8}) : 0;
    cuts[dim].emplace_back(axis, block);
    cut_names[dim].push_back(block == 0 ? fmt::format("{}", "ab"[axis])
                                        : fmt::format("cyclic({}, {})", "ab"[axis], block));
  }
  chain.rank = draws.index(volume(mesh));

  std::vector<std::vector<int64_t>> held(dims);
  std::vector<std::string> shard(dims);
  std::vector<std::string> extents(dims);
  Extents strides(dims);
  int64_t stride = draws.chance(5) ? 2 : 1;
  const std::vector<int> order = draws.permutation(dims);
  const bool row_major = draws.chance(70);
  for (size_t i = dims; i-- > 0;) {
    const size_t d = row_major ? i : order[i];
    held[d] = held_indices(chain.shape[d], cuts[d], mesh, position_of(chain.rank, mesh));
    shard[d] = cuts[d].empty() ? "None" : fmt::format("[{}]", fmt::join(cut_names[d], ", "));
    extents[d] = draws.chance(20) ? fmt::format("n{}", d) : std::to_string(chain.shape[d]);
    if (extents[d][0] == 'n') chain.program += fmt::format("{} = dim({})\n", extents[d], chain.shape[d]);
    strides[d] = draws.chance(4) ? 0 : stride;
    stride = stride * std::ssize(held[d]) + (draws.chance(15) ? draws.one_of<int64_t>({1, 2, 4, 8}) : 0);
  }
  const int64_t offset = draws.chance(30) ? draws.between(1, 8) : 0;
  std::optional<Blocking> blocking;
  if (draws.chance(20)) {
    blocking = {draws.chance(60) ? dims - 1 : draws.index(dims), draws.one_of<int64_t>({2, 3, 4, 8, 16}),
                draws.permutation(dims + 1)};
    if (draws.chance(70))
      std::ranges::stable_partition(blocking->order, [&](size_t axis) { return axis != blocking->dim + 1; });
  }
  const bool by_steps = !blocking && draws.chance(30) &&
                        std::ranges::all_of(cuts, [](const auto& dim) { return dim.size() < 2; });
  chain.program +=
      fmt::format("x = input({}, [{}]{}, offset={}{})\n", dtype, fmt::join(extents, ", "),
                  blocking ? "" : fmt::format(", strides=[{}]", fmt::join(strides, ", ")), offset,
                  mesh.empty() || by_steps ? "" : fmt::format(", shard=[{}]", fmt::join(shard, ", ")));
  chain.program += blocking ? blocking->steps() : by_steps ? device_axis_steps(cuts, mesh) : "";

  Extents local_shape(dims);
  std::ranges::transform(held, local_shape.begin(), [](const auto& indices) { return std::ssize(indices); });
  for (int64_t i = 0; i < volume(chain.shape); ++i) {
    Extents at = position_of(i, chain.shape);
    for (size_t d = 0; d < dims; ++d) at[d] = std::ranges::lower_bound(held[d], at[d]) - held[d].begin();
    chain.address_in_x.push_back(
        offset + (blocking ? blocking->address(at, local_shape)
                           : std::inner_product(at.begin(), at.end(), strides.begin(), int64_t{0})));
  }
}

}  // namespace

int64_t volume(const Extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<int64_t> held_indices(int64_t extent, const std::vector<layout::Cut>& cuts,
                                  const Extents& mesh_sizes, const Extents& coordinate) {
  std::vector<int64_t> held(extent);
  std::iota(held.begin(), held.end(), 0);
  for (const layout::Cut& cut : cuts) {
    const int64_t devices = mesh_sizes[cut.axis];
    const int64_t block =
        cut.cyclic_block() != 0 ? cut.cyclic_block().value() : (std::ssize(held) + devices - 1) / devices;
    std::vector<int64_t> kept;
    for (int64_t i = 0; i < std::ssize(held); ++i) {
      if (i / block % devices == coordinate[cut.axis]) kept.push_back(held[i]);
    }
    held = std::move(kept);
  }
  return held;
}

LayoutChain LayoutChain::draw(Draws& draws, bool with_output) {
  LayoutChain chain;
  const DType dtype = draws.one_of({DType::BF16, DType::BF16, DType::F32, DType::I8, DType::F64});
  chain.element_bytes = size_of(dtype);
  do {
    chain.shape.resize(draws.between(1, 4));
    for (int64_t& extent : chain.shape)
      extent = draws.one_of<int64_t>({1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 17, 24, 32, 48, 64});
  } while (volume(chain.shape) > kMaxElements / 2 || volume(chain.shape) < 32);
  add_input(chain, draws, name_of(dtype));
  std::string value = "x";
  for (int ops = draws.index(5); ops > 0; --ops) value = add_layout_op(chain, draws, value, name_of(dtype));
  chain.program += fmt::format("y = clone({})\n", value);
  if (!with_output) return chain;
  chain.program += draws.chance(40) ? fmt::format("output(y, order=[{}])\n",
                                                  fmt::join(draws.permutation(chain.shape.size()), ", "))
                                    : "output(y)\n";
  return chain;
}

}  // namespace meshfuse::harness
