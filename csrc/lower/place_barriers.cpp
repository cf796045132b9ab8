#include <algorithm>

#include "lower/passes.h"

namespace meshfuse::lower {
namespace {

/// The bytes of the arena that some thread may touch through one pointer.
struct Footprint {
  BufferRef buffer;
  Interval bytes;
  bool writes;
};
using Footprints = std::vector<Footprint>;

class BarrierPlacer {
 public:
  explicit BarrierPlacer(const Kernel& kernel) : buffers_(kernel.buffers) {}

  /// `pending` is what was touched since the last barrier, before and after.
  void place(Block& block, Footprints& pending) const {
    for (size_t i = 0; i < block.size(); ++i) {
      if (block[i].as<Barrier>() != nullptr) pending.clear();
      const Footprints touched = footprints(block[i]);
      // All threads go round a rolled loop together, so a barrier may stand inside it; the second
      // visit finds what one iteration leaves for the next.
      auto* loop = block[i].as<Loop>();
      if (loop != nullptr && !loop->unrolled && race(touched, touched)) {
        const Footprints if_skipped = pending;
        place(loop->body, pending);
        place(loop->body, pending);
        pending.insert(pending.end(), if_skipped.begin(), if_skipped.end());
        continue;
      }
      if (race(pending, touched)) {
        block.insert(block.begin() + static_cast<std::ptrdiff_t>(i++), Statement{Barrier{}});
        pending.clear();
      }
      pending.insert(pending.end(), touched.begin(), touched.end());
    }
  }

 private:
  Footprints footprints(const Statement& root) const {
    Footprints found;
    walk(root, [&](const Statement& statement) {
      for (const AccessPointer* pointer : statement.pointers()) {
        const Buffer& buffer = buffers_[pointer->buffer()];
        if (buffer.space != schedule::MemorySpace::Shared) continue;
        const LinearRange range = pointer->range(buffers_);
        const int64_t first = std::max(range.start.range().min, buffer.element_offset.value());
        const int64_t end = std::min((range.start + range.span).range().max,
                                     (buffer.element_offset + product(buffer.shape)).value());
        found.push_back({pointer->buffer(),
                         {first * size_of(buffer.dtype), end * size_of(buffer.dtype) - 1},
                         writes(pointer->mask())});
      }
    });
    return found;
  }

  bool race(const Footprints& earlier, const Footprints& later) const {
    return std::ranges::any_of(earlier, [&](const Footprint& a) {
      return std::ranges::any_of(later, [&](const Footprint& b) {
        // One buffer has one writer for each element, so its writes only race with its reads.
        const bool harmless = a.buffer == b.buffer && (buffers_[a.buffer].per_thread || a.writes == b.writes);
        return !harmless && (a.writes || b.writes) && a.bytes.min <= b.bytes.max &&
               b.bytes.min <= a.bytes.max;
      });
    });
  }

  const std::vector<Buffer>& buffers_;
};

}  // namespace

Kernel place_barriers(Kernel kernel) {
  Footprints pending;
  BarrierPlacer(kernel).place(kernel.body, pending);
  return kernel;
}

}  // namespace meshfuse::lower
