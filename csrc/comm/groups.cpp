#include "comm/groups.h"

#include "support/check.h"

namespace meshfuse {

RankGroup RankGroup::of(const Partition& partition, int rank, int world_size) {
  RankGroup own;
  std::vector<bool> seen(world_size);
  for (const std::vector<int>& members : partition) {
    for (int position = 0; const int member : members) {
      if (member < 0 || member >= world_size) {
        fail("the program uses rank {}, but the communicator has {} ranks", member, world_size);
      }
      MESHFUSE_ASSERT(!seen[member]);
      seen[member] = true;
      if (member == rank) own = {members, position};
      ++position;
    }
  }
  return own;
}

}  // namespace meshfuse
