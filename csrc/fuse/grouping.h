#pragma once

#include <limits>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fuse/node.h"
#include "support/target.h"

namespace meshfuse::fuse {

/// Why a node joined no kernel.
struct Separation {
  std::optional<ir::TensorId> needs;
  std::string_view reason;  ///< goes on from "it needs that tensor", if there is one
};

/// A step in the making.
struct Group {
  static constexpr int kNever = std::numeric_limits<int>::max();

  /// It has no members for a library call, or once they have moved to another group.
  dataflow::KernelSegment segment;
  bool open = false;  ///< may take more members
  int time = 0;       ///< steps run in this order, and only read from earlier ones: there can be no cycle
  int first_reader = kNever;  ///< no later than the time of any step that reads it
  std::unordered_set<ir::TensorId> reads;
  int values = 0;
  bool transposes = false;   ///< writes in another order than it reads
  layout::Shape extents;     ///< of its first member, in order
  bool normalizes = false;   ///< one of its reductions does
  ir::TensorId starter = 0;  ///< the member that found no earlier kernel
  Separation separation;
  std::optional<Expr> row_blocks, cross_blocks;  ///< stand for the number of blocks of per-block reductions

  bool has_room(int more_values, size_t more_tensors) const;
  int count(dataflow::Member::Role role) const;
  /// Those of its reductions, each once.
  std::vector<dataflow::Frame> reduced_frames() const;
  /// That of the reductions that leave a state for each block.
  std::optional<dataflow::Frame> frame_of_states(const ir::Graph& graph) const;
  /// Whether its frame has rows, which it reduces, scans or sorts.
  bool reduces() const { return segment.orders_rows || count(dataflow::Member::Role::RowReduction) > 0; }
  /// Along memory.
  bool reduces_rows() const { return reduces() && segment.frame.reduces_innermost(); }
};

/// Fuses nodes into kernels, one at a time in topological order. A node joins a group when it reads
/// that group's tensors only at the element, or the row, that the same thread has just computed.
///
///   m = amax(x, 1)          starts a group, whose frame is rows of x
///   y = exp(x - m)          reads m at its own row: joins as Elements
///   z = y - sum(y, 0)       the sum joins across rows; z needs all blocks' states, so it starts another
///
/// Failing that, a node may join by way of tiles, in which a block can transpose and can reduce short rows
/// that run in any direction. A reduction of longer rows then leaves a state for each block.
class Grouping {
 public:
  struct Fit {
    int group = 0;
    dataflow::Member member;
    /// What becomes of the group's rows: they stay, or they cross or divide those of the node.
    enum class Rows : std::uint8_t { Stay, Cross, Divide };
    Rows rows = Rows::Stay;
    std::optional<Node> first_step;  ///< which joins in the node's place
    bool in_tiles = false;           ///< the group will reduce in tiles
    bool across_tiles = false;       ///< the node is a reduction of which each block will then leave a state
  };

  Grouping(const ir::Graph& graph, const Target& target, Guards& guards)
      : graph_(graph), target_(target), guards_(guards) {}

  /// The best group for the node: one that makes what it reads, else one that reads the same.
  std::optional<Fit> find_fit(const Node& node);
  /// For the writes of a scatter: the kernel whose row reductions they need, if they can be its last member.
  std::optional<Fit> find_fit_of_scatter(const Node& node) const;
  /// Why `find_fit` found none.
  Separation why_apart(const Node& node) const;
  /// A group without members, which runs after all that there are so far.
  Fit new_group(const Node& node, bool open);
  void join(const Node& node, const Fit& fit);
  /// Returns the group that stands for it.
  int add_library_call(std::span<const ir::TensorId> results, std::span<const ir::TensorId> reads);

  std::vector<Group>& groups() { return groups_; }

 private:
  std::vector<int> producers(const Node& node) const;
  std::vector<int> fellow_readers(const Node& node) const;
  std::vector<std::vector<int>> candidate_orders(const Node& node, int group) const;
  bool reads_in_place(const Node& node, int group, const dataflow::Member& as,
                      const dataflow::Frame& frame) const;
  std::optional<Fit> fit_in_order(const Node& node, int group, const std::vector<int>& order);
  std::optional<Fit> fit_reduction(const Node& node, int group, const std::vector<int>& order);
  std::optional<Fit> fit_along_rows(const Node& node, Fit fit);
  std::optional<Fit> fit_across_rows(const Node& node, Fit fit);
  std::vector<std::vector<int>> orders_in_step(const Node& node, int group) const;
  std::optional<Fit> fit_in_tiles(const Node& node, int group, bool is_producer);
  std::optional<Fit> fit_reduction_in_tiles(const Node& node, int group, const std::vector<int>& order);
  std::optional<Fit> fit_tensor_in_tiles(const Node& node, int group, const std::vector<int>& order);
  /// Where the node, or some member of the group, is a scan or a sort.
  std::optional<Fit> fit_in_ordered_rows(const Node& node, int group, bool is_producer);
  bool fits_ordered_rows(const Node& node, int group, const dataflow::Member& as) const;
  void absorb(const Node& node, const Fit& fit, int other);
  void record_reads(int group, std::span<const ir::TensorId> reads);

  const ir::Graph& graph_;
  const Target& target_;
  Guards& guards_;
  std::vector<Group> groups_;
  std::unordered_map<ir::TensorId, int> group_of_;
  std::unordered_map<ir::TensorId, std::vector<int>> readers_;
  std::unordered_map<ir::TensorId, Node> nodes_;  ///< of the members of open groups
  int now_ = 0;
  int last_library_time_ = 0;
};

}  // namespace meshfuse::fuse
