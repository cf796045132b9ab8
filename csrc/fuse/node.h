#pragma once

#include <optional>
#include <vector>

#include "dataflow/kernel_segment.h"
#include "dataflow/memory_map.h"

namespace meshfuse::fuse {

/// What fusion knows about one materialized tensor: its expression, inlined down to other
/// materialized tensors, over variables of its own.
struct Node {
  struct Read {
    ir::TensorId tensor;
    dataflow::Coordinates at;
  };

  ir::TensorId tensor = 0;
  bool scatters = false;
  layout::Shape extents;  ///< of the dims that it iterates over
  std::vector<Expr> variables;
  /// The dims that its kernel reduces. If its op has more, the kernel stores states, and a later one merges
  /// them.
  std::vector<bool> reduced;
  std::vector<Read> reads;
  int values = 0;
  bool concatenates = false;
  bool orders = false;           ///< it is a scan or a sort along its one `reduced` dim
  std::vector<int> read_order;   ///< the memory order of its largest read
  std::vector<int> write_order;  ///< that of its result where that is already fixed, else `read_order`

  bool stands_alone = false;  ///< it takes a kernel of its own
  /// The widest scope of a reduction, unless the kernel that it joins has another.
  dataflow::Scope scope = dataflow::Scope::Block;
  bool avoids_row_kernels = false;
  bool normalizes = false;  ///< it is a reduction whose results are spread back over a larger tensor

  static Node of(const ir::Graph& graph, const dataflow::MemoryMap& memory, const Guards& guards,
                 ir::TensorId id, bool scatters);
  /// Takes the order in which its result lies already.
  void write_as_placed(const ir::Graph& graph, const dataflow::MemoryMap& memory, const Guards& guards);

  /// The node as a member with this padding goes over it.
  Node padded(const dataflow::Member::Padding& padding) const;

  /// The order of the tensor's dims, and any dim of fields, if it is computed in this order.
  std::vector<int> result_order(const ir::Graph& graph, const std::vector<int>& order) const;

  dataflow::Frame frame(const std::vector<int>& order) const;
  /// Whether a kernel of its own would use its results while the rows are still on chip.
  bool keeps_rows_on_chip() const { return normalizes && scope != dataflow::Scope::Grid; }
  /// The node as a first step that has this frame in `order`, and leaves some of its dims to a merge. Nothing
  /// if its dims or its op do not allow that.
  std::optional<Node> first_step(const ir::Graph& graph, const std::vector<int>& order,
                                 const dataflow::Frame& goal, Guards& guards) const;
  /// The same for a first step that stays within these rows, and reduces as much of each as it can.
  std::optional<Node> first_step_within(const ir::Graph& graph, const std::vector<int>& order,
                                        const dataflow::Frame& rows, Guards& guards) const;
  /// The row-major position of the current element when dims are taken in `order`.
  Expr position(const std::vector<int>& order) const;
  /// Whether the read moves with each of the node's dims, and so is not broadcast along any.
  bool steps_through(const Read& read) const;
  /// Whether, at each position, both read the same element of some tensor that is not broadcast.
  bool shares_a_read(const ir::Graph& graph, const std::vector<int>& order, const Node& other,
                     const std::vector<int>& others_order) const;
  /// How far `e` moves for one step along each dim.
  std::vector<int64_t> strides_in(const Expr& e, const Guards& guards) const;
  /// Whether iterating in `order` would run across the memory that it reads or writes.
  bool transposes_in(const std::vector<int>& order) const;
};

}  // namespace meshfuse::fuse
