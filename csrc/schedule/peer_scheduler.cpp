// The graph has fixed which rows make a tile, and which block takes it in which turn. Within a tile,
// threadIdx.x runs along a row and threadIdx.y over the rows, in passes as the row scheduler has them. An
// exchange stands between two passes. For a norm over a sharded width, each turn is
//
//   pass 1: load the row and sum it     send the sum     exchange     merge the ranks' sums     pass 2: store

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "schedule/give_scopes.h"
#include "schedule/row_launch.h"
#include "schedule/schedulers.h"
#include "schedule/scopes.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kPeerBlockThreads = 512;
/// Such a row has a warp to itself, which covers its edges at once.
constexpr int64_t kShortestPeeledRow = 512;
/// Of one message, that a thread loads before it uses any.
constexpr int64_t kMostBytesInFlight = 256;

class PeerScheduler {
 public:
  explicit PeerScheduler(const SchedulingContext& context)
      : context_(context),
        problem_(context.problem),
        peers_(*problem_.segment.peers),
        guards_(context.guards),
        schedule_{.domain = problem_.domain},
        domain_(schedule_.domain) {}

  KernelSchedule run() && {
    const bool has_rows = !problem_.reductions.empty();
    const std::vector<layout::AxisId> column_roots = problem_.roots(has_rows);
    const layout::AxisId columns = domain_.merge(column_roots);
    const vectorize::VectorProposal vectors = choose_vectors(column_roots, domain_[columns].extent);
    const layout::SplitAxes cut = has_rows ? layout::SplitAxes{domain_.merge(problem_.roots(false)), columns}
                                           : domain_.split(columns, peers_.pitch);
    deal_out_rows(cut.outer);
    sweep_columns(cut.inner, vectors);
    schedule_.place = schedule_.row_in_tile * peers_.pitch + domain_[cut.inner].index;
    add_stages();
    give_scopes(problem_, schedule_);
    return std::move(schedule_);
  }

 private:
  /// A row that crosses must have its vectors at the same places on all ranks, so it is not peeled.
  bool may_peel(const Expr& length) const {
    return !problem_.sends_elements() && guards_.holds(le(kShortestPeeledRow, length));
  }

  vectorize::VectorProposal choose_vectors(std::span<const layout::AxisId> roots, const Expr& length) {
    const bool peels = may_peel(length);
    vectorize::VectorProposal vectors = vectorize::propose_vectors(context_, roots, peels);
    const dataflow::Frame& own = problem_.segment.frame;
    if (peels) return vectors;
    for (const Expr& extent : {length, problem_.reductions.empty() ? own.elements() : own.columns()})
      vectors.lanes = guards_.alignment(extent, std::min(vectors.lanes, peers_.pitch));
    return vectors;
  }

  void deal_out_rows(layout::AxisId rows) {
    const layout::SplitAxes tiles = domain_.split(rows, peers_.rows_per_tile);
    const Expr blocks = min(max(domain_[tiles.outer].extent, 1), peers_.max_blocks);
    const layout::SplitAxes turns = domain_.split(tiles.outer, blocks);
    over_rows_ = {turns.outer, domain_.parallelize(turns.inner, ParallelType::BIDx),
                  domain_.parallelize(tiles.inner, ParallelType::TIDy)};
    schedule_.row_in_tile = domain_[tiles.inner].index;
  }

  /// For a row in registers. A block is at least a warp, since it has a thread for each peer.
  RowLaunch launch_for_short_row(const Expr& vectors, int64_t lanes, int64_t min_threads) const {
    const int64_t rows = peers_.rows_per_tile;
    RowLaunch launch{.threads = guards_.magnitude(vectors, std::max(kWarpSize / rows, min_threads),
                                                  kPeerBlockThreads / rows)};
    const int64_t each = guards_.magnitude(ceil_div(vectors, launch.threads));
    int64_t vector_bytes = 1;
    for (const dataflow::Message& message : problem_.messages) {
      const auto loads = message.sends_for_peers ? std::ssize(message.parts) : message.planes;
      if (!message.of_rows)
        vector_bytes = std::max(vector_bytes, loads * lanes * size_of(problem_.graph[message.tensor].dtype));
    }
    for (launch.unroll = each; launch.unroll > 1 && launch.unroll * vector_bytes > kMostBytesInFlight;)
      launch.unroll /= 2;
    launch.rounds = each / launch.unroll;
    return launch;
  }

  void sweep_columns(layout::AxisId columns, const vectorize::VectorProposal& vectors) {
    const int64_t lanes = vectors.lanes;
    const bool has_edges = vectors.head != 0 || !guards_.holds(eq(domain_[columns].extent % lanes, 0));
    const layout::PeeledAxes peeled = domain_.peel(columns, vectors.head, lanes);
    const Expr count = domain_[peeled.vectors].extent;
    const bool is_short = problem_.sends_elements() || peers_.pitch <= kMaxRowInRegisters / 2;
    const int64_t min_threads = has_edges ? kWarpSize : 1;
    const RowLaunch launch = is_short ? launch_for_short_row(count, lanes, min_threads)
                                      : choose_row_launch(context_, {count, lanes, kWarpSize});

    const layout::SplitAxes rounds = domain_.split(peeled.vectors, launch.threads * launch.unroll);
    if (launch.rounds > 0) domain_.fix_extent(rounds.outer, launch.rounds);
    // A loop of one turn keeps unrolled rounds out of the loads that are in flight together.
    const layout::SplitAxes turns = domain_.split(rounds.outer, 1);
    if (launch.home == RowHome::Registers) domain_.parallelize(turns.outer, ParallelType::Unroll);
    const layout::SplitAxes threads = domain_.split(rounds.inner, launch.threads);
    Sweep& whole = sweeps_.emplace_back(Sweep{.loops = over_rows_, .home = launch.home});
    whole.loops.insert(whole.loops.end(),
                       {turns.outer, turns.inner, domain_.parallelize(threads.inner, ParallelType::TIDx),
                        domain_.parallelize(threads.outer, ParallelType::Unroll),
                        domain_.parallelize(peeled.lane, ParallelType::Vectorize)});
    if (launch.home == RowHome::Shared) {
      const int64_t kept = launch.rounds * launch.threads * launch.unroll;
      whole.shared_position =
          place_in_shared(problem_, domain_[peeled.vectors].index, kept, domain_[peeled.lane]);
      whole.shared_elements = kept * lanes;
    }
    if (has_edges) {
      const layout::SplitAxes scalars = domain_.split(peeled.edge, launch.threads);
      Sweep& edges = sweeps_.emplace_back(Sweep{.loops = over_rows_, .is_edge = true});
      edges.loops.insert(edges.loops.end(),
                         {scalars.outer, domain_.parallelize(scalars.inner, ParallelType::TIDx)});
    }
    schedule_.notes.push_back(fmt::format(
        "{} peers; up to {} blocks, with tiles of {} x {}; rows {}; {} threads a row, with vectors of {}{}",
        peers_.group.size(), peers_.max_blocks, peers_.rows_per_tile, peers_.pitch, name_of(launch.home),
        launch.threads, lanes, has_edges ? "; scalar edges" : ""));
  }

  /// A stage for one end of a message. Unless it is `own`, it goes over the tiles of the peers.
  Stage& add_stage_for(const dataflow::Message& message, std::string purpose, bool own) {
    Stage stage{.purpose = std::move(purpose), .loops = message.of_rows ? over_rows_ : sweeps_.front().loops};
    if (own) stage.bounds = message.of_rows ? problem_.row_bounds : problem_.element_bounds;
    return schedule_.stages.emplace_back(std::move(stage));
  }

  template <typename Action>
  void for_each_message(std::optional<int> exchange, const Action& action) {
    for (int number = 0; number < std::ssize(problem_.messages); ++number) {
      if (problem_.messages[number].exchange == exchange) action(number, problem_.messages[number]);
    }
  }

  void add_exchange(int exchange) {
    for_each_message(exchange, [&](int number, const dataflow::Message& message) {
      if (message.of_rows) add_stage_for(message, "send each row's result", true).sends = {number};
    });
    schedule_.stages.push_back({.purpose = "meet the peers", .loops = over_rows_, .exchanges = true});
    for_each_message(exchange, [&](int number, const dataflow::Message& message) {
      if (message.of_rows && message.arrival) {
        Stage& merge = add_stage_for(message, "merge the states of all ranks", true);
        merge.reductions = {*message.arrival};
        merge.in_all_threads = true;
      }
      std::vector<int> stores = problem_.stores_with_role({dataflow::Member::Role::Delivery});
      std::erase_if(stores, [&](int store) { return problem_.stores[store].message != number; });
      if (!stores.empty())
        add_stage_for(message, "store what the peers have sent", false).stores = std::move(stores);
    });
  }

  void add_stages() {
    add_row_stages(problem_, sweeps_, over_rows_, 0, schedule_);
    std::vector<Stage> of_passes = std::exchange(schedule_.stages, {});
    auto next = of_passes.begin();
    for (const RowPasses::Pass& pass : RowPasses::of(problem_, sweeps_.front().home).passes) {
      for_each_message(pass.exchange, [&](int number, const dataflow::Message& message) {
        if (message.sends_for_peers)
          add_stage_for(message, "send what the peers' tiles need", false).sends = {number};
      });
      for (const auto end = next + std::ssize(sweeps_); next != end; ++next) {
        next->bounds = problem_.element_bounds;
        if (!next->reductions.empty() || !next->stores.empty() || !next->sends.empty() ||
            !next->fills.empty())
          schedule_.stages.push_back(std::move(*next));
      }
      if (pass.exchange) add_exchange(*pass.exchange);
    }
    for (; next != of_passes.end(); ++next) {
      next->bounds = problem_.row_bounds;
      schedule_.stages.push_back(std::move(*next));
    }
    for (Stage& stage : schedule_.stages | std::views::drop(1)) stage.shared_loops = 1;
  }

  const SchedulingContext& context_;
  const dataflow::KernelProblem& problem_;
  const ir::PeerKernel& peers_;
  Guards& guards_;
  KernelSchedule schedule_;
  layout::Domain& domain_;
  std::vector<layout::AxisId> over_rows_;  ///< the turn, the block, and the row in the tile
  std::vector<Sweep> sweeps_;              ///< of a row's whole vectors, and of its edges if it has any
};

}  // namespace

Proposal schedule_among_peers(const SchedulingContext& context) {
  if (!context.problem.segment.peers) return Declined{"it talks to no peers"};
  return PeerScheduler(context).run();
}

}  // namespace meshfuse::schedule
