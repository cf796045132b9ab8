#pragma once

#include <vector>

#include "ir/graph.h"

namespace meshfuse::sharding {

/// How pending sums pass through an op.
struct Linearity {
  /// Sets of operand positions. Where all of one set are partial along an axis and the other
  /// operands are whole, each device's result is an addend of the true result.
  std::vector<std::vector<int>> carriers;
  /// Whether that changes no more than the order of a sum. It does not where it would round each
  /// addend to a narrow type, or convert it.
  bool keeps_precision = true;
  /// Whether the op only moves or negates values.
  bool exact = true;
};

Linearity linearity_of(const ir::Graph& graph, ir::TensorId tensor);

/// By tensor: as `partial`, the axes along which all of its uses end, through linear ops, in a
/// reshard that demands addends. Those stay on their devices even through a rounding.
std::vector<layout::Sharding> demanded_addends(const ir::Graph& graph);

}  // namespace meshfuse::sharding
