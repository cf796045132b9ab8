// Matmuls and collectives: the half of Segmenter that finds them memory they can use.
#include "schedule/segmenter.h"
#include "sharding/wire_layout.h"

namespace meshfuse {
namespace {

StridedView whole_view(const ir::Graph& graph, ir::TensorId id, const ir::Allocation& allocation) {
  const ir::LocalLayout layout = graph[id].layout(allocation);
  return {.base = id, .extents = layout.extents(), .strides = layout.strides};
}

}  // namespace

StridedView Segmenter::copy_into(ir::TensorId id, const ir::Allocation& allocation, DType dtype) {
  const ir::TensorId copy = append_copy(id);
  graph_[copy].op =
      ir::Pointwise{dtype == graph_[id].dtype ? ir::PointwiseKind::Copy : ir::PointwiseKind::Cast};
  graph_[copy].dtype = dtype;
  memory_.place(copy, allocation);
  add_to_kernel(copy);
  return whole_view(graph_, copy, allocation);
}

void Segmenter::add_matmul(ir::TensorId id) {
  const ir::Tensor matmul = graph_[id];
  const bool stacks_rows = graph_[matmul.operands[1]].rank() == 2;
  const bool has_bias = matmul.operands.size() > 2;
  std::vector<ir::TensorId> reads;
  const auto matrix = [&](const StridedView& view, const MatrixStrides& strides) {
    return MatrixView{view.start(graph_, memory_), strides.row, strides.column, strides.batch};
  };
  const auto operand_matrix = [&](ir::TensorId operand) {
    auto view = strided_view(graph_, memory_, operand);
    if (!view || !as_matrices(*view, stacks_rows, guards_))
      view = copy_into(operand, {}, graph_[operand].dtype);
    reads.push_back(view->base);
    return matrix(*view, as_matrices(*view, stacks_rows, guards_).value());
  };
  MatmulStep step{
      .tensor = id, .a = operand_matrix(matmul.operands[0]), .b = operand_matrix(matmul.operands[1])};
  if (has_bias) {
    const ir::TensorId bias = matmul.operands[2];
    auto view = strided_view(graph_, memory_, bias);
    if (!view || graph_[bias].dtype != matmul.dtype || !is_laid_out_as(*view, graph_[bias], {}, guards_))
      view = copy_into(bias, {}, matmul.dtype);
    reads.push_back(view->base);
    step.bias = view->start(graph_, memory_);
  }

  if (const auto claim = claims_.find(id); claim != claims_.end()) {
    if (auto storage = demanded_storage(claim->second)) {
      const auto strides = as_matrices(whole_view(graph_, id, storage->allocation), stacks_rows, guards_);
      if (strides && (!has_bias || strides->column == 1))
        write_output(claim->second, id, std::move(*storage));
      claims_.erase(claim);
    }
  }
  place(id, {});
  const StridedView result = whole_view(graph_, id, memory_[id].allocation);
  step.result = matrix(result, as_matrices(result, stacks_rows, guards_).value());
  const std::span<const Expr> extents = result.extents;
  const Expr batches = product(extents.first(extents.size() - 2));
  step.batches = stacks_rows ? 1 : batches;
  step.m = extents[extents.size() - 2] * (stacks_rows ? batches : 1);
  step.n = extents.back();
  step.k = graph_[matmul.operands[0]].layout().dims.back().extent();
  library_calls_[grouping_.add_library_call(id, reads)] = std::move(step);
}

void Segmenter::add_communication(ir::TensorId id) {
  const ir::TensorId operand = graph_[id].operands[0];
  // Only what the program declares is the same on every rank.
  std::vector<int> preferred_order;
  if (const auto* input = graph_[operand].as<ir::Input>())
    preferred_order = graph_.inputs[input->position].order;
  for (const ir::OutputDeclaration& output : graph_.outputs) {
    if (output.tensor == id && !output.order.empty()) preferred_order = output.order;
  }
  const WireLayout wire = wire_layout(graph_, id, preferred_order);
  CommunicationStep step{.tensor = id, .source_allocation = wire.source, .target_allocation = wire.target};

  std::vector<ir::TensorId> reads;
  if (is_here(operand)) {
    auto view = strided_view(graph_, memory_, operand);
    if (memory_.contains(operand) && memory_[operand].allocation == wire.source) {
      view = whole_view(graph_, operand, wire.source);
    } else if (!view || !is_laid_out_as(*view, graph_[operand], wire.source, guards_)) {
      view = copy_into(operand, wire.source, graph_[operand].dtype);
    }
    reads.push_back(view->base);
    step.source = view->start(graph_, memory_);
  }
  if (const auto claim = claims_.find(id); claim != claims_.end()) {
    if (auto storage = demanded_storage(claim->second)) {
      if (is_laid_out_as(whole_view(graph_, id, storage->allocation), graph_[id], wire.target, guards_))
        write_output(claim->second, id, std::move(*storage));
      claims_.erase(claim);
    }
  }
  place(id, wire.target);
  if (is_here(id)) step.target = BufferPointer{memory_.require_buffer(graph_, id)};
  library_calls_[grouping_.add_library_call(id, reads)] = std::move(step);
}

}  // namespace meshfuse
