#include "support/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "meshfuse/error.h"

namespace meshfuse {
namespace {

TEST(Arena, OffsetsAreBytes) {
  const std::vector<ArenaBlock> blocks{{2048, 16, 0, 1}, {2048, 16, 1, 2}, {2048, 16, 2, 3}, {0, 16, 0, 3}};
  const ArenaLayout layout = pack_by_liveness(blocks);
  EXPECT_EQ(layout.offsets, (std::vector<std::int64_t>{0, 2048, 0, 0}));
  EXPECT_EQ(layout.bytes, 4096);
}

TEST(Arena, RefusesATotalPast64Bits) {
  const std::vector<ArenaBlock> blocks(3, {std::int64_t{1} << 62, 256, 0, 0});
  EXPECT_THROW(pack_by_liveness(blocks), Error);
}

TEST(Arena, LiveBlocksNeverOverlapAndLittleIsWasted) {
  std::mt19937 random(1);
  for (const int count : {5, 40, 256, 257, 1500}) {
    std::vector<ArenaBlock> blocks;
    std::vector<std::int64_t> live_bytes(count + 20);
    for (int i = 0; i < count; ++i) {
      const int first = static_cast<int>(random() % count), last = first + static_cast<int>(random() % 20);
      blocks.push_back({static_cast<int>(random() % 5000), 1 << random() % 9, first, last});
      for (int t = first; t <= last; ++t) live_bytes[t] += blocks.back().bytes;
    }
    const auto [offsets, bytes] = pack_by_liveness(blocks);
    EXPECT_LE(bytes, std::ranges::max(live_bytes) * 3 / 2);
    for (int i = 0; i < count; ++i) {
      const ArenaBlock& a = blocks[i];
      ASSERT_EQ(offsets[i] % a.alignment, 0);
      ASSERT_LE(offsets[i] + a.bytes, bytes);
      for (int j = 0; j < i; ++j) {
        const ArenaBlock& b = blocks[j];
        if (a.last_use < b.first_use || b.last_use < a.first_use) continue;
        ASSERT_TRUE(offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i]);
      }
    }
  }
}

}  // namespace
}  // namespace meshfuse
