#pragma once

#include <vector>

#include "sharding/propagate/preparation.h"
#include "sharding/propagate/supply.h"

namespace meshfuse::sharding {

/// The program with the chosen shardings, and with the ops of each route just before its first use.
ir::Graph apply_strategies(const PreparedProgram& program, const std::vector<Strategy>& chosen,
                           const std::vector<Supply>& supplies, LayoutTable& layouts);

}  // namespace meshfuse::sharding
