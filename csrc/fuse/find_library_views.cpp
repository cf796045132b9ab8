#include <algorithm>
#include <utility>

#include "fuse/call_layouts.h"
#include "fuse/matmul_views.h"
#include "fuse/passes.h"
#include "fuse/scaled_matmuls.h"
#include "layout/memory_order.h"
#include "sharding/reshard/ring.h"
#include "support/overloaded.h"

namespace meshfuse::fuse {
namespace {

using ir::TensorId;

class ViewFinder {
 public:
  ViewFinder(Agenda& agenda, Guards& guards)
      : agenda_(agenda), program_(agenda.program), graph_(program_.graph), guards_(guards) {}

  void run() {
    for (auto& task : std::exchange(agenda_.tasks, {})) {
      if (auto* step = std::get_if<host::Step>(&task)) {
        std::visit(Overloaded{[](host::Launch&) {},
                              [&](host::LibraryCall& call) {
                                std::visit([&](auto& function) { fill(*step, call.tensor, function); },
                                           call.function);
                              },
                              [&](const host::Copy& copy) { fill(*step, copy); },
                              [&](host::Collective& collective) { fill(*step, collective); }},
                   step->work);
      }
      agenda_.tasks.push_back(std::move(task));
    }
  }

 private:
  /// An in-place output may yet be moved to workspace, which has no room before its first element.
  bool may_move_backwards(TensorId id) const {
    const dataflow::Storage& storage = program_.memory[id];
    return storage.buffer && program_.buffers()[*storage.buffer].role == dataflow::PlanBuffer::Role::Output &&
           std::ranges::any_of(storage.allocation.strides,
                               [](const Expr& stride) { return stride.range().min < 0; });
  }

  /// Nothing unless the operand lies in memory, or only rearranges what does, in a way that `suits` the
  /// library.
  template <typename Suits>
  std::optional<StridedView> suitable_view(TensorId operand, const Suits& suits) const {
    auto view = strided_view(graph_, program_.memory, operand);
    return view && !may_move_backwards(view->base) && suits(*view) ? std::move(view) : std::nullopt;
  }

  /// Steps that want the same copy share it.
  TensorId copy_of(TensorId operand, DType dtype, const layout::Allocation& allocation) {
    for (const TensorId known : copies_[operand]) {
      if (graph_[known].dtype == dtype && program_.memory[known].allocation == allocation) return known;
    }
    const TensorId copy = copies_[operand].emplace_back(graph_.add_copy(operand));
    if (std::exchange(graph_[copy].dtype, dtype) != dtype)
      graph_[copy].op = ir::Pointwise{ir::PointwiseKind::Cast};
    program_.memory.place(copy, allocation);
    Node node = Node::of(graph_, program_.memory, guards_, copy, false);
    node.write_as_placed(graph_, program_.memory, guards_);
    agenda_.tasks.emplace_back(std::move(node));
    return copy;
  }

  StridedView all_of(TensorId id) const { return whole_view(graph_, id, program_.memory[id].allocation); }

  template <typename Suits>
  StridedView view_or_copy(TensorId operand, DType dtype, const layout::Allocation& allocation,
                           const Suits& suits) {
    const auto view = graph_[operand].dtype == dtype ? suitable_view(operand, suits) : std::nullopt;
    return view ? *view : all_of(copy_of(operand, dtype, allocation));
  }

  void add_read(host::Step& step, const StridedView& view) {
    agenda_.fixed_layouts.insert(view.base);
    step.reads.push_back(view.region(program_));
  }

  /// The library reads a matrix by rows or by columns, so the copy of a transposed one need not transpose it.
  layout::Allocation layout_of_copy(TensorId operand, std::vector<int> order) const {
    if (graph_[operand].rank() == 2 && graph_[operand].as<ir::Permute>() != nullptr &&
        !program_.memory.contains(operand))
      order = Node::of(graph_, program_.memory, guards_, operand, false).read_order;
    return {.order = std::move(order)};
  }

  /// The left operand of a matmul that stacks rows. Where the result's rows are in tiles, the operand's must
  /// be in the same ones, and both are then read as if they had none.
  StridedView rows_for(TensorId id) {
    const TensorId left = graph_[id].operands[0];
    const layout::Allocation result = program_.memory[id].allocation;
    const std::vector<int> order = row_order_of(result, graph_[id]);
    if (!result.tiled_by) {
      return view_or_copy(
          left, graph_[left].dtype, layout_of_copy(left, order),
          [&](const StridedView& view) { return pair_rows(view, all_of(id), order, guards_); });
    }
    const bool is_ready = program_.memory.contains(left) &&
                          keeps_rows_whole(graph_[left], program_.memory[left].allocation) &&
                          with_rows_as(program_.memory[left].allocation) == with_rows_as(result);
    return all_of(is_ready ? left : copy_of(left, graph_[left].dtype, with_rows_as(result)));
  }

  /// Only where the operands have no strided views, since any other order of the terms may round differently.
  bool fill_with_permuted_terms(host::Step& step, TensorId id, host::MatrixProduct& product) {
    const TensorId a = graph_[id].operands[0], b = graph_[id].operands[1];
    if (graph_[a].rank() != 2 || program_.memory[id].allocation.tiled_by ||
        strided_view(graph_, program_.memory, b))
      return false;
    const auto bases = with_terms_in_one_order(graph_, program_.memory, a, b);
    if (!bases) return false;
    const StridedView result = all_of(id);
    const Expr &m = result.extents[0], &n = result.extents[1];
    product = {.batches = 1,
               .m = m,
               .n = n,
               .k = graph_[a].layout().dims[1].extent(),
               .a = {1, max(m, 1), 0},
               .b = {max(n, 1), 1, 0},
               .result = as_matrices(result, guards_).value()};
    for (const TensorId base : *bases) add_read(step, all_of(base));
    return true;
  }

  /// For a weight's gradient, transpose(g) times x, where both have had their rows merged. The sum over the
  /// rows may take them in any order that the two share, such as the [seq, batch] that a gather has left.
  bool fill_with_rows_as_terms(host::Step& step, TensorId id, host::MatrixProduct& product) {
    const TensorId a = graph_[id].operands[0], b = graph_[id].operands[1];
    if (graph_[a].rank() != 2 || graph_[a].as<ir::Permute>() == nullptr || program_.memory.contains(a) ||
        program_.memory[id].allocation.tiled_by)
      return false;
    const TensorId merged = graph_[a].operands[0];
    const auto unmerged = [&](TensorId matrix) {
      return program_.memory.contains(matrix) ? matrix : before_rows_were_merged(graph_, matrix, guards_);
    };
    const TensorId left = unmerged(merged), right = unmerged(b);
    const layout::Shape transposed = graph_[a].layout().extents(),
                        extents = graph_[merged].layout().extents();
    if ((left == merged && right == b) ||
        !guards_.holds(both(eq(extents[0], transposed[1]), eq(extents[1], transposed[0]))))
      return false;
    const auto leading = [&](TensorId rows) {
      return std::span(graph_[rows].shape).first(graph_[rows].rank() - 1);
    };
    bool rows_match = std::ranges::equal(leading(left), leading(right));
    for (int d = 0; rows_match && d + 1 < graph_[left].rank(); ++d)
      rows_match =
          guards_.holds(eq(graph_[left].layout().dims[d].extent(), graph_[right].layout().dims[d].extent()));

    std::vector<int> order;
    for (const TensorId rows : {left, right}) {
      const auto view = rows_match ? strided_view(graph_, program_.memory, rows) : std::nullopt;
      if (view && order.empty()) order = row_order_of(*view, guards_);
    }
    const auto matrix_of = [&](TensorId rows) {
      const std::vector<int> own = order.empty() ? layout::row_major_order(graph_[rows].rank()) : order;
      const StridedView view =
          view_or_copy(rows, graph_[rows].dtype, {.order = own},
                       [&](const StridedView& found) { return as_one_matrix(found, own, guards_); });
      add_read(step, view);
      return as_one_matrix(view, own, guards_).value();
    };
    const host::MatrixStrides by_terms = matrix_of(left);
    const StridedView result = all_of(id);
    product = {.batches = 1,
               .m = result.extents[0],
               .n = result.extents[1],
               .k = transposed[1],
               .a = {by_terms.column, by_terms.row, 0},
               .b = matrix_of(right),
               .result = as_matrices(result, guards_).value()};
    return true;
  }

  void fill_with_strides(host::Step& step, TensorId id, host::MatrixProduct& product) {
    const TensorId a = graph_[id].operands[0], b = graph_[id].operands[1];
    const auto matrices = [&](const StridedView& view) { return as_matrices(view, guards_); };
    const StridedView result = all_of(id);
    const StridedView left =
        stacks_rows(graph_, id) ? rows_for(id) : view_or_copy(a, graph_[a].dtype, {}, matrices);
    if (stacks_rows(graph_, id)) {
      product =
          pair_rows(left, result, row_order_of(program_.memory[id].allocation, graph_[id]), guards_).value();
    } else {
      const std::span<const Expr> extents = result.extents;
      product = {.batches = meshfuse::product(extents.first(extents.size() - 2)),
                 .m = extents[extents.size() - 2],
                 .n = extents.back(),
                 .k = left.extents.back(),
                 .a = matrices(left).value(),
                 .result = matrices(result).value()};
    }
    add_read(step, left);
    const StridedView right = view_or_copy(b, graph_[b].dtype, layout_of_copy(b, {}), matrices);
    product.b = matrices(right).value();
    add_read(step, right);
  }

  void fill_scaled(host::Step& step, TensorId id, host::MatrixProduct& product) {
    std::vector<StridedView> views;
    for (const TensorId operand : std::vector(graph_[id].operands)) {
      const DType dtype = graph_[operand].dtype;
      const bool is_left = views.empty(), is_right = views.size() == 1;
      const layout::Allocation wanted = is_right ? layout::Allocation{.order = {1, 0}} : layout::Allocation{};
      add_read(step, views.emplace_back(view_or_copy(operand, dtype, wanted, [&](const StridedView& view) {
        return suits_scaled_matmul(view, is_left ? 1 : 0, program_.memory[view.base].address, dtype, guards_);
      })));
    }
    const StridedView result = all_of(id);
    product = {.batches = 1,
               .m = result.extents[0],
               .n = result.extents[1],
               .k = views[0].extents[1],
               .a = as_matrices(views[0], guards_).value(),
               .b = as_matrices(views[1], guards_).value(),
               .result = as_matrices(result, guards_).value()};
    step.writes = {result.region(program_)};
  }

  void fill(host::Step& step, TensorId id, host::MatrixProduct& product) {
    if (graph_[id].as<ir::ScaledMatmul>() != nullptr) return fill_scaled(step, id, product);
    if (!fill_with_permuted_terms(step, id, product) && !fill_with_rows_as_terms(step, id, product))
      fill_with_strides(step, id, product);
    if (graph_[id].operands.size() > 2) {
      const TensorId bias = graph_[id].operands[2];
      const auto is_dense = [&](const StridedView& view) {
        return is_laid_out_as(view, graph_[bias], {}, guards_);
      };
      add_read(step, view_or_copy(bias, graph_[id].dtype, {}, is_dense));
    }
    step.writes = {all_of(id).region(program_)};
  }

  host::StridedCall::Piece piece_of(TensorId id, const StridedView& view) const {
    host::StridedCall::Piece piece{view.extents, view.strides, {}, graph_[id].shape};
    for (const layout::LocalDim& dim : graph_[id].layout().dims) piece.starts.push_back(dim.to_global(0));
    return piece;
  }

  StridedView operand_view(TensorId operand, const ir::FactoredCall::Argument& argument) {
    const DType dtype = graph_[operand].dtype;
    const auto as_it_lies = suitable_view(operand, [&](const StridedView& view) {
      return can_read(argument, view, program_.memory[view.base].address, dtype, guards_);
    });
    if (as_it_lies) return *as_it_lies;
    return all_of(copy_of(operand, dtype,
                          {.order = order_as_operand(argument, graph_, program_.memory, operand, guards_)}));
  }

  void fill(host::Step& step, TensorId id, host::StridedCall& strided) {
    const ir::FactoredCall call = ir::factored_call_of(graph_, graph_[id]);
    for (size_t position = 0; position < call.operands.size(); ++position) {
      const TensorId operand = graph_[id].operands[position];
      if (graph_[operand].is_number) {
        strided.pieces.emplace_back();
        continue;
      }
      const StridedView view = operand_view(operand, call.operands[position]);
      strided.pieces.push_back(piece_of(operand, view));
      add_read(step, view);
    }
    for (const TensorId result : ir::fellow_results(graph_, id)) {
      strided.pieces.push_back(piece_of(result, all_of(result)));
      step.writes.push_back(all_of(result).region(program_));
    }
  }

  /// The source of a part of a bucket is a buffer of its own, since it must lie beside the others.
  StridedView source_of(const host::Collective::Part& part, bool is_in_bucket) {
    const TensorId operand = graph_[part.tensor].operands[0];
    if (program_.memory.contains(operand) && program_.memory[operand].allocation == part.source)
      return all_of(operand);
    return view_or_copy(operand, graph_[operand].dtype, part.source, [&](const StridedView& view) {
      return (!is_in_bucket || view.base == operand) &&
             is_laid_out_as(view, graph_[operand], part.source, guards_);
    });
  }

  void fill(host::Step& step, host::Collective& collective) {
    for (size_t i = 0; i < collective.parts.size(); ++i) {
      host::Collective::Part& part = collective.parts[i];
      if (program_.holds(graph_[part.tensor].operands[0])) {
        part.read = static_cast<int>(step.reads.size());
        add_read(step, source_of(part, collective.is_in_bucket(i)));
      }
      if (!program_.holds(part.tensor)) continue;
      part.write = static_cast<int>(step.writes.size());
      step.writes.push_back(whole_view(graph_, part.tensor, part.target).region(program_));
    }
  }

  void fill(host::Step& step, const host::Copy& copy) {
    const sharding::WireLayout wire = sharding::ring_layout(graph_, copy.tensor);
    add_read(step, source_of({.tensor = copy.tensor, .source = wire.source}, false));
    step.writes = {whole_view(graph_, copy.tensor, wire.target).region(program_)};
  }

  Agenda& agenda_;
  host::Program& program_;
  ir::Graph& graph_;
  Guards& guards_;
  std::unordered_map<TensorId, std::vector<TensorId>> copies_;
};

}  // namespace

Agenda find_library_views(Agenda agenda, Guards& guards) {
  ViewFinder(agenda, guards).run();
  return agenda;
}

}  // namespace meshfuse::fuse
