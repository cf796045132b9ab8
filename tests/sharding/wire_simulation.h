#pragma once

#include <map>
#include <vector>

#include "sharding/ownership.h"
#include "sharding/reshard/transfer.h"

namespace meshfuse::sharding_tests {

/// The elements that one rank holds, by global coordinates.
using Piece = std::map<Index, double>;

/// Runs a Communicate op of f64 as the runtime would: stores each rank's piece in the wire layout,
/// carries out the transfers on those buffers, and loads the results. Appends to `transfers`.
std::vector<Piece> communicate(const ir::Graph& graph, ir::TensorId tensor, const std::vector<Piece>& pieces,
                               const Bindings& sizes, const std::vector<int>& order,
                               std::vector<sharding::Transfer>& transfers,
                               const sharding::NodeOfRank& node_of = {});

}  // namespace meshfuse::sharding_tests
