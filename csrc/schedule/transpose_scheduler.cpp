// A block moves one square tile. Accesses that run along the frame's innermost roots go straight to
// global memory; those that run across them go through shared memory, in stages with the loops swapped.
#include <fmt/core.h>

#include <algorithm>

#include "schedule/schedulers.h"
#include "symbolic/linearize.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kMinTiledExtent = 8;
constexpr int64_t kTileThreads = 128;
constexpr int64_t kMaxTileBytes = 48 * int64_t{1024};
constexpr int64_t kTileVectorBytes = kMaxSharedVectorBytes;

bool has_unit_stride(const dataflow::Access& access, const layout::Axis& root) {
  return substitute(access.offset, {{root.index, root.index + 1}}) - access.offset == 1;
}

/// A `d` for which `e` holds `axis / d` or `axis % d`, and which divides the axis.
std::optional<Expr> hidden_factor(const Expr& e, const layout::Axis& axis) {
  for (const Expr& part : parts_of(e)) {
    if (part.kind() != Expr::Kind::Div && part.kind() != Expr::Kind::Mod) continue;
    const Expr& d = part.operands()[1];
    if (part.operands()[0] == axis.index && d.is_uniform() && axis.extent % d == 0 && axis.extent != d)
      return d;
  }
  return std::nullopt;
}

/// Splits the roots again where a reshape has merged dims that some access keeps apart, and rewrites
/// the accesses over the resulting axes.
std::vector<layout::AxisId> expose_dims(layout::Domain& domain, std::vector<layout::AxisId> axes,
                                        std::vector<dataflow::Access>& accesses) {
  for (size_t i = 0; i < axes.size();) {
    std::optional<Expr> factor;
    for (const dataflow::Access& access : accesses)
      factor = factor ? factor : hidden_factor(access.offset, domain[axes[i]]);
    if (!factor) {
      ++i;
      continue;
    }
    const layout::SplitAxes parts = domain.split(axes[i], *factor, true);
    const Substitution in_parts{
        {domain[axes[i]].index, domain[parts.outer].index * *factor + domain[parts.inner].index}};
    for (dataflow::Access& access : accesses) {
      access.offset = recombine(substitute(access.offset, in_parts));
      access.mask = substitute(access.mask, in_parts);
    }
    axes[i] = parts.inner;
    axes.insert(axes.begin() + static_cast<std::ptrdiff_t>(i), parts.outer);
  }
  return axes;
}

/// One way of running over a tile: `inner` along memory, in vectors of `lanes`.
struct Direction {
  layout::AxisId outer, inner;
  int64_t lanes;

  std::vector<layout::AxisId> loops(layout::Domain& domain, layout::AxisId block, int64_t threads) const {
    const layout::SplitAxes vectors = domain.split(inner, lanes);
    const layout::SplitAxes work = domain.split(domain.merge(outer, vectors.outer), threads);
    return {block, domain.parallelize(work.inner, ParallelType::TIDx),
            domain.parallelize(work.outer, ParallelType::Unroll),
            domain.parallelize(vectors.inner, ParallelType::Vectorize)};
  }

  /// Lanes that no access can move together would only keep neighbouring threads apart.
  void narrow_to_achieved(const SchedulingContext& context, layout::Domain domain, layout::AxisId block) {
    const std::vector<layout::AxisId> nest = loops(domain, block, 1);
    const layout::LoopIndexing indexing = domain.index(nest);
    int achieved = 1;
    for (const dataflow::Access& access : context.problem.accesses) {
      const vectorize::LaneAccess projected =
          vectorize::project_access(context.problem, access, indexing, domain[nest.back()].index);
      achieved = std::max(achieved,
                          vectorize::widest_safe(projected, context.target.max_vector_bytes, context.guards));
    }
    lanes = achieved;
  }
};

/// Rows of a tile run `across`. Each is rotated by one piece for every vector that it is down, so the
/// threads that walk down a column meet different banks.
Expr swizzled(const layout::Domain& domain, const Direction& along, const Direction& across, DType dtype) {
  const int64_t side = domain[along.inner].extent.value();
  const int64_t bank_word = std::max(4 / size_of(dtype), 1);
  const int64_t piece =
      std::max(std::min({along.lanes, across.lanes, kTileVectorBytes / size_of(dtype)}), bank_word);
  const Expr& row = domain[along.inner].index;
  const Expr& column = domain[across.inner].index;
  return row * side + (column / piece + row / along.lanes) % (side / piece) * piece + column % piece;
}

}  // namespace

Proposal schedule_transpose(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  if (!problem.reductions.empty() || problem.reference->role == dataflow::Member::Role::Scatter)
    return Declined{"it reduces or scatters"};
  KernelSchedule schedule{.domain = problem.domain};
  layout::Domain& domain = schedule.domain;
  std::vector<dataflow::Access> accesses = problem.accesses;
  const std::vector<layout::AxisId> dims = expose_dims(domain, problem.roots(false), accesses);
  const std::vector<std::vector<layout::AxisId>> runs =
      vectorize::coalesce_axes(problem, domain, dims, accesses);
  std::vector<dataflow::Access> crossing;
  size_t across = 0;
  for (size_t run = 0; run + 1 < runs.size(); ++run) {
    std::vector<dataflow::Access> found = accesses;
    std::erase_if(found, [&](const dataflow::Access& access) {
      const layout::Axis& innermost = domain[runs.back().back()];
      return !has_unit_stride(access, domain[runs[run].back()]) ||
             !depends_on(access.offset, innermost.index) || has_unit_stride(access, innermost) ||
             !problem.flow.bounded_in(access.offset + access.mask).empty();
    });
    if (found.size() <= crossing.size()) continue;
    crossing = std::move(found);
    across = run;
  }
  if (crossing.empty()) return Declined{"no access runs across the innermost loop"};
  std::vector<layout::AxisId> axes(runs.size());
  std::ranges::transform(runs, axes.begin(),
                         [&](const std::vector<layout::AxisId>& run) { return domain.merge(run); });
  if (!context.guards.holds(
          le(kMinTiledExtent, min(domain[axes.back()].extent, domain[axes[across]].extent)))) {
    return Declined{fmt::format("a side of the tile would have under {} elements", kMinTiledExtent)};
  }
  // Eight 16-byte vectors are 128 contiguous bytes, on both sides.
  const auto sizes =
      std::ranges::minmax(accesses, {}, [](const dataflow::Access& access) { return size_of(access.dtype); });
  const int64_t lanes = std::min(kTileVectorBytes / size_of(sizes.min.dtype),
                                 std::max<int64_t>(8, kTileVectorBytes / size_of(sizes.max.dtype)));
  const int64_t side = 8 * lanes;
  const layout::SplitAxes along_tiles = domain.split(axes.back(), side);
  const layout::SplitAxes across_tiles = domain.split(axes[across], side);
  axes.back() = along_tiles.outer;
  axes[across] = across_tiles.outer;
  const layout::AxisId block = domain.parallelize(domain.merge(axes), ParallelType::BIDx);
  Direction lengthwise{across_tiles.inner, along_tiles.inner, lanes};
  Direction crosswise{along_tiles.inner, across_tiles.inner, lanes};
  lengthwise.narrow_to_achieved(context, domain, block);
  crosswise.narrow_to_achieved(context, domain, block);
  const int64_t vectors = side * side / lanes;
  const int64_t threads = std::clamp<int64_t>(
      context.varied_threads(std::clamp(kTileThreads, vectors / 4, vectors / 2)), kWarpSize, vectors);

  Stage reading{.purpose = "read across the tile", .loops = crosswise.loops(domain, block, threads)};
  Stage computing{.purpose = "work along the tile",
                  .loops = lengthwise.loops(domain, block, threads),
                  .stores = problem.all_stores()};
  Stage writing{.purpose = "write across the tile", .loops = reading.loops};
  int64_t bytes = 0;
  for (const dataflow::Access& access : crossing) {
    bytes += side * side * size_of(access.dtype);
    if (bytes > kMaxTileBytes) break;
    const dataflow::ValueId value = access.is_store ? problem.stores[access.store].value : access.load;
    const int staging = schedule.add_staging(
        {value, MemorySpace::Shared, swizzled(domain, lengthwise, crosswise, access.dtype), side * side});
    (access.is_store ? computing : reading).fills.push_back(staging);
    (access.is_store ? writing : computing).uses.push_back(staging);
    if (!access.is_store) continue;
    std::erase(computing.stores, access.store);
    writing.stores.push_back(access.store);
  }
  if (!reading.fills.empty()) schedule.stages.push_back(std::move(reading));
  schedule.stages.push_back(std::move(computing));
  if (!writing.stores.empty()) schedule.stages.push_back(std::move(writing));
  schedule.notes.push_back(
      fmt::format("{} swizzled tiles of {} x {}, {} threads, vectors of {} along and {} across",
                  schedule.stagings.size(), side, side, threads, lengthwise.lanes, crosswise.lanes));
  return schedule;
}

}  // namespace meshfuse::schedule
