#include "fuzz/generator.h"

#include <fmt/format.h>

#include <algorithm>

#include "fuzz/conditions.h"
#include "fuzz/external_ops.h"
#include "fuzz/placements.h"
#include "fuzz/random_ops.h"
#include "fuzz/sharded_layers.h"

namespace meshfuse::fuzz {
namespace {

constexpr std::int64_t kSmallElements = 4096;

Extents small_shape(Draft& draft) {
  Extents shape;
  std::int64_t room = kSmallElements / 2;
  for (int rank = draft.draws.one_of({0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4}); rank > 0; --rank) {
    shape.insert(shape.begin(), draft.random_extent(room));
    room /= std::max<std::int64_t>(shape.front().value, 1);
  }
  return shape;
}

/// Every threshold of a scheduler is a power of two, in elements or in bytes. One extent is at such a length,
/// or an element or a vector to either side of it.
Extents shape_at_a_threshold(Draft& draft, Scale scale) {
  harness::Draws& draws = draft.draws;
  const int most_bits = scale == Scale::Planned ? 32 : 17;
  const std::int64_t bits = draws.between(5, most_bits);
  const auto beside = [&](std::int64_t power, std::int64_t step) {
    return draft.extent(
        std::max<std::int64_t>((std::int64_t{1} << power) + (step * draws.between(-1, 1)), 1));
  };
  Extents shape{beside(draws.between(0, most_bits - bits), 1), beside(bits, draws.one_of({1, 8}))};
  if (draws.chance(35)) std::swap(shape[0], shape[1]);
  return shape;
}

/// Long rows reach shared memory and several blocks, long columns the same, and squares several tiles.
Extents large_shape(Draft& draft, Scale scale) {
  harness::Draws& draws = draft.draws;
  if (draws.chance(40)) return shape_at_a_threshold(draft, scale);
  using Pair = std::pair<std::int64_t, std::int64_t>;
  auto [rows, columns] = draws.one_of<Pair>({{2, 20000},
                                             {1, 40000},
                                             {3, 8192},
                                             {1, 140000},
                                             {300, 100},
                                             {130, 200},
                                             {70, 1024},
                                             {1100, 256},
                                             {2048, 9},
                                             {9000, 32},
                                             {3000, 8},
                                             {40000, 2}});
  if (scale == Scale::Planned) {
    rows *= draws.one_of({1, 1, 8, 64, 1024});
    columns *= draws.one_of({1, 1, 4, 32});
  }
  // Each length between the limits of a mode gives a thread another count of elements.
  if (draws.chance(50))
    (rows > columns ? rows : columns) = draws.between(std::max(rows, columns) / 4, std::max(rows, columns));
  rows += draws.one_of({0, 0, 1});
  columns += draws.one_of({0, 0, 0, 1, 2, 3, 4});
  Extents shape{draft.extent(rows), draft.extent(columns)};
  if (scale == Scale::Planned && draws.chance(40)) {
    const Extent batch = draft.random_extent(8);
    shape.insert(shape.begin() + draws.index(3), batch);
  }
  return shape;
}

auto random_op(Draft& draft) {
  harness::Draws& draws = draft.draws;
  if (draft.tangled && draws.chance(85)) {
    return draws.one_of({random_unary, random_binary, random_binary, random_binary, random_binary,
                         random_selection, random_cast, random_indexing, random_shuffle, random_reduction,
                         random_reduction, random_reduction, random_reduction, random_normalization,
                         random_ordering});
  }
  return draws.one_of({random_unary,         random_unary,     random_binary,    random_binary,
                       random_binary,        random_binary,    random_selection, random_cast,
                       random_view,          random_view,      random_reshape,   random_reshape,
                       random_resize,        random_resize,    random_indexing,  random_shuffle,
                       random_reshard,       random_reduction, random_reduction, random_reduction,
                       random_normalization, random_product,   random_ordering,  random_attention,
                       random_external,      random_local_code});
}

void add_ops(Draft& draft, Value x, int count) {
  harness::Draws& draws = draft.draws;
  while (count > 0) {
    if (draws.chance(draft.tangled ? 40 : 15)) x = draft.tensors[draws.index(draft.tensors.size())];
    const auto op = random_op(draft);
    const Value y = op(draft, x);
    if (y.name == x.name) continue;
    if (y.rank() > 0 && element_count(y.shape) < (1 << 24) && draws.chance(2)) {
      add_hand_schedule(draft, y);
    } else if (y.rank() > 0 && y.name == draft.tensors.back().name && draws.chance(6)) {
      add_domain_steps(draft, draft.tensors.back(), op != random_reshard && op != random_local_code);
    }
    x = y;
    --count;
  }
}

void add_output(Draft& draft, Value y) {
  harness::Draws& draws = draft.draws;
  for (Value& x : draft.tensors) {
    if (!x.overwritable || y.has_allocation || x.dtype != y.dtype || !same_extents(x.shape, y.shape))
      continue;
    if ((x.summed && !may_be_partial(y)) || !draws.chance(draft.tangled ? 50 : 25)) continue;
    x.overwritable = false;
    draft.text += fmt::format("output({}, into={})\n", y.name, x.name);
    return;
  }
  std::string options = draws.chance(50) ? sharding_options(draft, y, "shard=") : "";
  if (y.rank() > 1 && !y.has_allocation && draws.chance(25))
    options += ", order=" + list_text(draws.permutation(y.rank()));
  draft.text += fmt::format("output({}{})\n", y.name, options);
}

/// Reshards, pending sums and reductions of the last dim follow each other, so most of them meet in a kernel.
void add_row_code_among_peers(Draft& draft) {
  harness::Draws& draws = draft.draws;
  using Sizes = std::vector<int>;
  add_mesh_of(draft, draws.one_of<Sizes>({{2}, {2}, {3}, {4}, {2, 2}, {2, 2}, {2, 3}, {3, 1, 2}}),
              draws.chance(25));
  Extents shape{draft.extent(draws.one_of({1, 2, 3, 5, 8, 12, 24, 70})),
                draft.extent(draws.one_of({1, 3, 8, 24, 33, 96, 130, 256}))};
  if (draws.chance(10))
    shape = {draft.extent(draws.between(1, 3)), draft.extent(draws.one_of({1100, 2049, 4096, 20001, 36000}))};
  if (draws.chance(25)) shape.insert(shape.begin(), draft.extent(draws.between(1, 3)));
  draft.element_limit = std::max(element_count(shape), kSmallElements);
  const DType dtype =
      draws.one_of({DType::F32, DType::F32, DType::BF16, DType::BF16, DType::F16, DType::F64, DType::I32});
  const auto addends = [&] {
    const std::vector<std::string>& axes = draft.meshes[0].axes;
    std::vector<std::string> cuts(shape.size(), "None");
    if (axes.size() > 1 && draws.chance(60)) cuts[draws.index(cuts.size())] = axes.front();
    Value x{{Accuracy::Whole, 4, true}, draft.fresh_name('x'), dtype, shape};
    draft.text += fmt::format("{} = input({}, {}, shard={}, partial=[{}]{})\n", x.name, name_of(dtype),
                              shape_text(shape), list_text(cuts), axes.back(), layout_options(draft, x));
    return draft.tensors.emplace_back(x);
  };
  Value x = draws.chance(50) ? addends() : draft.input(dtype, shape);
  for (int count = draws.one_of({1, 2, 3, 3, 4, 6}); count > 0; --count) {
    const auto op = draws.one_of({random_reshard, random_reshard, random_normalization, random_normalization,
                                  random_reduction, random_binary, random_binary, random_unary,
                                  random_reshape, random_indexing, random_local_code, random_ordering});
    const Value y = op(draft, x);
    if (element_count(y.shape) == element_count(shape) || draws.chance(30)) x = y;
  }
}

void add_layers(Draft& draft) {
  draft.element_limit = kSmallElements;
  add_sharded_layers(draft, [&](const Value& x) { add_ops(draft, x, draft.draws.one_of({1, 2})); });
}

void add_chain_of_ops(Draft& draft, Scale scale) {
  harness::Draws& draws = draft.draws;
  add_meshes(draft);
  const bool large = draws.chance(scale == Scale::Planned ? 40 : 3) || scale == Scale::Large;
  const Extents shape = large ? large_shape(draft, scale) : small_shape(draft);
  draft.element_limit = std::max(element_count(shape), kSmallElements) * (scale == Scale::Planned ? 2 : 1);
  draft.tangled = draws.chance(25);
  const int op_count = scale == Scale::Planned ? draws.one_of({2, 3, 4, 5, 6, 8, 12})
                       : large                 ? draws.one_of({1, 2, 3})
                                               : draws.one_of({1, 2, 2, 3, 3, 4, 4, 5, 6, 9});
  add_ops(draft, draft.input(draft.random_dtype(), shape), op_count + (draft.tangled ? 3 : 0));
}

/// As in a norm's backward pass, rows are reduced and then summed across. Only such a kernel copies rows
/// ahead, and only if they are long or there are eight for each multiprocessor.
void add_sums_across_rows(Draft& draft) {
  harness::Draws& draws = draft.draws;
  const bool is_long = draws.chance(70);
  const Extents shape{draft.extent(is_long ? draws.between(16, 70) : draws.between(120, 340)),
                      draft.extent((is_long ? 4096 : 512) + draws.one_of({-8, 0, 2, 8, 8, 64, 520}))};
  draft.element_limit = element_count(shape);
  const DType dtype = draws.one_of({DType::F32, DType::BF16, DType::F16});
  Value x = draft.input(dtype, shape);
  if (draws.chance(60)) x = random_binary(draft, x);
  if (x.rank() != 2 || x.dtype == DType::Bool) return;
  const Value shifted = draft.define(fmt::format("{0} - amax({0}, 1, True)", draft.use(x)),
                                     {x.accuracy, 2 * x.bound, x.summed});
  draft.define(call_text("sum", {draws.chance(70) ? shifted.name : draft.use(shifted), "0"}),
               sum_of(shifted, shape[0].value, DType::F32));
}

/// Three or four dims, so that reductions can nest, cross, and keep batches apart.
void add_reductions_of_one_tensor(Draft& draft) {
  harness::Draws& draws = draft.draws;
  if (draws.chance(25)) add_meshes(draft);
  if (draws.chance(25)) return add_sums_across_rows(draft);
  using Sizes = std::vector<std::int64_t>;
  Extents shape;
  for (const std::int64_t size : draws.one_of<Sizes>({{3, 40, 64},
                                                      {2, 3, 5, 48},
                                                      {2, 33, 32},
                                                      {3, 700, 8, 4},
                                                      {2, 300, 12, 10},
                                                      {40, 36, 49},
                                                      {9000, 4, 8},
                                                      {2, 4, 9000},
                                                      {1, 9, 20000},
                                                      {2, 600, 520},
                                                      {20, 4, 4096},
                                                      {2, 70, 2000},
                                                      {3, 130, 16},
                                                      {36, 3, 4, 24}}))
    shape.push_back(draft.extent(size + (draws.chance(15) ? draws.between(-1, 4) : 0)));
  draft.element_limit = element_count(shape);
  std::vector<Value> whole{
      draft.input(draws.one_of({DType::F32, DType::F32, DType::BF16, DType::I64}), shape)};
  for (int count = draws.one_of({1, 2, 2, 3, 4}); count > 0; --count) {
    const auto op = draws.one_of({random_reduction, random_reduction, random_reduction, random_reduction,
                                  random_normalization, random_binary, random_reshape});
    const Value y = op(draft, whole[draws.index(whole.size())]);
    if (element_count(y.shape) == draft.element_limit) whole.push_back(y);
  }
}

/// Of the last float, by every floating input and now and then a result. They are kept or recomputed, in one
/// plan or in two.
void add_gradients(Draft& draft) {
  harness::Draws& draws = draft.draws;
  std::vector<Value> floats;
  std::ranges::copy_if(draft.tensors, std::back_inserter(floats),
                       [](const Value& x) { return is_floating(x.dtype) && size_of(x.dtype) > 1; });
  if (floats.empty()) return;
  const std::string cotangent =
      draws.chance(50) ? floats.back().name : draft.input(floats.back().dtype, floats.back().shape).name;
  std::string names;
  std::vector<std::string> variables;
  std::vector<Value> gradients;
  for (const Value& x : floats) {
    if (draft.text.find(x.name + " = input(") == std::string::npos && !draws.chance(15)) continue;
    variables.push_back(x.name);
    gradients.push_back({{Accuracy::Rounded}, draft.fresh_name('r'), x.dtype, x.shape});
    names += gradients.back().name + ", ";
  }
  if (variables.empty()) return;
  const std::string line =
      fmt::format("{}= grad({}, {}, {})\n", names, floats.back().name, list_text(variables), cotangent);
  try {
    read_with_external_ops(fmt::format("{}{}output({})", draft.text, line, gradients.front().name));
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("has no derivative") != std::string_view::npos) return;
  }
  draft.text +=
      line + draws.one_of({"", "# memory: 0\n", "# passes: apart\n", "# passes: apart\n# memory: 0\n"});
  draft.tensors.insert(draft.tensors.end(), gradients.begin(), gradients.end());
}

}  // namespace

Scale mixed_scale(std::uint64_t seed) {
  using enum Scale;
  harness::Draws draws(seed * 7 + 1);
  if (draws.chance(65)) return Emulated;
  return draws.one_of({Large, Large, Large, Large, Reductions, Reductions, Layers, Peers, Peers, Peers,
                       Gradients, Gradients, Gradients});
}

std::string generate_program(std::uint64_t seed, Scale scale) {
  Draft draft{harness::Draws(seed)};
  harness::Draws& draws = draft.draws;
  draft.text = random_conditions(seed, scale);
  draft.is_differentiated = scale == Scale::Gradients;
  try {
    if (scale == Scale::Layers || (scale == Scale::Gradients && draws.chance(25))) {
      add_layers(draft);
    } else if (scale == Scale::Peers) {
      add_row_code_among_peers(draft);
    } else if (scale == Scale::Reductions) {
      add_reductions_of_one_tensor(draft);
    } else {
      add_chain_of_ops(draft, scale);
    }
    if (scale == Scale::Gradients) add_gradients(draft);
  } catch (const std::exception&) {
    return draft.text;  // ends in the statement that was refused, for the check to report
  }
  for (const Value& y : draft.tensors) {
    if (!y.used || draws.chance(8)) add_output(draft, y);
  }
  return draft.text;
}

}  // namespace meshfuse::fuzz
