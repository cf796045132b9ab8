#pragma once

#include "ir/graph.h"
#include "meshfuse/fusion.h"

namespace meshfuse {

/// The program as built so far. It holds dead tensors too.
const ir::Graph& graph_of(const Fusion& fusion);
/// Whether plans and profilers cite its origins. Not for a program file, whose tensors' names already lead to
/// their statements, and whose plan is the same wherever the file lies.
bool shows_origins(const Fusion& fusion);

/// Binds the dims that a SizeSolver finds from `sizes`. Refuses to leave out one of `wanted`.
Bindings bind_dims(const ir::Graph& graph, const SizeValues& sizes, std::span<const Expr> wanted);
/// Binds them all, and refuses sizes that break one of the graph's requirements.
Bindings bind_sizes(const ir::Graph& graph, const SizeValues& sizes);

/// Sets the scalar's entry of `values`. Refuses a value that its type cannot hold. Allocates nothing.
void assign_scalar(const ir::Graph& graph, std::string_view name, const Number& given,
                   std::span<Number> values);
/// By position in `graph.scalars`: the value in `scalars` or else the default, in the scalar's own type.
std::vector<Number> bind_scalars(const ir::Graph& graph, const ScalarValues& scalars);

}  // namespace meshfuse
