#pragma once

#include <variant>
#include <vector>

#include "dataflow/kernel_segment.h"
#include "dataflow/memory_map.h"
#include "host/steps.h"
#include "support/target.h"

namespace meshfuse::fuse {

using Segment = std::variant<dataflow::KernelSegment, host::MatmulStep, host::CommunicationStep>;

struct Segmentation {
  ir::Graph graph;             ///< with the copies and per-block states that the segments need, at its end
  dataflow::MemoryMap memory;  ///< a member is stored if it has a buffer
  std::vector<Segment> segments;
  std::vector<std::string> notes;
};

/// Cuts one rank's share of a distributed graph into kernels and library calls, and chooses the
/// allocation domain of every tensor that passes between them.
Segmentation segment(const ir::Graph& graph, const dataflow::ExternalViews& views, int rank,
                     const Target& target, Guards& guards);

}  // namespace meshfuse::fuse
