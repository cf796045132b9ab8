#include "compile/declared_layout.h"

#include <algorithm>

#include "compile/memory_view.h"
#include "support/check.h"

namespace meshfuse::compile {
namespace {

layout::Sharding sharding_or_whole(const ir::Tensor& tensor) {
  return tensor.sharding.value_or(layout::Sharding::replicated(nullptr, tensor.shape.size()));
}

std::optional<std::vector<int64_t>> coordinate_in(const layout::Sharding& sharding, int rank) {
  return sharding.mesh ? sharding.mesh->coordinate_of(rank) : std::vector<int64_t>{};
}

/// With every size and coordinate a constant.
layout::LocalLayout concrete_layout(const ir::Tensor& tensor, const std::vector<layout::DomainStep>& steps,
                                    std::span<const int64_t> coordinate, const Bindings& sizes) {
  const std::vector<int64_t> shape = evaluate_each(tensor.shape, sizes);
  return layout::local_layout({shape.begin(), shape.end()}, sharding_or_whole(tensor), {.steps = steps},
                              std::vector<Expr>(coordinate.begin(), coordinate.end()));
}

std::vector<IndexRange> held_ranges(const layout::LocalDim& dim) {
  const int64_t extent = evaluate(dim.extent(), {});
  const auto global = [&](int64_t local) { return evaluate(dim.to_global(local), {}); };
  std::vector<IndexRange> ranges;
  for (int64_t local = 0; local < extent;) {
    // Indices ascend, so once a run has skipped one it stays ahead: bisect for its length.
    const int64_t begin = global(local);
    int64_t length = 1;
    for (int64_t too_long = extent - local + 1; too_long - length > 1;) {
      const int64_t middle = length + (too_long - length) / 2;
      (global(local + middle - 1) == begin + middle - 1 ? length : too_long) = middle;
    }
    ranges.push_back({begin, begin + length});
    local += length;
  }
  return ranges;
}

Placement placement_of(const layout::Sharding& sharding) {
  Placement placement{.partial = sharding.partial, .text = layout::to_string(sharding)};
  if (sharding.mesh) {
    for (const layout::MeshAxis& axis : sharding.mesh->axes)
      placement.axes.emplace_back(axis.name, axis.size);
    placement.devices = sharding.mesh->devices;
  }
  for (const std::vector<layout::Cut>& cuts : sharding.dims) {
    auto& described = placement.dims.emplace_back();
    for (const layout::Cut& cut : cuts) described.push_back({cut.axis, cut.cyclic_block().value()});
  }
  return placement;
}

}  // namespace

std::vector<int64_t> evaluate_each(std::span<const Expr> expressions, const Bindings& sizes) {
  std::vector<int64_t> values;
  for (const Expr& e : expressions) values.push_back(evaluate(e, sizes));
  return values;
}

Piece piece_of(const ir::Tensor& tensor, const std::vector<layout::DomainStep>& steps, int rank,
               const Bindings& sizes) {
  if (rank < 0) fail("there is no rank {}", rank);
  const layout::Sharding sharding = sharding_or_whole(tensor);
  Piece piece{tensor.dtype, evaluate_each(tensor.shape, sizes), placement_of(sharding)};
  auto coordinate = coordinate_in(sharding, rank);
  if (!coordinate) return piece;

  piece.held = true;
  const layout::LocalLayout layout = concrete_layout(tensor, steps, *coordinate, sizes);
  piece.stored_shape = evaluate_each(layout.stored_extents(), {});
  if (!steps.empty()) piece.allocation = std::make_shared<const layout::Allocation>(layout.allocation);
  piece.shape = evaluate_each(layout.extents(), {});
  for (const layout::LocalDim& dim : layout.dims) piece.indices.push_back(held_ranges(dim));
  piece.first_addend =
      std::ranges::all_of(sharding.partial, [&](int axis) { return (*coordinate)[axis] == 0; });
  for (const int axis : sharding.partial) (*coordinate)[axis] = 0;
  for (const std::vector<layout::Cut>& cuts : sharding.dims) {
    for (const layout::Cut& cut : cuts) (*coordinate)[cut.axis] = 0;
  }
  piece.first_replica =
      sharding.mesh ? std::ranges::count(*coordinate, 0) == std::ssize(*coordinate) : rank == 0;
  return piece;
}

std::optional<DeclaredView> declared_view(const ir::Graph& graph, int input, int rank,
                                          const Bindings& sizes) {
  const ir::InputDeclaration& declaration = graph.inputs[input];
  const ir::Tensor& tensor = graph[declaration.tensor];
  const auto coordinate = coordinate_in(sharding_or_whole(tensor), rank);
  if (!coordinate) return std::nullopt;
  DeclaredView view{.shape = evaluate_each(
                        concrete_layout(tensor, declaration.steps, *coordinate, sizes).stored_extents(), {}),
                    .offset = evaluate(declaration.offset, sizes)};
  view.strides = declaration.strides.empty() ? dense_strides(view.shape, declaration.order)
                                             : evaluate_each(declaration.strides, sizes);
  return view;
}

Signature declared_signature(const Program& program, int rank, const SizeValues& sizes) {
  Signature signature = program.blank_signature();
  std::ranges::copy(program.sizes_from(sizes), signature.values.begin());
  program.distribution(signature.values);  // refuses sizes that overflow
  const Bindings bound = program.bindings(signature.values);
  for (int i = 0; i < std::ssize(program.inputs()); ++i) {
    const auto view = declared_view(program.graph(), i, rank, bound);
    if (!view) continue;
    const Argument& input = program.inputs()[i];
    signature.set_view(input, view->shape.data(), view->strides.data());
    signature.set_address(input, static_cast<std::uintptr_t>(view->offset) * input.element_bytes);
    if (input.overwritten_by) signature.copy_argument(input, program.outputs()[*input.overwritten_by]);
  }
  return signature;
}

}  // namespace meshfuse::compile
