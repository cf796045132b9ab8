#include "peer/tiling.h"

#include <algorithm>
#include <set>

#include "cost/peer_kernel_time.h"
#include "dataflow/peer_messages.h"
#include "ir/op_info.h"
#include "schedule/scopes.h"
#include "support/integers.h"
#include "support/peer_layout.h"

namespace meshfuse::peer {
namespace {

using ir::TensorId;
using Place = ir::InPeerKernel::Role;

/// Short rows are stacked until a block of 512 threads has 16 elements in each.
constexpr int64_t kElementsOfStackedRows = 8192, kMostRowsInTile = 64;
/// A smaller tile would not give each thread of a few warps a whole vector.
constexpr int64_t kFewestElementsInTile = 1024;

class Tiler {
 public:
  Tiler(Draft& draft, const StoredGraph& stored, const Region& region, const Setting& setting, bool two_shots)
      : draft_(draft),
        graph_(draft.graph),
        stored_(stored),
        region_(region),
        setting_(setting),
        tiling_{.kernel = {.group = region.group, .max_blocks = setting.max_blocks}} {
    number_exchanges(two_shots);
  }

  std::optional<Tiling> run() && {
    if (!choose_tile()) return std::nullopt;
    const ir::PeerKernel& kernel = tiling_.kernel;
    const int64_t tiles = region_.has_rows() ? divided_up(nominal(region_.frame.rows()), kernel.rows_per_tile)
                                             : divided_up(nominal(region_.frame.elements()), kernel.pitch);
    const int64_t blocks = std::clamp<int64_t>(tiles, 1, kernel.max_blocks),
                  turns = divided_up(tiles, blocks);
    cost::PeerKernelLoad load{blocks, memory_bytes(), 0, exchanges_ * turns};
    for (const auto& [id, op] : tiling_.reshards) load.bytes_received += bytes_on_the_wire(id, turns);
    tiling_.kernel.predicted_seconds = cost::peer_kernel_seconds(setting_.links, load);
    tiling_.seconds_saved = seconds_with_library(load.memory_bytes) - tiling_.kernel.predicted_seconds;
    return std::move(tiling_);
  }

 private:
  /// On the fullest device. A symbolic count is taken for the next power of two, so that one plan serves
  /// many.
  int64_t nominal(const Expr& count) const {
    const Expr largest = region_.group.on_fullest_device(count);
    return largest.constant() ? largest.value() : setting_.guards.magnitude(largest);
  }

  /// The kernel may read a tensor of another mesh, if that leaves each device the elements that it needs.
  int64_t elements_of(TensorId id) const {
    const layout::LocalLayout piece = graph_[id].layout();
    return nominal(layout::PeerGroup{.mesh = piece.sharding.mesh}.on_fullest_device(piece.element_count()));
  }

  double bytes_of(TensorId id) const {
    return static_cast<double>(elements_of(id)) * size_of(graph_[id].dtype);
  }

  bool is_of_rows(TensorId id) const { return region_.members.at(id).role == Place::Rows; }

  /// Each reshard crosses as early as it can, so independent ones share an exchange.
  void number_exchanges(bool two_shots) {
    for (const auto& [id, member] : region_.members) {
      int& passed = exchanges_before_[id];
      for (const TensorId read : stored_.reads[id]) {
        if (region_.members.contains(read)) passed = std::max(passed, exchanges_before_.at(read));
      }
      auto* op = std::get_if<ir::PeerReshard>(&graph_[id].op);
      if (op == nullptr) continue;
      op->is_outgoing = member.is_outgoing;
      op->two_shots = two_shots && !member.is_outgoing && !is_of_rows(id) && keeps_its_cuts(graph_, id);
      op->exchange = passed;
      tiling_.reshards[id] = *op;
      passed += op->two_shots ? 2 : 1;
      exchanges_ = std::max(exchanges_, passed);
    }
  }

  bool fits_slabs() const {
    std::vector<int64_t> bytes(exchanges_);
    for (const auto& [id, op] : tiling_.reshards) {
      int exchange = op.exchange;
      for (const int64_t planes : dataflow::planes_of(graph_, id))
        bytes[exchange++] += tiling_.kernel.bytes_in_slab(planes, is_of_rows(id), graph_[id].dtype);
    }
    return std::ranges::all_of(bytes, [](int64_t taken) { return taken <= kSlabBytes; });
  }

  /// As large as leaves every block a tile, since each further turn waits for the peers again.
  bool choose_tile() {
    ir::PeerKernel& kernel = tiling_.kernel;
    const auto for_each_block = [&](const Expr& count) {
      return setting_.forced.turns ? 1 : power_of_two_above(divided_up(nominal(count), kernel.max_blocks));
    };
    if (!region_.has_rows()) {
      const int64_t all = std::max<int64_t>(power_of_two_above(nominal(region_.frame.elements())), kWarpSize);
      const int64_t fewest = setting_.forced.turns ? 2 * kWarpSize : kFewestElementsInTile;
      kernel.pitch = std::min(
          all, std::clamp(for_each_block(region_.frame.elements()), fewest, schedule::kMaxRowInRegisters));
      while (kernel.pitch > kWarpSize && !fits_slabs()) kernel.pitch /= 2;
      return fits_slabs();
    }
    kernel.pitch = power_of_two_above(nominal(region_.frame.columns()));
    const auto sends_elements = [&](const auto& reshard) { return !is_of_rows(reshard.first); };
    if (kernel.pitch > schedule::kMaxRowInRegisters && std::ranges::any_of(tiling_.reshards, sends_elements))
      return false;
    kernel.rows_per_tile =
        std::min(for_each_block(region_.frame.rows()),
                 std::clamp<int64_t>(kElementsOfStackedRows / kernel.pitch, 1, kMostRowsInTile));
    while (kernel.rows_per_tile > 1 && !fits_slabs()) kernel.rows_per_tile /= 2;
    return fits_slabs();
  }

  double memory_bytes() const {
    std::map<TensorId, double> touched;
    for (const auto& [id, member] : region_.members) {
      const bool is_reshard = tiling_.reshards.contains(id);
      const auto visited = static_cast<double>(
          is_reshard ? elements_of(graph_[id].operands[0])
                     : nominal(member.role == Place::Rows ? region_.frame.rows() : region_.frame.elements()));
      for (const TensorId read : stored_.reads[id]) {
        if (!region_.members.contains(read))
          touched[read] =
              std::max(touched[read], std::min(bytes_of(read), visited * size_of(graph_[read].dtype)));
      }
      const auto is_outside = [&](TensorId reader) { return !region_.members.contains(reader); };
      if (stored_.is_output[id] || std::ranges::any_of(stored_.readers[id], is_outside))
        touched[id] = bytes_of(id);
    }
    double bytes = 0;
    for (const auto& [id, each] : touched) bytes += each;
    return bytes;
  }

  double bytes_on_the_wire(TensorId id, int64_t turns) const {
    const ir::PeerReshard& op = tiling_.reshards.at(id);
    const double ranks = region_.group.size();
    const double addends =
        layout::PeerGroup::combining(*graph_[graph_[id].operands[0]].sharding, *graph_[id].sharding).size();
    const double bytes = bytes_of(id) * (op.two_shots ? 2 : addends) * (ranks - 1) / ranks;
    // Successive tiles of a gathered tensor tend to come from one rank, whose link then serves all the
    // others.
    return op.is_outgoing ? bytes : bytes * std::min(ranks / addends, static_cast<double>(turns));
  }

  /// Each run of ordinary code between two collectives would be a kernel, and go through memory again.
  double seconds_with_library(double memory_bytes) const {
    double seconds = 0;
    std::set<int> kernels;
    for (const auto& [id, member] : region_.members) {
      const auto reshard = tiling_.reshards.find(id);
      if (reshard == tiling_.reshards.end()) {
        kernels.insert(exchanges_before_.at(id));
        continue;
      }
      seconds += draft_.library_seconds.at(id);
      const TensorId source = graph_[id].operands[0];
      if (!stored_.is_stored[source] && ir::execution_of(graph_[source]) != ir::Execution::View)
        kernels.insert(reshard->second.exchange);
    }
    const auto launches = static_cast<double>(kernels.size());
    return seconds + launches * setting_.links.launch_latency +
           (launches > 0 ? (launches + 1) / 2 * memory_bytes / setting_.links.memory_bandwidth : 0);
  }

  const Draft& draft_;
  ir::Graph& graph_;
  const StoredGraph& stored_;
  const Region& region_;
  const Setting& setting_;
  Tiling tiling_;
  std::map<TensorId, int> exchanges_before_;  ///< by member: how many it has to wait for, its own included
  int exchanges_ = 0;
};

}  // namespace

std::optional<Tiling> choose_tiling(Draft& draft, const StoredGraph& stored, const Region& region,
                                    const Setting& setting) {
  std::optional<Tiling> in_two = Tiler(draft, stored, region, setting, true).run();
  if (setting.forced.two_shots) return in_two;
  std::optional<Tiling> in_one = Tiler(draft, stored, region, setting, false).run();
  return !in_one || (in_two && in_two->kernel.predicted_seconds < in_one->kernel.predicted_seconds) ? in_two
                                                                                                    : in_one;
}

}  // namespace meshfuse::peer
