#pragma once

#include <span>
#include <string>

#include "ir/domain.h"
#include "ir/graph.h"

// The notation is nvFuser's, with mesh axis names: `iS3{8}` is serial axis 3 of extent 8.
namespace meshfuse::ir {

/// One line an op.
std::string math_text(const Graph& graph);

/// Each tensor with its logical domain, and the device splits that lead to its allocation domain.
std::string domains_text(const Graph& graph);
std::string tensor_text(const Graph& graph, TensorId id, const Allocation& allocation);

/// The transforms that lead to `loops`, then the loops. Axes of the `reduced` roots start with `r`.
std::string loop_domain_text(const Domain& domain, std::span<const AxisId> loops, RootSet reduced);

}  // namespace meshfuse::ir
