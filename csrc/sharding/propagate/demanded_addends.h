#pragma once

#include <vector>

#include "ir/graph.h"

namespace meshfuse::sharding {

/// By tensor: as `partial`, the axes along which all of its uses end, through linear ops, in a
/// reshard that demands addends. Those stay on their devices even through a rounding.
std::vector<layout::Sharding> demanded_addends(const ir::Graph& graph);

}  // namespace meshfuse::sharding
