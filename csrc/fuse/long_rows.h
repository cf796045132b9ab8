#pragma once

#include <span>
#include <vector>

#include "fuse/grouping.h"
#include "support/target.h"

namespace meshfuse::fuse {

/// A row kernel whose rows do not fit on chip reads them again to store its results. If a column kernel
/// reads them anyway, as in a norm's backward pass, it had better compute those results. This finds them.
std::vector<ir::TensorId> better_in_column_kernels(const ir::Graph& graph, std::span<const Group> groups,
                                                   const Target& target, Guards& guards);

}  // namespace meshfuse::fuse
