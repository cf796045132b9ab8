#include "sharding/reshard/shared_runs.h"

#include "layout/tiled_layout.h"
#include "meshfuse/interrupt.h"

namespace meshfuse::sharding {
namespace {

/// Shared indices of one dim that are consecutive at both ends, as positions in the two tiles.
struct Segment {
  int64_t source, target, length;
};

/// One end's view of the indices of one dim that it shares with one peer.
struct SharedDim {
  layout::LocalDim held;
  bool tiled = false;
  layout::Cell stored;                ///< the cell that they are stored in: the whole dim unless it is tiled
  std::optional<Interval> positions;  ///< in that cell, where they are known to be consecutive
};

SharedDim shared_dim(const TransferEnd& own, const Coordinate& coordinate, const TransferEnd& other,
                     const Coordinate& peer, size_t d) {
  SharedDim dim{.held = own.held(d, coordinate), .tiled = own.tiled[d]};
  dim.stored = {0, dim.held.extent()};
  if (!layout::DimTiling::exists(own.sharding, other.sharding, d)) return dim;
  const layout::Cell cell =
      layout::DimTiling(dim.held, own.shape[d], own.sharding, other.sharding, d).cell(peer);
  const int64_t count = cell.extent.value();
  if (dim.tiled) dim.stored = cell;
  if (dim.tiled || count == 0 || cell.extent == dim.held.extent()) {
    dim.positions = {0, count - 1};
  } else if (layout::gives_intervals(other.sharding.dims[d])) {
    dim.positions = {cell.before.value(), cell.before.value() + count - 1};
  }
  return dim;
}

/// Adds a run, or lengthens the last one if it continues that at both ends.
void append_segment(std::vector<Segment>& segments, const Segment& next) {
  Segment* last = segments.empty() ? nullptr : &segments.back();
  if (last != nullptr && last->source + last->length == next.source &&
      last->target + last->length == next.target) {
    last->length += next.length;
  } else {
    segments.push_back(next);
  }
}

std::vector<Segment> segments_of(const SharedDim& source, const SharedDim& target) {
  if (source.positions && source.positions->max < source.positions->min) return {};
  if (source.positions && target.positions) {
    return {
        {source.positions->min, target.positions->min, source.positions->max - source.positions->min + 1}};
  }
  std::vector<Segment> segments;
  int64_t found = 0;
  for (Expr index = 0;;) {
    check_interrupt();
    const int64_t from = source.held.count_below(index).value();
    if (source.held.extent() == from) break;
    const Expr candidate = source.held.to_global(from);
    const int64_t to = target.held.count_below(candidate).value();
    if (target.held.extent() == to) break;
    index = target.held.to_global(to);
    if (index != candidate) continue;
    const int64_t length = min(source.held.consecutive_from(from), target.held.consecutive_from(to)).value();
    append_segment(segments, {source.tiled ? found : from, target.tiled ? found : to, length});
    found += length;
    index = index + length;
  }
  return segments;
}

}  // namespace

std::vector<SelfCopy> shared_runs(const TransferEnd& source, const Coordinate& sender,
                                  const TransferEnd& target, const Coordinate& receiver,
                                  int64_t element_size) {
  const size_t rank = source.shape.size();
  std::vector<layout::Cell> source_cells(rank), target_cells(rank);
  layout::Shape source_extents(rank), target_extents(rank);
  // Grows from the innermost dim outwards, in elements from the starts of the two tiles.
  std::vector<Segment> runs{{0, 0, 1}};
  int64_t source_stride = 1;
  int64_t target_stride = 1;
  for (size_t i = rank; i-- > 0;) {
    const int d = source.order[i];
    const SharedDim from = shared_dim(source, sender, target, receiver, d);
    const SharedDim to = shared_dim(target, receiver, source, sender, d);
    const bool dense = runs.size() == 1 && runs[0].length == source_stride && runs[0].length == target_stride;
    std::vector<Segment> outer;
    for (const Segment& segment : segments_of(from, to)) {
      const int64_t at_once = dense ? segment.length : 1;
      for (int64_t k = 0; k < segment.length; k += at_once) {
        check_interrupt();
        for (const Segment& run : runs) {
          append_segment(outer, {(segment.source + k) * source_stride + run.source,
                                 (segment.target + k) * target_stride + run.target, run.length * at_once});
        }
      }
    }
    if (outer.empty()) return {};
    runs = std::move(outer);
    source_cells[d] = from.stored;
    target_cells[d] = to.stored;
    source_extents[d] = from.held.extent();
    target_extents[d] = to.held.extent();
    source_stride *= from.stored.extent.value();
    target_stride *= to.stored.extent.value();
  }
  const int64_t source_start = layout::tile_start(source_cells, source_extents, source.order).value();
  const int64_t target_start = layout::tile_start(target_cells, target_extents, target.order).value();
  std::vector<SelfCopy> bytes;
  bytes.reserve(runs.size());
  for (const Segment& run : runs) {
    bytes.push_back({(source_start + run.source) * element_size, (target_start + run.target) * element_size,
                     run.length * element_size});
  }
  return bytes;
}

}  // namespace meshfuse::sharding
