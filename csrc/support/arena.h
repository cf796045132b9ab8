#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace meshfuse {

/// Memory that is needed from one point in time to another, both included.
struct ArenaBlock {
  std::int64_t bytes = 0;
  std::int64_t alignment = 1;
  int first_use = 0;
  int last_use = 0;
};

struct ArenaLayout {
  std::vector<std::int64_t> offsets;  ///< in bytes, by block
  std::int64_t bytes = 0;
};

/// Places the blocks so that no two that are live together share a byte, in O(n log n).
ArenaLayout pack_by_liveness(std::span<const ArenaBlock> blocks);

}  // namespace meshfuse
