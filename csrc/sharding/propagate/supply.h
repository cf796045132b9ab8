#pragma once

#include <map>
#include <vector>

#include "sharding/propagate/candidates.h"

namespace meshfuse::sharding {

/// For each layout that the ops need a tensor in, the layout that it is made from.
using Supply = std::map<LayoutId, LayoutId>;

/// By tensor. Each layout comes from the nearest one that exists: the tensor's own, or one that
/// another use needs.
std::vector<Supply> plan_supplies(const Candidates& candidates, const std::vector<Strategy>& chosen,
                                  LayoutTable& layouts, const ir::Graph& graph);

/// Refuses, naming the op, the first communication that no reshard or output sharding asks for.
void refuse_unasked_communication(const ir::Graph& graph, const std::vector<Strategy>& chosen,
                                  LayoutTable& layouts);

}  // namespace meshfuse::sharding
