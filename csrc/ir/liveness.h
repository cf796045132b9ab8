#pragma once

#include "ir/graph.h"

namespace meshfuse::ir {

/// By tensor: whether it is an input, or an output needs it.
std::vector<bool> liveness_of(const Graph& graph);

}  // namespace meshfuse::ir
