#include "support/arena.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <queue>
#include <set>

#include "support/check.h"

namespace meshfuse {
namespace {

using std::int64_t;

// Placing the largest block first packs tightly but is quadratic, so it stops at this many.
constexpr size_t kMostBlocksBySize = 256;

int64_t end_of_block(int64_t offset, int64_t bytes) {
  int64_t end = 0;
  if (__builtin_add_overflow(offset, bytes, &end))
    fail("the memory that the program needs overflows 64 bits");
  return end;
}

int64_t aligned_up(int64_t offset, int64_t alignment) {
  return end_of_block(offset, alignment - 1) / alignment * alignment;
}

template <typename Key>
std::vector<size_t> nonempty_blocks_by(std::span<const ArenaBlock> blocks, Key key) {
  std::vector<size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t i) { return blocks[i].bytes == 0; });
  std::ranges::sort(order, {}, [&](size_t i) { return std::pair(key(blocks[i]), i); });
  return order;
}

/// Each block takes the lowest offset that is clear of the larger blocks live with it.
ArenaLayout pack_largest_first(std::span<const ArenaBlock> blocks) {
  ArenaLayout layout{.offsets = std::vector<int64_t>(blocks.size())};
  std::vector<size_t> placed;  // by offset
  for (const size_t i : nonempty_blocks_by(blocks, [](const ArenaBlock& b) { return -b.bytes; })) {
    const ArenaBlock& block = blocks[i];
    int64_t offset = 0;
    for (const size_t j : placed) {
      if (blocks[j].last_use < block.first_use || block.last_use < blocks[j].first_use) continue;
      if (end_of_block(offset, block.bytes) <= layout.offsets[j]) break;
      offset = std::max(offset, aligned_up(layout.offsets[j] + blocks[j].bytes, block.alignment));
    }
    layout.offsets[i] = offset;
    layout.bytes = std::max(layout.bytes, end_of_block(offset, block.bytes));
    placed.insert(std::ranges::upper_bound(placed, offset, {}, [&](size_t j) { return layout.offsets[j]; }),
                  i);
  }
  return layout;
}

/// A best-fit allocator over a range that grows at its top.
class FreeList {
 public:
  int64_t take(int64_t bytes, int64_t alignment) {
    // The tightest hole may be misaligned; one that is `alignment - 1` longer always serves.
    for (const int64_t wanted : {bytes, end_of_block(bytes, alignment - 1)}) {
      const auto hole = by_length_.lower_bound({wanted, 0});
      if (hole == by_length_.end()) break;
      const int64_t start = hole->second, end = start + hole->first, offset = aligned_up(start, alignment);
      if (offset + bytes > end) continue;
      remove(start, end);
      add(start, offset);
      add(offset + bytes, end);
      return offset;
    }
    const int64_t offset = aligned_up(top_, alignment);
    add(top_, offset);
    top_ = end_of_block(offset, bytes);
    return offset;
  }

  void release(int64_t start, int64_t end) {
    if (const auto next = ends_.find(end); next != ends_.end()) {
      end = next->second;
      remove(next->first, end);
    }
    if (const auto after = ends_.lower_bound(start); after != ends_.begin()) {
      if (const auto previous = std::prev(after); previous->second == start) {
        start = previous->first;
        remove(start, previous->second);
      }
    }
    if (end == top_) {
      top_ = start;
    } else {
      add(start, end);
    }
  }

 private:
  void add(int64_t start, int64_t end) {
    if (start == end) return;
    ends_[start] = end;
    by_length_.insert({end - start, start});
  }
  void remove(int64_t start, int64_t end) {
    ends_.erase(start);
    by_length_.erase({end - start, start});
  }

  std::map<int64_t, int64_t> ends_;  // of holes, by start
  std::set<std::pair<int64_t, int64_t>> by_length_;
  int64_t top_ = 0;
};

ArenaLayout pack_in_time_order(std::span<const ArenaBlock> blocks) {
  ArenaLayout layout{.offsets = std::vector<int64_t>(blocks.size())};
  FreeList memory;
  using Death = std::pair<int, size_t>;
  std::priority_queue<Death, std::vector<Death>, std::greater<>> live;
  for (const size_t i : nonempty_blocks_by(blocks, [](const ArenaBlock& b) { return b.first_use; })) {
    for (; !live.empty() && live.top().first < blocks[i].first_use; live.pop()) {
      const size_t dead = live.top().second;
      memory.release(layout.offsets[dead], layout.offsets[dead] + blocks[dead].bytes);
    }
    layout.offsets[i] = memory.take(blocks[i].bytes, blocks[i].alignment);
    layout.bytes = std::max(layout.bytes, layout.offsets[i] + blocks[i].bytes);
    live.emplace(blocks[i].last_use, i);
  }
  return layout;
}

}  // namespace

ArenaLayout pack_by_liveness(std::span<const ArenaBlock> blocks) {
  return blocks.size() <= kMostBlocksBySize ? pack_largest_first(blocks) : pack_in_time_order(blocks);
}

}  // namespace meshfuse
