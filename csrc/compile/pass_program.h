#pragma once

#include <string_view>

#include "ir/graph.h"
#include "meshfuse/fusion.h"

namespace meshfuse::compile {

/// The forward or the backward pass of `whole`, as a program of its own. It keeps of `graph` only the tensors
/// and inputs that the outputs need.
Fusion pass_program(const Fusion& whole, std::string_view name, ir::Graph graph);

}  // namespace meshfuse::compile
