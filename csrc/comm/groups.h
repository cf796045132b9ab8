#pragma once

#include <vector>

#include "comm/communicator.h"

namespace meshfuse {

/// One rank's part in a Partition.
struct RankGroup {
  std::vector<int> members;  ///< empty on an idle rank
  int position = 0;          ///< of this rank among them

  static RankGroup of(const Partition& partition, int rank, int world_size);
  int size() const { return static_cast<int>(members.size()); }
};

}  // namespace meshfuse
