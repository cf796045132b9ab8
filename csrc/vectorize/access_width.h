#pragma once

#include <string>

#include "dataflow/buffers.h"

namespace meshfuse::vectorize {

/// The vectorization helper's verdict on one access of a tensor. A kernel may have several of one tensor.
struct AccessWidth {
  dataflow::BufferId buffer = 0;
  bool is_store = false;
  /// How many consecutive loop elements are adjacent in memory, in the planned call.
  int64_t projected_extent = 1;
  int width = 1;                  ///< elements moved at once
  int limit = 1;                  ///< the widest that the target allows for this dtype
  std::string reason;             ///< a sentence or two: why, and what would lift it
  bool moves_with_lanes = false;  ///< and is not one element that a whole vector or row shares
};

}  // namespace meshfuse::vectorize
