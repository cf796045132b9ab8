#pragma once

#include <span>

#include "ir/graph.h"

namespace meshfuse::sharding {

/// How the two ends of a Communicate op lie in memory. Both are dense and have the same `order`,
/// which is never empty for a tensor that has dims.
struct WireLayout {
  layout::Allocation source, target;
};

/// The layouts that make each message of the Communicate op that defines `tensor` one run of
/// memory. They keep `preferred_order` (empty is row-major), which must be the same on all ranks, but
/// for dims that cannot be tiled. An end is tiled only where the order alone would scatter its messages.
WireLayout wire_layout(const ir::Graph& graph, ir::TensorId tensor, std::span<const int> preferred_order);

}  // namespace meshfuse::sharding
