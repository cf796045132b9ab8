#include "layout/tiled_layout.h"

#include <algorithm>
#include <numeric>

#include "layout/memory_order.h"

namespace meshfuse::layout {
namespace {

/// The closed form for two cyclic cuts has a term for each round that the slower makes before they repeat.
constexpr int64_t kMaxPeriodicTerms = 16;

Expr period_of(const Mesh* mesh, const Cut& cut) { return cut.cyclic_block() * mesh->axes[cut.axis].size; }

/// How many indices below `end` the first `parts` parts of a cyclic cut hold.
Expr count_in_first_parts(const Expr& end, const Mesh* mesh, const Cut& cut, const Expr& parts) {
  const Expr period = period_of(mesh, cut);
  const Expr width = cut.cyclic_block() * parts;
  return end / period * width + min(end % period, width);
}

/// The part at `coordinate` as a cell of the range [0, end).
Cell cell_of_range(Expr end, Expr extent, const Mesh* mesh, const Cuts& cuts,
                   std::span<const Expr> coordinate) {
  Expr before = 0;
  for (const Cut& cut : cuts) {
    const LocalDim part(extent, mesh, {&cut, 1}, coordinate);
    before = before + (cut.cyclic_block() == 0 ? min(end, part.to_global(0))
                                               : count_in_first_parts(end, mesh, cut, coordinate[cut.axis]));
    end = part.count_below(end);
    extent = part.extent();
  }
  return {before, end};
}

}  // namespace

std::optional<DimTiling::Form> DimTiling::form_of(const Sharding& own, const Sharding& other, size_t dim) {
  const Cuts mine = effective_cuts(own, dim);
  const Cuts theirs = effective_cuts(other, dim);
  const bool one_mesh = own.mesh == other.mesh;
  if (theirs.empty() || (one_mesh && refines(mine, theirs))) return Form::Single;
  if (!has_window(theirs) && (mine.empty() || (one_mesh && refines(theirs, mine)))) return Form::Nested;
  if (gives_intervals(theirs)) return Form::OtherIntervals;
  if (gives_intervals(mine)) return Form::OwnInterval;
  if (mine.size() > 1 || theirs.size() > 1) return std::nullopt;
  const auto a = period_of(own.mesh.get(), mine.front()).constant();
  const auto b = period_of(other.mesh.get(), theirs.front()).constant();
  if (a && b && std::min(*a, *b) / std::gcd(*a, *b) <= kMaxPeriodicTerms) return Form::Periodic;
  return std::nullopt;
}

bool DimTiling::exists(const Sharding& own, const Sharding& other, size_t dim) {
  return form_of(own, other, dim).has_value();
}

DimTiling::DimTiling(LocalDim held, const Expr& global_extent, const Sharding& own, const Sharding& other,
                     size_t dim)
    : form_(form_of(own, other, dim).value_or(Form::Single)),
      held_(std::move(held)),
      extent_(global_extent),
      own_mesh_(own.mesh.get()),
      other_mesh_(other.mesh.get()),
      own_(effective_cuts(own, dim)),
      other_(effective_cuts(other, dim)) {
  if (form_ == Form::Nested) other_.erase(other_.begin(), other_.begin() + std::ssize(own_));
  // A range that starts where a round of the other's cyclic cut does is cut as if it started at 0.
  if (form_ == Form::OwnInterval && other_.size() == 1 &&
      held_.to_global(0) % period_of(other_mesh_, other_.front()) == 0) {
    form_ = Form::Nested;
  }
  if (form_ == Form::Nested) extent_ = held_.extent();
}

Expr DimTiling::periodic_count(const Expr& end, const Expr& parts) const {
  const int64_t own_period = period_of(own_mesh_, own_.front()).value();
  const int64_t other_period = period_of(other_mesh_, other_.front()).value();
  const int64_t period = std::lcm(own_period, other_period);
  // The cut with the longer period gives a few ranges, in which the other one counts.
  const bool own_ranges = own_period >= other_period;
  const auto count = [&](const Expr& x) {
    return own_ranges ? count_in_first_parts(x, other_mesh_, other_.front(), parts) : held_.count_below(x);
  };
  const Expr first = own_ranges ? held_.to_global(0) : 0;
  const Expr width = own_ranges ? own_.front().cyclic_block() : other_.front().cyclic_block() * parts;
  const auto within_period = [&](const Expr& x) {
    Expr total = 0;
    for (int64_t round = 0; round < period; round += std::max(own_period, other_period)) {
      total = total + count(min(x, first + round + width)) - count(min(x, first + round));
    }
    return total;
  };
  return end / period * within_period(period) + within_period(end % period);
}

Cell DimTiling::cell_up_to(const Expr& end, std::span<const Expr> coordinate) const {
  if (form_ == Form::Periodic) {
    const Expr& part = coordinate[other_.front().axis];
    const Expr before = periodic_count(end, part);
    return {before, periodic_count(end, part + 1) - before};
  }
  Cell cell = cell_of_range(end, extent_, other_mesh_, other_, coordinate);
  if (form_ == Form::Nested) return cell;
  const Cell skipped = cell_of_range(held_.to_global(0), extent_, other_mesh_, other_, coordinate);
  return {cell.before - skipped.before, cell.extent - skipped.extent};
}

Cell DimTiling::cell(std::span<const Expr> other_coordinate) const {
  if (form_ == Form::Single) return {0, held_.extent()};
  if (form_ == Form::OwnInterval) return cell_up_to(held_.to_global(0) + held_.extent(), other_coordinate);
  if (form_ != Form::OtherIntervals) return cell_up_to(extent_, other_coordinate);
  const LocalDim part(extent_, other_mesh_, other_, other_coordinate);
  const Expr start = part.to_global(0);
  const Expr before = held_.count_below(start);
  return {before, held_.count_below(start + part.extent()) - before};
}

/// The extent of every cell that is not empty, where they are known to have just one.
std::optional<Expr> DimTiling::even_extent() const {
  if (form_ == Form::OwnInterval) return std::nullopt;
  if (cuts_evenly(extent_, other_mesh_, other_) != 1) return std::nullopt;
  Expr part = extent_ / part_count(other_mesh_, other_);
  if (form_ == Form::Nested) return part;
  if (cuts_evenly(extent_, own_mesh_, own_) != 1) return std::nullopt;
  if (gives_intervals(own_)) {
    if (part % held_.extent() == 0) return held_.extent();
    if (held_.extent() % part == 0) return part;
  } else if (own_.size() == 1 && cuts_evenly(part, own_mesh_, own_) == 1) {
    return part / part_count(own_mesh_, own_);
  }
  return std::nullopt;
}

/// Works in grains that both blocks are made of, so that a vector within a grain is seen to stay whole.
std::pair<Cell, Expr> DimTiling::locate_periodic(const Expr& global) const {
  int64_t grain = std::gcd(own_.front().cyclic_block().value(), other_.front().cyclic_block().value());
  while (extent_ % grain != 0) grain = grain % 2 == 0 ? grain / 2 : 1;
  const auto in_grains = [&](const Expr& count) { return count / grain * grain; };
  const std::vector<Expr> coordinate = coordinate_holding(in_grains(global), extent_, other_mesh_, other_);
  const Cell found = cell(coordinate);
  return {{in_grains(found.before), in_grains(found.extent)},
          in_grains(cell_up_to(in_grains(global), coordinate).extent) + global % grain};
}

// Say this device holds indices 5 to 9 of 10, and the other sharding cuts them into chunks of 4:
//
//   global index      5  6  7 | 8  9
//   other's part      1  1  1 | 2  2
//   cell              before 0, extent 3 | before 3, extent 2
//   position in it    0  1  2 | 0  1
//
// So 8 gives ({3, 2}, 0). In general: find the part that holds the index, and count what both hold below it.
// The other cases give the same answer in a form whose quotients the vectorization helper can see through.
std::pair<Cell, Expr> DimTiling::locate(const Expr& global) const {
  const Expr local = held_.to_local(global);
  if (form_ == Form::Single) return {{0, held_.extent()}, local};
  if (form_ == Form::Periodic) return locate_periodic(global);
  const std::optional<Expr> even = even_extent();
  const bool intervals = gives_intervals(other_);
  if (even && *even == held_.extent()) return {{0, *even}, local};
  if (even && intervals) return {{local / *even * *even, *even}, local % *even};

  const Expr index = form_ == Form::Nested ? local : global;
  const std::vector<Expr> coordinate = coordinate_holding(index, extent_, other_mesh_, other_);
  if (form_ != Form::Nested) {
    const Cell found = cell(coordinate);
    return {found, intervals ? local - found.before : cell_up_to(global, coordinate).extent};
  }
  const LocalDim part(extent_, other_mesh_, other_, coordinate);
  const Expr position = part.to_local(local);
  if (intervals && other_.size() == 1) {
    // With sizes as factors, not under a min, guards on their divisibility can vectorize the access.
    const Expr chunk = ceil_div(extent_, part_count(other_mesh_, other_));
    const Expr is_short = le(extent_ / chunk, local / chunk);
    return {{local / chunk * chunk, chunk - is_short * (chunk - extent_ % chunk)}, position};
  }
  if (intervals) return {{part.to_global(0), part.extent()}, position};
  if (!even) return {cell(coordinate), position};
  Expr number = 0;
  for (const Cut& cut : other_) number = number * other_mesh_->axes[cut.axis].size + coordinate[cut.axis];
  return {{number * *even, *even}, position};
}

Expr tile_start(std::span<const Cell> cells, std::span<const Expr> piece_extents,
                std::span<const int> order) {
  Expr start = 0;
  Expr outer = 1;
  for (const int d : order) {
    start = start * piece_extents[d] + outer * cells[d].before;
    outer = outer * cells[d].extent;
  }
  return start;
}

Expr tiled_offset(const LocalLayout& layout, std::span<const Expr> global_coordinates) {
  const std::vector<int> order = explicit_order(layout.allocation.order, layout.dims.size());
  const Sharding& other = layout.allocation.tiled_by ? *layout.allocation.tiled_by : layout.sharding;
  std::vector<Cell> cells(order.size());
  Expr within = 0;
  for (const int d : order) {
    const DimTiling tiling(layout.dims[d], layout.global_shape[d], layout.sharding, other, d);
    const auto [cell, position] = tiling.locate(global_coordinates[d]);
    cells[d] = cell;
    within = within * cell.extent + position;
  }
  return tile_start(cells, layout.extents(), order) + within;
}

}  // namespace meshfuse::layout
