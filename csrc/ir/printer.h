#pragma once

#include <span>
#include <string>

#include "ir/graph.h"
#include "layout/domain.h"

// The notation is nvFuser's, with mesh axis names: `iS3{8}` is serial axis 3 of extent 8. An extent that
// is neither a constant nor a dim shows as its value in `call`.
namespace meshfuse::ir {

/// One line an op.
std::string math_text(const Graph& graph);

/// The logical domain, and the device splits that lead to the allocation domain.
std::string tensor_text(const Graph& graph, TensorId id, const layout::Allocation& allocation,
                        const Bindings& call);

/// The transforms that lead to `loops`, then the loops. Axes of the `reduced` roots start with `r`.
std::string loop_domain_text(const layout::Domain& domain, std::span<const layout::AxisId> loops,
                             layout::RootSet reduced, const Bindings& call);

}  // namespace meshfuse::ir
