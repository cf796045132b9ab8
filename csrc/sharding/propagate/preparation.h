#pragma once

#include <memory>
#include <vector>

#include "ir/graph.h"

namespace meshfuse::sharding {

/// A program restated so that every good place for communication is an edge of it:
/// - each use of a broadcast, widening cast or iota has its own copy, so that the small operand can
///   travel to wherever that use is;
/// - a reshape of several dims to several goes through the flat shape;
/// - each output is a number, an op with device axes or a Reshard, which has no sharding where the choice is
/// free.
struct PreparedProgram {
  ir::Graph graph;
  /// By tensor: the one of the program that it copies, or -1. A Reshape with -1 is a flat shape.
  std::vector<ir::TensorId> original;
  /// By tensor: the mesh of its first operand that has one, if the program names none. It is null
  /// for a value that depends on no input and could be made on any mesh.
  std::vector<std::shared_ptr<const layout::Mesh>> home;
  /// By tensor: whether it is such a copy, which may be made on the mesh of its use.
  std::vector<bool> follows_use;
};

PreparedProgram prepare_for_propagation(const ir::Graph& program);

}  // namespace meshfuse::sharding
