#pragma once

#include <string_view>

#include "ir/graph.h"

namespace meshfuse::ir {

/// Throws InternalError, naming the pass that made the graph, unless operands come before their users, each
/// op has the operands and shapes that its OpInfo asks for, and shardings and declarations are well formed.
void verify(const Graph& graph, std::string_view made_by);

}  // namespace meshfuse::ir
