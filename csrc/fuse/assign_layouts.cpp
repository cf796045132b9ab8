// Goes through the stored tensors, producers first. Each takes the first of these layouts that applies:
//
//   1. That of the output that *claims* it, which it is computed straight into. A library that cannot write
//      that layout writes its own, and the output becomes a copy.
//   2. The allocation that the program gives it.
//   3. The *wish* of a collective that sends it, which spares that collective a copy.
//   4. The order in which its largest operand lies, which `group` may still change.
#include "fuse/call_layouts.h"
#include "fuse/matmul_views.h"
#include "fuse/passes.h"
#include "fuse/peer_segments.h"
#include "fuse/scaled_matmuls.h"
#include "fuse/wire_layouts.h"
#include "ir/op_info.h"
#include "layout/memory_order.h"

namespace meshfuse::fuse {
namespace {

using dataflow::PlanBuffer;
using dataflow::Storage;
using ir::TensorId;

class LayoutAssigner {
 public:
  LayoutAssigner(const ir::Graph& graph, const dataflow::ExternalViews& views, int rank, Guards& guards)
      : agenda_{.program = {.rank = rank, .graph = graph}},
        graph_(agenda_.program.graph),
        memory_(agenda_.program.memory),
        views_(views),
        guards_(guards),
        wire_(choose_wire_layouts(graph)),
        peer_segments_(find_peer_segments(graph)),
        written_(graph.outputs.size()) {}

  Agenda run(const std::vector<bool>& materialized) && {
    place_inputs();
    for (int i = 0; i < std::ssize(graph_.outputs); ++i) claims_.emplace(graph_.outputs[i].tensor, i);
    for (TensorId id = 0; id < std::ssize(materialized); ++id) {
      if (materialized[id]) visit(id);
    }
    for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
      if (written_[i]) continue;
      const TensorId copy = graph_.add_copy(graph_.outputs[i].tensor);
      claims_[copy] = i;
      visit(copy);
    }
    return std::move(agenda_);
  }

 private:
  bool is_here(TensorId id) const { return agenda_.program.holds(id); }

  void place_inputs() {
    for (int i = 0; i < std::ssize(graph_.inputs); ++i) {
      const ir::InputDeclaration& input = graph_.inputs[i];
      memory_.place_external(
          is_here(input.tensor)
              ? storage_of_view(graph_[input.tensor], input.steps, views_.inputs[i], guards_)
              : Storage{},
          {.role = PlanBuffer::Role::Input, .position = i, .tensor = input.tensor, .name = input.name});
    }
  }

  /// Where the output that claims the tensor has to lie. Nothing if there is none, or the compiler is to
  /// choose.
  std::optional<Storage> demanded_storage(TensorId id) {
    const auto claim = claims_.find(id);
    if (claim == claims_.end()) return std::nullopt;
    const ir::OutputDeclaration& output = graph_.outputs[claim->second];
    if (output.into) {
      Storage in_place = memory_[graph_.inputs[*output.into].tensor];
      in_place.overwrites = in_place.buffer;
      return in_place;
    }
    if (const auto& view = views_.outputs[claim->second]; view && is_here(id))
      return storage_of_view(graph_[id], output.steps, *view, guards_);
    if (output.order.empty() && output.steps.empty()) return std::nullopt;
    return Storage{.allocation = {.order = output.order, .steps = output.steps}};
  }

  /// In the output that claims the tensor, if any does.
  void place(TensorId id, Storage storage) {
    const auto claim = claims_.find(id);
    if (claim == claims_.end() || storage.allocation.tiled_by)
      return memory_.place(id, std::move(storage.allocation));
    ir::OutputDeclaration& output = graph_.outputs[claim->second];
    memory_.place_external(
        std::move(storage),
        {.role = PlanBuffer::Role::Output, .position = claim->second, .tensor = id, .name = output.name});
    output.tensor = id;
    written_[claim->second] = true;
  }

  /// A library writes the layout that is demanded if it `can_write` that. Otherwise the output will be a
  /// copy.
  template <typename CanWrite>
  void place_library_result(TensorId id, layout::Allocation own, const CanWrite& can_write) {
    agenda_.fixed_layouts.insert(id);
    if (const auto demanded = demanded_storage(id)) {
      if (demanded->allocation.steps.empty() && can_write(demanded->allocation)) return place(id, *demanded);
      claims_.erase(id);
    }
    place(id, {.allocation = std::move(own)});
  }

  void visit(TensorId id) {
    const ir::Execution execution = ir::execution_of(graph_[id]);
    if (execution == ir::Execution::Given) return;
    if (execution == ir::Execution::Collective) return add_collective(id);
    if (!is_here(id)) return place(id, demanded_storage(id).value_or(Storage{}));
    if (graph_[id].as<ir::Ring>() != nullptr) return add_ring(id);
    if (graph_[id].in_peer_kernel) return add_to_peer_kernel(id);
    if (graph_[id].as<ir::Matmul>() != nullptr) return add_matmul(id);
    if (ir::is_factored_call(graph_[id])) return add_call_result(id);
    if (graph_[id].as<ir::ScaledMatmul>() != nullptr) return add_scaled_matmul(id);
    add_node(id, execution == ir::Execution::Scatter || !graph_[id].hand_schedule.empty());
    if (execution != ir::Execution::Scatter) return;
    Node adds = Node::of(graph_, memory_, guards_, id, true);
    adds.stands_alone = true;
    agenda_.tasks.emplace_back(std::move(adds));
    memory_.require_buffer(graph_, id);
  }

  /// Nothing where the tensor's kernel is free to choose.
  std::optional<Storage> fixed_storage(TensorId id, bool stands_alone) {
    std::optional<Storage> fixed = demanded_storage(id);
    // An output that declares no splits or merges gets none, though a reshard that moved nothing has left it
    // with a tensor that has some.
    if (const auto& own = graph_[id].allocation;
        !fixed && own && (own->steps.empty() || !claims_.contains(id)))
      fixed = {.allocation = *own};
    // Tiles would make every other reader of it work harder, so only an order is granted.
    if (const layout::Allocation* wish = wish_for(id);
        !fixed && wish != nullptr && !wish->tiled_by && ir::can_be_inlined(graph_[id]) && !stands_alone)
      fixed = {.allocation = *wish};
    return fixed;
  }

  void add_to_peer_kernel(TensorId id) {
    agenda_.fixed_layouts.insert(id);
    place(id, fixed_storage(id, false).value_or(
                  Storage{.allocation = {.order = layout::row_major_order(graph_[id].shape.size())}}));
    if (const auto ended = peer_segments_.find(id); ended != peer_segments_.end())
      agenda_.tasks.emplace_back(host::Step{host::Launch{std::move(ended->second)}});
  }

  void add_node(TensorId id, bool stands_alone) {
    Node node = Node::of(graph_, memory_, guards_, id, false);
    node.stands_alone = stands_alone;
    const std::optional<Storage> fixed = fixed_storage(id, stands_alone);
    place(id, fixed.value_or(Storage{.allocation = {.order = node.result_order(graph_, node.read_order)}}));
    if (fixed) {
      agenda_.fixed_layouts.insert(id);
      node.write_as_placed(graph_, memory_, guards_);
    }
    agenda_.tasks.emplace_back(std::move(node));
  }

  const layout::Allocation* wish_for(TensorId id) const {
    const auto found = wire_.wishes.find(id);
    return found != wire_.wishes.end() ? &found->second : nullptr;
  }

  /// Rows go out as a collective wants them, or else as they come in.
  layout::Allocation own_layout_of_matmul(TensorId id) {
    const layout::Allocation* wish = claims_.contains(id) ? nullptr : wish_for(id);
    if (!stacks_rows(graph_, id))
      return wish != nullptr && !wish->tiled_by && as_matrices(whole_view(graph_, id, *wish), guards_)
                 ? *wish
                 : layout::Allocation{};
    if (wish != nullptr) return *wish;
    const TensorId left = graph_[id].operands[0];
    if (memory_.contains(left) && memory_[left].allocation.tiled_by) {
      const layout::Allocation& tiles = memory_[left].allocation;
      return !claims_.contains(id) && keeps_rows_whole(graph_[left], tiles) ? with_rows_as(tiles)
                                                                            : layout::Allocation{};
    }
    const auto view = graph_[left].rank() > 2 ? strided_view(graph_, memory_, left) : std::nullopt;
    if (!view) return {};
    std::vector<int> order = row_order_of(*view, guards_);
    if (order == layout::row_major_order(order.size()) || !as_one_matrix(*view, order, guards_)) return {};
    return {.order = std::move(order)};
  }

  void add_matmul(TensorId id) {
    const bool has_bias = graph_[id].operands.size() > 2;
    place_library_result(id, own_layout_of_matmul(id), [&](const layout::Allocation& allocation) {
      const StridedView view = whole_view(graph_, id, allocation);
      const auto strides = stacks_rows(graph_, id)
                               ? as_one_matrix(view, row_order_of(allocation, graph_[id]), guards_)
                               : as_matrices(view, guards_);
      return strides && (!has_bias || strides->column == 1);
    });
    agenda_.tasks.emplace_back(host::Step{host::LibraryCall{id}});
  }

  void add_scaled_matmul(TensorId id) {
    place_library_result(id, {}, [&](const layout::Allocation& allocation) {
      return suits_scaled_matmul(whole_view(graph_, id, allocation), 1, demanded_storage(id)->address,
                                 graph_[id].dtype, guards_);
    });
    agenda_.tasks.emplace_back(host::Step{host::LibraryCall{id}});
  }

  void add_call_result(TensorId id) {
    const ir::Tensor& tensor = graph_[id];
    if (!result_orders_) result_orders_.emplace(graph_, wire_.wishes);
    const Expr address = demanded_storage(id).value_or(Storage{}).address;
    place_library_result(
        id, {.order = result_orders_->of(id, memory_, guards_)}, [&](const layout::Allocation& allocation) {
          return can_write(ir::factored_call_of(graph_, tensor).results[tensor.result],
                           whole_view(graph_, id, allocation), address, tensor.dtype, guards_);
        });
    if (tensor.result == 0)
      agenda_.tasks.emplace_back(host::Step{host::LibraryCall{id, host::StridedCall{}}});
  }

  const sharding::WireLayout& place_as_it_arrives(TensorId id) {
    const sharding::WireLayout& wire = wire_.of_collective.at(id);
    place_library_result(id, wire.target, [&](const layout::Allocation& allocation) {
      return is_laid_out_as(whole_view(graph_, id, allocation), graph_[id], wire.target, guards_);
    });
    return wire;
  }

  void add_ring(TensorId id) {
    place_as_it_arrives(id);
    agenda_.tasks.emplace_back(host::Step{host::Copy{id}});
  }

  void add_collective(TensorId id) {
    const sharding::WireLayout& wire = place_as_it_arrives(id);
    using Joins = ir::Communicate::Joins;
    const Joins joins = graph_[id].as<ir::Communicate>()->joins;
    if (joins == Joins::Nothing) agenda_.tasks.emplace_back(host::Step{host::Collective{}});
    auto& launch = std::get<host::Collective>(std::get<host::Step>(agenda_.tasks.back()).work);
    launch.parts.push_back({.tensor = id,
                            .source = wire.source,
                            .target = wire.target,
                            .continues_bucket = joins == Joins::Bucket});
  }

  Agenda agenda_;
  ir::Graph& graph_;
  dataflow::MemoryMap& memory_;
  const dataflow::ExternalViews& views_;
  Guards& guards_;
  WireLayouts wire_;
  std::optional<ResultOrders> result_orders_;  ///< once a factored call needs them
  std::unordered_map<TensorId, dataflow::KernelSegment> peer_segments_;
  std::unordered_map<TensorId, int> claims_;  ///< the output that a tensor is computed straight into
  std::vector<bool> written_;                 ///< by output
};

}  // namespace

Agenda assign_layouts(const ir::Graph& graph, const std::vector<bool>& materialized,
                      const dataflow::ExternalViews& views, int rank, Guards& guards) {
  return LayoutAssigner(graph, views, rank, guards).run(materialized);
}

}  // namespace meshfuse::fuse
