// For accesses that go through memory in different orders, and for reductions beside them. A block moves one
// tile at a time: a box that is a long run of memory for each access. Every order has a walk of its own,
// which goes through the box in that order with full vectors, and values pass between the walks in shared
// memory. For planar images that are normalized and stored with their three channels last, the box is 3 x
// 1024 pixels:
//
//   work along the tile     in the order [channel, pixel]: load x, normalize it, put y in shared memory
//   write across the tile   in the order [pixel, channel]: take each vector of y from there, and store it
//
// The steps are: find the orders (access_orders.h), share the work among their walks (tile_work.h), choose
// the box (tile_box.h), make each walk's loops (tile_loops.h), and lay out shared memory (tile_layout.h).
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "schedule/give_scopes.h"
#include "schedule/schedulers.h"
#include "schedule/tile_layout.h"
#include "schedule/tile_loops.h"
#include "schedule/tile_work.h"
#include "support/integers.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

/// A symbolic dim up to this long is taken at its value, so that a box can hold it whole.
constexpr int64_t kLongestPinnedDim = 16;
/// What a tile should hold of the narrowest type, and may of the widest.
constexpr int64_t kTileBytes = 8 * int64_t{1024};
constexpr int64_t kTileBytesOfWidest = 16 * int64_t{1024};
/// With padding, this still fits the 48 KiB that every kernel may have.
constexpr int64_t kMaxStagedBytes = 32 * int64_t{1024};
/// A thread should take this much of the widest type, and load no more than twice that in all.
constexpr int64_t kTileBytesPerThread = 64;
constexpr int64_t kMaxTileThreads = 512;
/// Of a walk that only reduces. Each thread finishes its run's result for itself, so few should share a run.
constexpr int64_t kLanesWithoutAccesses = 16;

/// The sizes of the elements of some accesses.
struct ElementBytes {
  int all = 0, loaded = 0, widest = 1;

  ElementBytes(const dataflow::KernelProblem& problem, std::span<const int> accesses) {
    for (const int position : accesses) {
      const int bytes = size_of(problem.accesses[position].dtype);
      all += bytes;
      loaded += problem.accesses[position].is_store ? 0 : bytes;
      widest = std::max(widest, bytes);
    }
  }
};

/// The roots that some reduction reduces within a tile, or else across tiles.
layout::RootSet roots_reduced(const dataflow::KernelProblem& problem, bool across_tiles) {
  layout::RootSet roots = 0;
  for (const dataflow::ValueId id : problem.reductions)
    roots |= spans_tiles(problem, id) == across_tiles ? problem.flow[id].reduced : 0;
  return roots;
}

/// Puts first the order in which the arithmetic is done, with the accesses that cannot wait in shared memory.
/// It had best be one in which a vector shares its scale or bias, and then one that leaves the least to be
/// staged.
void choose_working_order(const SchedulingContext& context, const layout::Domain& domain,
                          AccessOrders& found) {
  const auto cost_of = [&](const AccessOrder& order) {
    const ElementBytes bytes(context.problem, order.accesses);
    const int innermost = order.dims.front();
    const int64_t run_bytes = context.guards.hint(domain[found.dims[innermost]].extent) * bytes.widest;
    const auto loads_by_lane = std::ranges::count_if(found.shared, [&](const AccessOrders::Shared& shared) {
      const int64_t stride = shared.strides[innermost];
      return stride != 0 && (stride != 1 || run_bytes % kMaxSharedVectorBytes != 0);
    });
    const bool feeds_reductions = !context.problem.reductions.empty() && bytes.loaded > 0;
    return std::tuple(!order.has_irregular, !feeds_reductions, loads_by_lane, -bytes.all);
  };
  std::iter_swap(found.orders.begin(), std::ranges::min_element(found.orders, {}, cost_of));
}

/// Leaves only the first order. That is slow, but needs no shared memory.
void give_up_other_orders(AccessOrders& found) {
  for (const AccessOrder& order : std::span(found.orders).subspan(1))
    std::ranges::copy(order.accesses, std::back_inserter(found.orders.front().accesses));
  found.orders.resize(1);
}

class Tiler {
 public:
  Tiler(const SchedulingContext& context, layout::Domain domain, AccessOrders found)
      : context_(context), problem_(context.problem), domain_(std::move(domain)), found_(std::move(found)) {
    choose_working_order(context, domain_, found_);
    describe_dims();
    work_ = plan_tile_work(problem_, domain_, found_, true);
    int64_t least_bytes = work_.shared_bytes_per_element(problem_);
    for (const TiledDim& dim : dims_) least_bytes *= dim.must_be_whole ? dim.extent : 1;
    // The other third is for padding, and for the states of reductions.
    if (3 * least_bytes > 2 * int64_t{context.target.max_shared_bytes}) {
      give_up_other_orders(found_);
      work_ = plan_tile_work(problem_, domain_, found_, false);
    }
  }

  /// A box that is a little worse for global memory is preferred if it is free of bank conflicts.
  KernelSchedule run() const {
    std::optional<KernelSchedule> first;
    for (const TileBox& box : choose_boxes()) {
      Attempt attempt = schedule_with(box);
      if (!attempt.has_conflicts) return std::move(attempt.schedule);
      if (!first) first = std::move(attempt.schedule);
    }
    return std::move(first).value();
  }

 private:
  struct Attempt {
    KernelSchedule schedule;
    bool has_conflicts = false;
  };

  void describe_dims() {
    const layout::RootSet within_tile = roots_reduced(problem_, false);
    for (int dim = 0; dim < std::ssize(found_.dims); ++dim) {
      const layout::Axis& axis = domain_[found_.dims[dim]];
      const bool is_inside_a_run = std::ranges::any_of(
          found_.orders, [&](const AccessOrder& order) { return order.dims.back() != dim; });
      const bool is_known = axis.extent.constant() ||
                            (is_inside_a_run && context_.guards.holds(le(axis.extent, kLongestPinnedDim)));
      dims_.push_back({context_.guards.hint(axis.extent), !is_known, (axis.roots & within_tile) != 0});
    }
  }

  int64_t elements_per_thread() const {
    int widest = 1, loaded = 0;
    for (const AccessOrder& order : found_.orders) {
      const ElementBytes bytes(problem_, order.accesses);
      widest = std::max(widest, bytes.widest);
      loaded += bytes.loaded;
    }
    return std::max<int64_t>(2 * kTileBytesPerThread / std::max(2 * widest, loaded), 2);
  }

  std::vector<TileBox> choose_boxes() const {
    std::vector<TiledTraffic> traffic;
    for (const AccessOrder& order : found_.orders) {
      const ElementBytes bytes(problem_, order.accesses);
      traffic.push_back({order.dims, order.strides, bytes.widest, bytes.all});
    }
    const auto [narrowest, widest] = std::ranges::minmax(traffic, {}, &TiledTraffic::element_bytes);
    const int64_t staged_bytes = std::max<int64_t>(work_.shared_bytes_per_element(problem_), 1);
    const int64_t most = std::min(kMaxStagedBytes / staged_bytes, kMaxTileThreads * elements_per_thread());
    const int64_t wanted =
        std::min({kTileBytes / narrowest.element_bytes, kTileBytesOfWidest / widest.element_bytes, most});
    return choose_tile_boxes(dims_, traffic, wanted, most);
  }

  Attempt schedule_with(const TileBox& box) const {
    Attempt attempt{{.domain = domain_}};
    KernelSchedule& schedule = attempt.schedule;
    TileLoops loops = cut_into_tiles(box, schedule);
    std::vector<TileWalk> walks;
    for (const TileWork::Walk& work : work_.walks)
      walks.push_back(walk_for(work, box, loops, schedule.domain));
    if (walks.size() == 2) {
      walks[0].take_whole_runs_of(walks[1], box);
      walks[1].take_whole_runs_of(walks[0], box);
    }
    const int64_t threads = choose_threads(box, walks);
    std::vector<int64_t> sides = box, lanes;
    for (TileWalk& walk : walks) {
      walk.spread(box, threads);
      lanes.push_back(walk.lanes);
    }
    attempt.has_conflicts = add_stagings(box, walks, loops, schedule);
    add_stages(walks, loops, schedule);
    give_scopes(problem_, schedule);
    std::erase(sides, 1);
    schedule.notes.push_back(fmt::format(
        "tiles of {}, {} in shared memory, {} threads, vectors of {}{}", fmt::join(sides, " x "),
        std::ranges::count(schedule.stagings, MemorySpace::Shared, &Staging::space), threads,
        fmt::join(lanes, " and "),
        problem_.block ? fmt::format("; states of {} blocks", to_string(problem_.block->extent())) : ""));
    return attempt;
  }

  TileLoops cut_into_tiles(const TileBox& box, KernelSchedule& schedule) const {
    const layout::RootSet across_tiles = roots_reduced(problem_, true);
    std::vector<bool> is_whole;
    std::vector<layout::AxisId> whole;
    for (size_t d = 0; d < dims_.size(); ++d) {
      // The loop over turns must have the roots that the states go over, even if there is one turn.
      const bool takes_turns = (domain_[found_.dims[d]].roots & across_tiles) != 0 && !dims_[d].must_be_whole;
      is_whole.push_back(!dims_[d].may_change && box[d] == dims_[d].extent && box[d] > 1 && !takes_turns);
      if (is_whole.back()) whole.push_back(found_.dims[d]);
    }
    schedule.domain.pin_extents(whole, context_.guards);
    TileLoops loops(found_.dims, box, std::move(is_whole));
    if (problem_.block)
      schedule.block = loops.take_turns(schedule.domain, across_tiles, problem_.block->extent());
    return loops;
  }

  TileWalk walk_for(const TileWork::Walk& work, const TileBox& box, const TileLoops& loops,
                    layout::Domain trial) const {
    std::vector<layout::RootSet> reduced;
    for (const dataflow::ValueId id : work.reductions) reduced.push_back(problem_.flow[id].reduced);
    TileWalk walk = loops.walk_in(trial, work.order, reduced);
    const int64_t run = walk.places_in(box, 0);
    if (work.accesses.empty()) {
      walk.lanes = std::gcd(run, kLanesWithoutAccesses);
      return walk;
    }
    walk.lanes = kMaxSharedVectorBytes / ElementBytes(problem_, work.accesses).widest;
    if (walk.bands.size() > 1) walk.lanes = std::gcd(run, walk.lanes);
    // Lanes that no access can move together would only keep neighbouring threads apart.
    const std::vector<layout::AxisId> nest = loops.stage_for(trial, walk).loops;
    const layout::LoopIndexing indexing = trial.index(nest);
    int achieved = 1;
    for (const int position : work.accesses) {
      const vectorize::LaneAccess lanes = vectorize::project_access(context_, problem_.accesses[position],
                                                                    indexing, trial[nest.back()].index);
      achieved = std::max(achieved,
                          vectorize::widest_safe(lanes, context_.target.max_vector_bytes, context_.guards));
    }
    walk.lanes = achieved;
    return walk;
  }

  /// Whole warps, near the number that is wanted, and few of them idle in any walk's last round.
  int64_t choose_threads(const TileBox& box, std::vector<TileWalk> walks) const {
    const int64_t unroll = context_.varied_unroll(elements_per_thread());
    const auto wanted = static_cast<double>(context_.varied_threads(divided_up(elements_in(box), unroll)));
    std::pair<double, int64_t> best(std::numeric_limits<double>::max(), kWarpSize);
    // Shuffles need a power of two.
    for (int64_t threads = kWarpSize; threads <= kMaxTileThreads;
         threads += problem_.reductions.empty() ? kWarpSize : threads) {
      double cost = std::abs(std::log2(static_cast<double>(threads) / wanted)) / 2;
      for (TileWalk& walk : walks) {
        walk.spread(box, threads);
        cost += walk.overshoot(box);
      }
      best = std::min(best, {cost, threads});
    }
    return best.second;
  }

  /// Returns whether any has bank conflicts.
  bool add_stagings(const TileBox& box, std::span<const TileWalk> walks, const TileLoops& loops,
                    KernelSchedule& schedule) const {
    std::map<std::pair<int, std::vector<int>>, TileLayout> layouts;  // by element size and walks
    for (const TileWork::Kept& kept : work_.kept) {
      if (kept.walks.size() == 1) {
        schedule.add_staging({.value = kept.value});
        continue;
      }
      const int element_bytes = size_of(problem_.flow[kept.value].dtype);
      const auto [known, is_new] = layouts.try_emplace({element_bytes, kept.walks});
      TileLayout& tile = known->second;
      if (is_new) {
        std::vector<TileWalk> chosen;
        for (const int walk : kept.walks) chosen.push_back(walks[walk]);
        if (chosen.size() == 2)
          chosen = {chosen[0].regrouped_for(chosen[1], box), chosen[1].regrouped_for(chosen[0], box)};
        tile = choose_tile_layout(box, chosen, element_bytes);
      }
      schedule.add_staging({.value = kept.value,
                            .space = MemorySpace::Shared,
                            .position = loops.position(schedule.domain, tile.strides),
                            .elements = tile.elements,
                            .swizzle = tile.swizzle});
    }
    return std::ranges::any_of(layouts, [](const auto& entry) { return entry.second.conflicts > 0; });
  }

  void add_stages(std::span<const TileWalk> walks, const TileLoops& loops, KernelSchedule& schedule) const {
    layout::Domain& domain = schedule.domain;
    std::vector<Stage> nests;
    for (const TileWalk& walk : walks) nests.push_back(loops.stage_for(domain, walk));
    for (const TileWork::Step& step : work_.steps) {
      Stage stage = step.stage;
      stage.loops = nests[step.walk].loops;
      stage.block_shape = nests[step.walk].block_shape;
      stage.has_place = nests[step.walk].has_place;
      stage.shared_loops = problem_.block && !step.states_of && !schedule.stages.empty() ? 1 : 0;
      const layout::RootSet reduced = step.states_of ? problem_.flow[*step.states_of].reduced : 0;
      std::erase_if(stage.loops, [&](layout::AxisId loop) {
        return (domain[loop].roots & reduced) != 0 && domain[loop].parallel != ParallelType::BIDy;
      });
      schedule.stages.push_back(std::move(stage));
    }
  }

  const SchedulingContext& context_;
  const dataflow::KernelProblem& problem_;
  layout::Domain domain_;  ///< as far as the dims
  AccessOrders found_;
  std::vector<TiledDim> dims_;
  TileWork work_;
};

}  // namespace

Proposal schedule_transpose(const SchedulingContext& context) {
  const dataflow::KernelProblem& problem = context.problem;
  if (problem.reference->role == dataflow::Member::Role::Scatter) return Declined{"it scatters"};
  if (!problem.reductions.empty() && !problem.segment.reduces_in_tiles)
    return Declined{"its reductions need no tiles"};
  if (context.target.max_tile_elements == 0) return Declined{"tiles are switched off"};
  layout::Domain domain = problem.domain;
  AccessOrders found = find_access_orders(problem, context.guards, domain);
  if (problem.reductions.empty()) {
    if (found.orders.size() < 2) return Declined{"one order of the loops gives every access long runs"};
    if (context.guards.holds(lt(problem.segment.frame.elements(), kFewestTiledElements)))
      return Declined{fmt::format("it has under {} elements", kFewestTiledElements)};
  }
  return Tiler(context, std::move(domain), std::move(found)).run();
}

}  // namespace meshfuse::schedule
