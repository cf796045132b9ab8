#pragma once

#include <vector>

#include "sharding/propagate/candidates.h"

namespace meshfuse::sharding {

/// Picks a strategy for each tensor, by a beam search through the graph in order. A state is the
/// layouts in which each live tensor exists, so a reshard is paid for once however many ops use it.
/// States that agree are merged, which makes the search exact while they all fit in the beam.
std::vector<Strategy> choose_strategies(const ir::Graph& graph, const Candidates& candidates,
                                        const EdgeCosts& costs);

}  // namespace meshfuse::sharding
