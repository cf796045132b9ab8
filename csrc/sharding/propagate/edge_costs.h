#pragma once

#include <span>

#include "sharding/propagate/layout_table.h"

namespace meshfuse::sharding {

/// An operand of an op.
struct Edge {
  ir::TensorId consumer = 0;
  int position = 0;
};

/// Whether the program asks for whatever communication the op's operand needs.
bool asks_for_communication(const ir::Tensor& consumer);

/// Prices, in bytes, getting an operand into the layout that its op needs. Fractions of a byte
/// settle ties.
class EdgeCosts {
 public:
  EdgeCosts(const ir::Graph& graph, LayoutTable& layouts, bool strict)
      : graph_(&graph), layouts_(&layouts), strict_(strict) {}

  double cost(Edge edge, LayoutId from, LayoutId need) const;
  /// From the best of the layouts that the operand already exists in.
  double cost(Edge edge, std::span<const LayoutId> held, LayoutId need) const;
  /// Whether a cost includes communication.
  static bool communicates(double cost) { return cost >= 1; }

 private:
  const ir::Graph* graph_;
  LayoutTable* layouts_;
  bool strict_;
};

}  // namespace meshfuse::sharding
