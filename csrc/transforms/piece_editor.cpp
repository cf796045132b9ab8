#include "transforms/piece_editor.h"

#include <algorithm>

#include "layout/cuts.h"

namespace meshfuse::transforms {

layout::Sharding PieceEditor::effective_sharding(ir::TensorId x) const {
  return layout::effective(graph_[x].sharding.value());
}

ir::TensorId PieceEditor::add(ir::Op op, std::vector<ir::TensorId> operands, DType dtype, layout::Shape shape,
                              layout::Sharding sharding) {
  return graph_.add({.op = std::move(op),
                     .operands = std::move(operands),
                     .dtype = dtype,
                     .shape = std::move(shape),
                     .sharding = std::move(sharding),
                     .origin = origin_,
                     .pass = pass_});
}

bool PieceEditor::is_cut(ir::TensorId x, int dim) const { return !effective_sharding(x).dims[dim].empty(); }

Expr PieceEditor::longest_piece(ir::TensorId x, int dim) const {
  const layout::Sharding sharding = effective_sharding(x);
  const layout::Cuts& cuts = sharding.dims[dim];
  if (cuts.empty()) return graph_[x].shape[dim];
  // The first piece is the longest, except in a window.
  const int64_t parts = layout::has_window(cuts) ? layout::part_count(sharding.mesh.get(), cuts) : 1;
  Expr longest;
  for (int64_t part = 0; part < parts; ++part) {
    std::vector<Expr> coordinate(sharding.mesh->axes.size());
    int64_t rest = part;
    for (const layout::Cut& cut : cuts) {
      coordinate[cut.axis] = rest % sharding.mesh->axes[cut.axis].size;
      rest /= sharding.mesh->axes[cut.axis].size;
    }
    const Expr own = layout::LocalDim(graph_[x].shape[dim], sharding.mesh.get(), cuts, coordinate).extent();
    longest = part == 0 ? own : max(longest, own);
  }
  return longest;
}

ir::TensorId PieceEditor::number(const Number& value, DType dtype) {
  return graph_.add(
      {.op = ir::Constant{value}, .dtype = dtype, .sharding = layout::Sharding{}, .is_number = true});
}

ir::TensorId PieceEditor::beside(ir::TensorId like, ir::Op op, std::vector<ir::TensorId> operands,
                                 DType dtype, int result) {
  const ir::TensorId id =
      add(std::move(op), std::move(operands), dtype, graph_[like].shape, effective_sharding(like));
  graph_[id].result = result;
  return id;
}

ir::TensorId PieceEditor::pointwise(ir::PointwiseKind kind, std::vector<ir::TensorId> operands,
                                    std::optional<DType> dtype) {
  const ir::TensorId first = operands.front(), last = operands.back();
  return beside(first, ir::Pointwise{kind}, std::move(operands), dtype.value_or(graph_[last].dtype));
}

ir::TensorId PieceEditor::converted(ir::TensorId x, DType dtype) {
  return graph_[x].dtype == dtype ? x : pointwise(ir::PointwiseKind::Cast, {x}, dtype);
}

ir::TensorId PieceEditor::indices(ir::TensorId like, int dim) {
  const ir::TensorId list = add(ir::Iota{}, {}, DType::I64, {graph_[like].shape[dim]},
                                layout::Sharding::replicated(effective_sharding(like).mesh, 1));
  return beside(like, ir::Broadcast{{dim}}, {list}, DType::I64);
}

ir::TensorId PieceEditor::resized(ir::TensorId x, int dim, const Expr& length,
                                  const std::optional<Number>& fill) {
  layout::Sharding sharding = effective_sharding(x);
  for (layout::Cut& cut : sharding.dims[dim]) cut.kind = layout::Chunks{};
  layout::Shape shape = graph_[x].shape;
  shape[dim] = length * layout::part_count(sharding.mesh.get(), sharding.dims[dim]);
  if (shape == graph_[x].shape && sharding == effective_sharding(x)) return x;
  std::vector operands{x};
  if (fill) operands.push_back(number(*fill, graph_[x].dtype));
  return add(ir::ResizePiece{dim}, std::move(operands), graph_[x].dtype, std::move(shape),
             std::move(sharding));
}

ir::TensorId PieceEditor::resized_like(ir::TensorId x, int dim, ir::TensorId like) {
  if (graph_[x].shape == graph_[like].shape && effective_sharding(x) == effective_sharding(like)) return x;
  return beside(like, ir::ResizePiece{dim}, {x}, graph_[x].dtype);
}

ir::TensorId PieceEditor::in_runs(ir::TensorId x, int dim, const Expr& runs, const Expr& length) {
  layout::Sharding sharding = effective_sharding(x);
  layout::Shape shape = graph_[x].shape;
  shape[dim] = runs * layout::part_count(sharding.mesh.get(), sharding.dims[dim]);
  shape.insert(shape.begin() + dim + 1, length);
  sharding.dims.emplace(sharding.dims.begin() + dim + 1);
  return add(ir::Reshape{}, {x}, graph_[x].dtype, std::move(shape), std::move(sharding));
}

ir::TensorId PieceEditor::joined(ir::TensorId x, int dim) {
  layout::Sharding sharding = effective_sharding(x);
  layout::Shape shape = graph_[x].shape;
  shape[dim] = shape[dim] * shape[dim + 1];
  shape.erase(shape.begin() + dim + 1);
  sharding.dims.erase(sharding.dims.begin() + dim + 1);
  return add(ir::Reshape{}, {x}, graph_[x].dtype, std::move(shape), std::move(sharding));
}

ir::TensorId PieceEditor::summed(ir::TensorId x, int dim) {
  layout::Sharding sharding = effective_sharding(x);
  layout::Shape shape = graph_[x].shape;
  shape.erase(shape.begin() + dim);
  sharding.dims.erase(sharding.dims.begin() + dim);
  return add(ir::Reduce{ir::ReduceKind::Sum, {dim}}, {x}, graph_[x].dtype, std::move(shape),
             std::move(sharding));
}

ir::TensorId PieceEditor::gathered(ir::TensorId x, int dim) {
  layout::Sharding sharding = effective_sharding(x);
  sharding.dims[dim].clear();
  return add(ir::Communicate{ir::CommunicationKind::AllGather}, {x}, graph_[x].dtype, graph_[x].shape,
             std::move(sharding));
}

ir::Graph expand_ops(ir::Graph sharded, Guards& guards,
                     const std::function<bool(const ir::Tensor&)>& is_wanted,
                     const std::function<ir::TensorId(PieceEditor&, const ir::Tensor&)>& expand) {
  if (std::ranges::none_of(sharded.tensors, is_wanted)) return sharded;
  sharded.rewrite([&](ir::Tensor tensor) {
    if (is_wanted(tensor)) {
      PieceEditor editor(sharded, tensor);
      ir::Tensor last{.op = ir::Broadcast{}};
      if (guards.holds(eq(product(tensor.shape), 0))) {
        last.operands = {editor.number(is_floating(tensor.dtype) ? Number(0.0) : int64_t{0}, tensor.dtype)};
      } else if (const ir::TensorId value = expand(editor, tensor); value == tensor.operands[0]) {
        last = {.op = ir::Pointwise{}, .operands = {value}};
      } else {
        last = sharded[value];
      }
      tensor.op = std::move(last.op);
      tensor.operands = std::move(last.operands);
      tensor.result = last.result;
    }
    return sharded.add(std::move(tensor));
  });
  return sharded;
}

}  // namespace meshfuse::transforms
