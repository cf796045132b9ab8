#include "fuzz/placements.h"

#include <fmt/format.h>

#include <algorithm>

namespace meshfuse::fuzz {
namespace {

constexpr int kMaxMeshRanks = 8;

std::vector<int> random_mesh_sizes(harness::Draws& draws) {
  std::vector<int> sizes;
  int ranks = 1;
  for (int axes = draws.one_of({1, 1, 1, 2, 2, 3}); axes > 0; --axes)
    ranks *= sizes.emplace_back(std::min(draws.one_of({1, 2, 2, 2, 2, 3, 3, 4, 5}), kMaxMeshRanks / ranks));
  return sizes;
}

}  // namespace

void add_mesh_of(Draft& draft, const std::vector<int>& sizes, bool displaced) {
  harness::Draws& draws = draft.draws;
  DraftMesh mesh{.name = draft.fresh_name('m'), .sizes = sizes};
  std::vector<std::string> arguments;
  int ranks = 1;
  for (const int size : sizes) {
    ranks *= size;
    arguments.push_back(fmt::format("{}={}", mesh.axes.emplace_back(draft.fresh_name('a')), size));
  }
  if (displaced) {
    std::vector<int> devices = draws.permutation(ranks + draws.one_of({0, 0, 1, 2}));
    devices.resize(ranks);
    arguments.push_back("devices=" + list_text(devices));
  }
  draft.text += fmt::format("{} = {}\n", mesh.name, call_text("mesh", arguments));
  draft.meshes.push_back(std::move(mesh));
}

void add_meshes(Draft& draft) {
  const int count = draft.draws.one_of({0, 0, 0, 0, 0, 1, 1, 1, 1, 2});
  for (int i = 0; i < count; ++i) {
    const bool displaced = draft.draws.chance(i == 0 ? 25 : 70);
    add_mesh_of(draft, random_mesh_sizes(draft.draws), displaced);
  }
}

std::string cuts_text(const Cuts& cuts) {
  std::vector<std::string> entries(cuts.size());
  std::ranges::transform(cuts, entries.begin(), [](const std::vector<std::string>& dim) {
    return dim.empty() ? "None" : (dim.size() == 1 ? dim.front() : list_text(dim));
  });
  return list_text(entries);
}

std::string sharding_options(Draft& draft, Value& x, const std::string& keyword) {
  if (draft.meshes.empty()) return {};
  harness::Draws& draws = draft.draws;
  const DraftMesh& mesh = draft.meshes[draws.index(draft.meshes.size())];
  Cuts cuts(x.rank());
  std::vector<std::string> partial;
  for (const int axis : draws.permutation(mesh.axes.size())) {
    const std::string& name = mesh.axes[axis];
    if (may_be_partial(x) && draws.chance(8)) {
      partial.push_back(name);
    } else if (x.rank() > 0 && draws.chance(70)) {
      std::vector<std::string>& dim = cuts[draws.index(cuts.size())];
      dim.push_back(draws.chance(20) ? fmt::format("cyclic({}, {})", name, draws.one_of({1, 2, 3, 4, 8, 32}))
                                     : name);
    }
  }
  std::string options = fmt::format(", {}{}", keyword, cuts_text(cuts));
  if (!partial.empty()) options += ", partial=" + list_text(partial);
  x.summed |= !partial.empty();
  return draft.meshes.size() == 1 ? options : options + ", mesh=" + mesh.name;
}

std::string layout_options(Draft& draft, Value& x) {
  harness::Draws& draws = draft.draws;
  x.overwritable = true;
  std::int64_t offset = draws.chance(20) ? draws.one_of({1, 2, 3, 4, 6, 8}) : 0;
  std::string options;
  std::vector<int> order = draws.permutation(x.rank());
  if (x.rank() > 1 && draws.chance(20)) {
    options = ", order=" + list_text(order);
  } else if (x.rank() > 0 && draws.chance(20)) {
    if (draws.chance(60)) std::ranges::sort(order);
    Extents strides(x.rank());
    std::int64_t stride = draws.one_of({1, 1, 1, 1, 2, 3});
    for (int position = x.rank(); position-- > 0;) {
      const std::int64_t extent = std::max<std::int64_t>(x.shape[order[position]].value, 1);
      const int direction = draws.chance(85) ? 1 : draws.one_of({0, -1});
      strides[order[position]] = {direction * stride};
      x.overwritable &= direction != 0;
      if (direction < 0) offset += (extent - 1) * stride;
      stride = (stride * extent) + draws.one_of({0, 0, 1, 2, 4, 8});
    }
    options = ", strides=" + shape_text(strides);
  }
  return offset == 0 ? options : fmt::format("{}, offset={}", options, offset);
}

void add_domain_steps(Draft& draft, Value& x, bool may_shard) {
  harness::Draws& draws = draft.draws;
  enum class Axis : std::uint8_t { WholeDim, Local, Device };
  std::vector<Axis> axes(x.rank(), Axis::WholeDim);
  const auto apply = [&](const std::string& method, const std::vector<std::string>& arguments) {
    draft.text += fmt::format("{}.{}\n", x.name, call_text(method, arguments));
  };
  const auto split = [&](bool outer, int axis, int factor) {
    apply(outer ? "outer_split" : "split", {std::to_string(axis), std::to_string(factor)});
    axes[axis] = Axis::Local;
    axes.insert(axes.begin() + axis, Axis::Local);
  };

  for (size_t m = 0; may_shard && draft.meshes.size() == 1 && m < draft.meshes[0].axes.size(); ++m) {
    int axis = draws.index(axes.size());
    if (axes[axis] != Axis::WholeDim) continue;
    const bool cyclic = draws.chance(30);
    if (cyclic) split(false, axis, draws.one_of({1, 2, 3, 4, 8}));
    split(!cyclic, axis, draft.meshes[0].sizes[m]);
    axis += cyclic ? 1 : 0;
    apply("parallelize", {std::to_string(axis), draft.meshes[0].axes[m]});
    axes[axis] = Axis::Device;
  }
  if (std::ranges::count(axes, Axis::Device) > 0 && draws.chance(40)) return;

  for (int steps = draws.one_of({1, 2, 2, 3, 4}); steps > 0; --steps) {
    const int axis = draws.index(axes.size());
    if (axes[axis] == Axis::Device || draws.chance(35)) {
      const std::vector<int> order = draws.permutation(axes.size());
      apply("reorder", {list_text(order)});
      std::ranges::transform(order, axes.begin(), [before = axes](int old) { return before[old]; });
    } else if (axis + 1 < std::ssize(axes) && axes[axis + 1] != Axis::Device && draws.chance(25)) {
      apply("merge", {std::to_string(axis)});
      axes.erase(axes.begin() + axis);
    } else {
      const bool outer = draws.chance(20);
      split(outer, axis, draws.one_of({1, 2, 3, 4, 4, 8, 16}));
    }
  }
  apply("set_allocation", {});
  x.has_allocation = true;
}

void add_hand_schedule(Draft& draft, const Value& x) {
  harness::Draws& draws = draft.draws;
  std::vector<std::string> kinds(x.rank());  // by loop; empty is serial
  const auto apply = [&](const std::string& method, const std::vector<std::string>& arguments) {
    draft.text += fmt::format("{}.{}\n", x.name, call_text(method, arguments));
  };
  const auto split = [&](bool outer, int axis, int factor, const std::string& kind) {
    apply(outer ? "outer_split" : "split", {std::to_string(axis), std::to_string(factor)});
    kinds.insert(kinds.begin() + axis + (outer ? 0 : 1), kind);
  };
  const auto reorder = [&] {
    const std::vector<int> order = draws.permutation(kinds.size());
    apply("reorder", {list_text(order)});
    const std::vector<std::string> before = kinds;
    std::ranges::transform(order, kinds.begin(), [&](int old) { return before[old]; });
  };
  const auto serial_loop = [&] {
    int axis = draws.index(kinds.size());
    while (!kinds[axis].empty()) axis = (axis + 1) % static_cast<int>(kinds.size());
    return axis;
  };

  for (int steps = draws.index(4); steps > 0; --steps) {
    const int axis = draws.index(kinds.size());
    if (draws.chance(25)) {
      reorder();
    } else if (axis + 1 < std::ssize(kinds) && draws.chance(70)) {
      apply("merge", {std::to_string(axis)});
      kinds.pop_back();
    } else {
      const bool outer = draws.chance(30);
      split(outer, axis, draws.one_of({1, 2, 3, 4, 5, 8}), "");
    }
  }
  if (draws.chance(30)) split(false, static_cast<int>(kinds.size()) - 1, draws.one_of({2, 4}), "vectorize");
  for (const std::string kind : {"unroll", "TIDx", "TIDy", "TIDz", "BIDy", "BIDz"}) {
    if (!draws.chance(kind == "TIDx" ? 80 : 20)) continue;
    const int axis = serial_loop();
    const bool outer = draws.chance(20) || kind.front() == 'B';
    split(outer, axis, kind == "TIDx" ? draws.one_of({3, 8, 32, 48}) : draws.one_of({1, 2, 3, 4}), kind);
  }
  if (draws.chance(70)) kinds[serial_loop()] = "BIDx";
  if (draws.chance(20)) reorder();
  for (size_t axis = 0; axis < kinds.size(); ++axis) {
    if (!kinds[axis].empty()) apply("parallelize", {std::to_string(axis), kinds[axis]});
  }
}

}  // namespace meshfuse::fuzz
