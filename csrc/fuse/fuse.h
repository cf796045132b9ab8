#pragma once

#include "host/program.h"
#include "support/target.h"
#include "symbolic/guards.h"

namespace meshfuse::fuse {

/// Cuts one rank's share of a distributed graph into kernels and library calls, and chooses the
/// allocation domain of every tensor that passes between them. The kernels are not yet scheduled.
host::Program fuse(const ir::Graph& graph, const dataflow::ExternalViews& views, int rank,
                   const Target& target, Guards& guards);

}  // namespace meshfuse::fuse
