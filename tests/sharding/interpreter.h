#pragma once

#include <vector>

#include "sharding/wire_simulation.h"

namespace meshfuse::sharding_tests {

/// Runs `distributed` rank by rank, where reading an element that the rank lacks throws, and expects
/// each rank's piece of each output to be that of `program` run on one device. All values are small
/// whole numbers in f64. Returns the transfers, each Communicate op's for every rank in turn.
std::vector<sharding::Transfer> expect_same_outputs(const ir::Graph& program, const ir::Graph& distributed,
                                                    const Bindings& sizes,
                                                    const sharding::NodeOfRank& node_of = {});

}  // namespace meshfuse::sharding_tests
