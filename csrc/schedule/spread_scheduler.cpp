// Each block takes a few rows and a part of their elements. It merges the states of those rows, leaves what
// its elements need of the results in shared memory, and then goes over the elements as a pointwise kernel
// would. All blocks that share a row merge its states in the same order, so they agree on every bit.
//
// BatchNorm over [802816, 64] with 132 states for each channel has 132 blocks of 512 threads:
//
//   merge      64 channels along x, 8 threads along y for the states of each
//   elements   the same threads as 8 vectors across and 64 down, over a 132nd of the pixels
#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "schedule/give_scopes.h"
#include "schedule/row_launch.h"
#include "schedule/schedulers.h"
#include "schedule/scopes.h"
#include "support/integers.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

using layout::AxisId;

constexpr int64_t kSpreadThreads = 256;
/// Past this many bytes of states, a block takes twice the threads, and an SM only one block.
constexpr int64_t kManyStateBytes = 32 << 10;
constexpr int64_t kSpreadLoadBytesPerThread = 64;
constexpr int64_t kMaxVectorsAcross = 64;

/// How blocks and threads divide the frame.
struct SpreadTile {
  struct Sweep {
    AxisId threads;  ///< all of a block's, as one axis
    std::vector<AxisId> loops;
    bool is_edge = false;
  };
  AxisId row_blocks = 0, rows = 0;  ///< the rows of one block
  AxisId parts = 0;                 ///< the blocks that share those
  int64_t threads = kSpreadThreads, lanes = 1, unroll = 1;
  Expr slot;  ///< of a row's results in shared memory
  int64_t slots = 0;
  std::vector<Sweep> sweeps;
  /// What changes from round to round, if a thread's lanes have rows of their own.
  layout::RootSet depth = 0;
};

class SpreadScheduler {
 public:
  explicit SpreadScheduler(const SchedulingContext& context)
      : context_(context),
        problem_(context.problem),
        guards_(context.guards),
        schedule_{.domain = problem_.domain},
        domain_(schedule_.domain) {
    for (const dataflow::ValueId id : problem_.reductions)
      state_bytes_ += size_of(problem_.flow[id].dtype) * std::ssize(problem_.flow[id].operands);
    states_ = domain_[*problem_.states].extent.constant().value_or(0);
    if (states_ == 0) states_ = guards_.magnitude(domain_[*problem_.states].extent);
  }

  KernelSchedule run() && {
    const dataflow::Frame& frame = problem_.segment.frame;
    const bool has_long_runs =
        frame.reduces_innermost() && guards_.holds(le(kMinRunOfBlock, frame.runs.back().extent));
    const SpreadTile tile = has_long_runs ? tile_along_rows() : tile_across_rows();
    domain_.parallelize(tile.row_blocks, ParallelType::BIDx);
    domain_.parallelize(tile.parts, ParallelType::BIDy);
    // Threads along x read neighbouring states: those of neighbouring rows, or else of one row.
    const bool rows_along_x = !frame.reduces_innermost();
    const int64_t rows = domain_[tile.rows].extent.value();
    const int64_t mergers =
        std::min(tile.threads / power_of_two_above(rows), power_of_two_above((states_ + 1) / 2));
    add_merge_stage(tile, mergers, rows_along_x);
    const std::vector<int> results = add_result_stages(
        tile, {tile.row_blocks,
               domain_.parallelize(tile.rows, rows_along_x ? ParallelType::TIDx : ParallelType::TIDy)});
    for (const SpreadTile::Sweep& sweep : tile.sweeps) {
      const layout::SplitAxes threads =
          domain_.split(sweep.threads, rows_along_x ? tile.threads / mergers : mergers);
      Stage stage{.purpose = sweep.is_edge ? "elements outside whole vectors" : "whole vectors",
                  .loops = {tile.row_blocks, domain_.parallelize(threads.outer, ParallelType::TIDy),
                            domain_.parallelize(threads.inner, ParallelType::TIDx)},
                  .is_edge = sweep.is_edge,
                  .stores = problem_.stores_with_role({dataflow::Member::Role::Elements}),
                  .uses = results};
      stage.loops.insert(stage.loops.end(), sweep.loops.begin(), sweep.loops.end());
      if (tile.depth != 0) keep_invariants(tile.depth, stage);
      schedule_.stages.push_back(std::move(stage));
    }
    give_scopes(problem_, schedule_);
    schedule_.notes.push_back(
        fmt::format("{} rows a block, each merged by {} threads; {} blocks a row; {} threads, each with {} "
                    "vectors of {}{}",
                    rows, mergers, to_string(domain_[tile.parts].extent), tile.threads, tile.unroll,
                    tile.lanes, tile.sweeps.size() > 1 ? "; scalar edges" : ""));
    return std::move(schedule_);
  }

 private:
  int64_t bytes_merged_for(int64_t rows) const { return rows * states_ * state_bytes_; }

  int64_t choose_unroll(int64_t lanes) const {
    int64_t loaded = 0;
    for (const dataflow::Access& access : problem_.accesses) {
      if (!access.is_store && (problem_.roots_of(access.load) & problem_.reduced) != 0)
        loaded += lanes * size_of(access.dtype);
    }
    return context_.varied_unroll(
        std::clamp<int64_t>(kSpreadLoadBytesPerThread / std::max<int64_t>(loaded, 1), 1, 4));
  }

  /// How many blocks share a tile's rows, given how many rounds one block would take for them. Each should
  /// move far more than it merges, but together they must fill the GPU, in whole waves.
  int64_t choose_parts(const SpreadTile& tile, const Expr& rounds) const {
    const int64_t merged = bytes_merged_for(domain_[tile.rows].extent.value());
    const int64_t least_rounds = std::max<int64_t>(8 * merged / (tile.threads * tile.unroll * tile.lanes), 4);
    const Expr& row_blocks = domain_[tile.row_blocks].extent;
    const int64_t tiles =
        row_blocks.constant() ? row_blocks.value() : guards_.magnitude(row_blocks, 1, 1 << 16);
    const int64_t all_rounds = guards_.magnitude(rounds, 1, 1 << 20);
    const int64_t wave = (merged > kManyStateBytes ? 1 : 4) * int64_t{context_.target.multiprocessors};
    const int64_t blocks = std::max<int64_t>(tiles * all_rounds / least_rounds / wave, 1) * wave;
    const int64_t most = std::clamp<int64_t>(all_rounds / 2, 1, 32768);
    int64_t parts = std::clamp<int64_t>(blocks / tiles, 1, most);
    // 172 tiles on 132 SMs would leave most of them idle in the second wave, and 3 times as many leave few.
    const int64_t multiprocessors = context_.target.multiprocessors;
    const auto idle = [&] { return (multiprocessors - tiles * parts % multiprocessors) % multiprocessors; };
    while (parts < most && tiles * parts > multiprocessors && 6 * idle() > tiles * parts) ++parts;
    return parts;
  }

  /// For rows that run along memory.
  SpreadTile tile_along_rows() {
    const std::vector<AxisId> column_roots = problem_.roots(true);
    const AxisId columns = domain_.merge(column_roots);
    const vectorize::VectorProposal vectors = vectorize::propose_vectors(context_, column_roots, true);
    const bool has_edges =
        vectors.head != 0 || !guards_.holds(eq(domain_[columns].extent % vectors.lanes, 0));
    const layout::PeeledAxes peeled = domain_.peel(columns, vectors.head, vectors.lanes);
    const Expr count = domain_[peeled.vectors].extent;

    SpreadTile tile{.threads = std::min(context_.varied_threads(kSpreadThreads), 2 * kSpreadThreads),
                    .lanes = vectors.lanes,
                    .unroll = choose_unroll(vectors.lanes)};
    const int64_t along = guards_.magnitude(ceil_div(count, tile.unroll), 8, tile.threads);
    const layout::SplitAxes rows = domain_.split(domain_.merge(problem_.roots(false)), tile.threads / along);
    tile.row_blocks = rows.outer;
    tile.rows = rows.inner;
    tile.slot = domain_[rows.inner].index;
    tile.slots = tile.threads / along;

    const int64_t parts = choose_parts(tile, ceil_div(count, along * tile.unroll));
    const layout::SplitAxes shares = share_among_blocks(domain_, peeled.vectors, parts);
    tile.parts = shares.outer;
    const layout::SplitAxes rounds = domain_.split(shares.inner, along * tile.unroll);
    const layout::SplitAxes threads = domain_.split(rounds.inner, along);
    tile.sweeps.push_back(
        {domain_.merge(rows.inner, threads.inner),
         {tile.parts, rounds.outer, domain_.parallelize(threads.outer, ParallelType::Unroll),
          domain_.parallelize(peeled.lane, ParallelType::Vectorize)}});
    if (has_edges) {
      const layout::SplitAxes scalars = domain_.split(peeled.edge, along);
      tile.sweeps.push_back({domain_.merge(rows.inner, scalars.inner), {scalars.outer}, true});
    }
    return tile;
  }

  /// For rows that lie side by side in memory, each with one element or a short run of them. A *unit* is the
  /// fewest such rows that make whole vectors: with runs of 10 and 8 lanes, 4 rows make 5 vectors.
  SpreadTile tile_across_rows() {
    std::vector<AxisId> kept = problem_.roots(false), depth = problem_.roots(true);
    const std::vector<AxisId> run_roots = take_after(depth, kept.back());
    const std::vector<AxisId> beside = take_after(kept, depth.back());
    std::vector<AxisId> span = beside;
    span.insert(span.end(), run_roots.begin(), run_roots.end());
    const AxisId side_by_side = domain_.merge(beside), run = domain_.merge(run_roots);
    const int64_t length = guards_.value(domain_[run].extent);
    SpreadTile tile{.lanes = guards_.alignment(
                        domain_[side_by_side].extent * length,
                        std::min<int64_t>(vectorize::propose_vectors(context_, span, false).lanes, 8))};
    tile.unroll = choose_unroll(tile.lanes);
    const int64_t unit = tile.lanes / std::gcd(tile.lanes, length), unit_vectors = unit * length / tile.lanes;
    const layout::SplitAxes units = domain_.split(side_by_side, unit, true);

    int64_t count = guards_.magnitude(domain_[units.outer].extent, 1, kMaxVectorsAcross);
    const auto is_too_wide = [&] {
      if (count * unit_vectors > kMaxVectorsAcross || count * unit > kSpreadThreads) return true;
      return count * unit * length >= 2 * kMinRunOfBlock &&
             (bytes_merged_for(count * unit) > kManyStateBytes ||
              !guards_.holds(
                  le(3 * (-domain_[units.outer].extent % count), domain_[units.outer].extent / 2)));
    };
    while (count > 1 && is_too_wide()) count /= 2;
    const layout::SplitAxes tiles = domain_.split(units.outer, count);
    kept.push_back(tiles.outer);
    tile.row_blocks = domain_.merge(kept);
    tile.rows = domain_.merge(tiles.inner, units.inner);
    if (bytes_merged_for(count * unit) > kManyStateBytes) tile.threads *= 2;
    // A thread reads its rows four at a time. These lie in two planes, so that neighbouring threads use all
    // banks.
    const int64_t plane = rounded_up(4 * count, kWarpSize) + kWarpSize / 2;
    const Expr in_unit = domain_[units.inner].index, number = domain_[tiles.inner].index;
    tile.slot = unit == 8 ? in_unit / 4 * plane + number * 4 + in_unit % 4 : number * unit + in_unit;
    tile.slots = unit == 8 ? 2 * plane : count * unit;

    const AxisId unit_elements = domain_.merge(units.inner, run);
    const layout::SplitAxes vectors = domain_.split(unit_elements, tile.lanes, true);
    domain_.fix_extent(vectors.outer, unit_vectors);
    const AxisId across = domain_.merge(tiles.inner, vectors.outer), all_down = domain_.merge(depth);
    const int64_t down = tile.threads / (count * unit_vectors);
    const layout::SplitAxes shares = domain_.outer_split(
        all_down, choose_parts(tile, ceil_div(domain_[all_down].extent, down * tile.unroll)));
    tile.parts = shares.outer;
    tile.depth = domain_[all_down].roots;
    const layout::SplitAxes rounds = domain_.split(shares.inner, down * tile.unroll);
    const layout::SplitAxes threads = domain_.split(rounds.inner, down);
    tile.sweeps.push_back(
        {domain_.merge(threads.inner, across),
         {tile.parts, rounds.outer, domain_.parallelize(threads.outer, ParallelType::Unroll),
          domain_.parallelize(vectors.inner, ParallelType::Vectorize)}});
    return tile;
  }

  /// Removes and returns the roots that lie inside `root`.
  static std::vector<AxisId> take_after(std::vector<AxisId>& roots, AxisId root) {
    const auto first = std::ranges::upper_bound(roots, root);
    std::vector<AxisId> taken(first, roots.end());
    roots.erase(first, roots.end());
    return taken;
  }

  void add_merge_stage(const SpreadTile& tile, int64_t mergers, bool rows_along_x) {
    constexpr int64_t kStateBytesInFlight = 128;
    const layout::SplitAxes rows = domain_.split(tile.rows, tile.threads / mergers);
    const int64_t unroll =
        std::min(std::clamp<int64_t>(kStateBytesInFlight / state_bytes_, 1, 4), divided_up(states_, mergers));
    const layout::SplitAxes rounds = domain_.split(*problem_.states, mergers * unroll);
    const layout::SplitAxes threads = domain_.split(rounds.inner, mergers);
    schedule_.stages.push_back(
        {.purpose = "the states of this block's rows",
         .loops = {tile.row_blocks, tile.parts, rows.outer, rounds.outer,
                   domain_.parallelize(rows.inner, rows_along_x ? ParallelType::TIDx : ParallelType::TIDy),
                   domain_.parallelize(threads.inner, rows_along_x ? ParallelType::TIDy : ParallelType::TIDx),
                   domain_.parallelize(threads.outer, ParallelType::Unroll)},
         .reductions = problem_.reductions});
  }

  /// Returns the stagings that the elements use. Of the blocks that share a row, the first stores its
  /// results.
  std::vector<int> add_result_stages(const SpreadTile& tile, const std::vector<AxisId>& row_loops) {
    using Role = dataflow::Member::Role;
    std::vector<int> stagings;
    for (const dataflow::ValueId id : results_for_elements())
      stagings.push_back(schedule_.add_staging({id, MemorySpace::Shared, tile.slot, tile.slots}));
    Stage results{.purpose = "what the elements need of each row", .loops = row_loops, .fills = stagings};
    results.loops.push_back(tile.parts);
    schedule_.stages.push_back(std::move(results));
    if (std::vector<int> stores = problem_.stores_with_role({Role::Rows, Role::Merge}); !stores.empty())
      schedule_.stages.push_back(
          {.purpose = "results of each row", .loops = row_loops, .stores = std::move(stores)});
    return stagings;
  }

  /// The last values behind the elements that need a merge, and are still the same all along a row.
  std::vector<dataflow::ValueId> results_for_elements() const {
    using Kind = dataflow::Value::Kind;
    const dataflow::Dataflow& flow = problem_.flow;
    std::vector<bool> needs_merge(flow.size());
    for (dataflow::ValueId id = 0; id < flow.size(); ++id) {
      needs_merge[id] = flow[id].kind == Kind::Field ||
                        std::ranges::any_of(flow.inputs_of(id),
                                            [&](dataflow::ValueId input) { return needs_merge[input]; });
    }
    const auto is_result = [&](dataflow::ValueId id) {
      return needs_merge[id] && (flow[id].kind == Kind::Field || flow[id].kind == Kind::Compute) &&
             (problem_.roots_of(id) & problem_.reduced) == 0;
    };
    return last_behind_elements(is_result);
  }

  /// The values that `accepts` takes, and that the elements need other than through such a value.
  std::vector<dataflow::ValueId> last_behind_elements(
      const std::function<bool(dataflow::ValueId)>& accepts) const {
    std::vector<dataflow::ValueId> elements;
    for (const int store : problem_.stores_with_role({dataflow::Member::Role::Elements}))
      elements.push_back(problem_.stores[store].value);
    std::vector<dataflow::ValueId> found = problem_.flow.needed_by(elements, accepts);
    std::erase_if(found, [&](dataflow::ValueId id) { return !accepts(id); });
    return found;
  }

  /// Adds a stage that puts what is the same in all rounds of `sweep` into registers. A channel's statistics,
  /// weight and bias would otherwise take twice as many loads as its elements.
  void keep_invariants(layout::RootSet depth, Stage& sweep) {
    using Kind = dataflow::Value::Kind;
    constexpr size_t kMaxInvariants = 6;
    const std::vector<dataflow::ValueId> invariants = last_behind_elements([&](dataflow::ValueId id) {
      const Kind kind = problem_.flow[id].kind;
      return (kind == Kind::Load || kind == Kind::Compute || kind == Kind::Field) &&
             problem_.roots_of(id) != 0 && (problem_.roots_of(id) & depth) == 0;
    });
    if (invariants.size() > kMaxInvariants) return;
    Stage stage{.purpose = "what is the same in all rounds", .loops = sweep.loops, .uses = sweep.uses};
    std::erase_if(stage.loops, [&](AxisId loop) { return domain_[loop].parallel == ParallelType::Serial; });
    for (const dataflow::ValueId id : invariants) stage.fills.push_back(schedule_.add_staging({id}));
    std::erase_if(sweep.uses, [&](int staging) {
      return std::ranges::count(invariants, schedule_.stagings[staging].value) > 0;
    });
    sweep.uses.insert(sweep.uses.end(), stage.fills.begin(), stage.fills.end());
    schedule_.stages.push_back(std::move(stage));
  }

  const SchedulingContext& context_;
  const dataflow::KernelProblem& problem_;
  Guards& guards_;
  KernelSchedule schedule_;
  layout::Domain& domain_;
  int64_t states_ = 0;       ///< of a row, rounded up if that is symbolic
  int64_t state_bytes_ = 0;  ///< of one state of every merge
};

}  // namespace

Proposal schedule_spread(const SchedulingContext& context) {
  if (!context.problem.states) return Declined{"it merges no states for its elements"};
  return SpreadScheduler(context).run();
}

}  // namespace meshfuse::schedule
