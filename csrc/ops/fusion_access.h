#pragma once

#include "ir/graph.h"
#include "meshfuse/fusion.h"

namespace meshfuse {

/// The program as built so far. It holds dead tensors too.
const ir::Graph& graph_of(const Fusion& fusion);

/// Binds every dim, by `sizes` or else by its default. Refuses unknown names, missing and negative
/// values, and sizes that break one of the graph's requirements.
Bindings bind_sizes(const ir::Graph& graph, const SizeValues& sizes);

/// By position in `graph.scalars`: the value in `scalars` or else the default, in the scalar's own type.
std::vector<Number> bind_scalars(const ir::Graph& graph, const ScalarValues& scalars);

}  // namespace meshfuse
