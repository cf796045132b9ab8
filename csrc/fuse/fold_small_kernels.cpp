// Two kinds of kernel are nearly all launch, and become the *guest* of a neighbour, their *host*:
//
//   - One that merges states, or makes some other small reduction, for a pointwise kernel that spreads
//     the results over rows. Each block of that kernel can merge the states of its own rows. No block waits
//     for another, and nothing has to be zeroed first, as a count of finished blocks would.
//   - One that picks an element from each row that a neighbour reduces, as a loss picks its label's logit.
//
// This waits until all kernels are formed, so that it keeps no larger node out of any.
#include "fuse/fold_small_kernels.h"

#include <algorithm>

#include "meshfuse/interrupt.h"
#include "schedule/scopes.h"

namespace meshfuse::fuse {
namespace {

using dataflow::Frame;
using dataflow::Member;
using ir::TensorId;

/// Frames over the node's elements, in `order`, that might have the `rows` that `row` counts. A dim is kept
/// if it moves `row`. If that gives too many rows, one dim holds both kinds: in [n, pixels, 320] with 32 rows
/// for each n, the channels are 32 kept times 10 reduced.
std::vector<Frame> candidate_frames(const Node& node, const std::vector<int>& order, const Expr& row,
                                    const Expr& rows) {
  const auto is_kept = [&](int d) { return node.variables[d] != 0 && depends_on(row, node.variables[d]); };
  Frame whole_dims;
  for (const int d : order) whole_dims.append(node.extents[d], !is_kept(d));
  if (whole_dims.rows() == rows) return {whole_dims};
  if (!dataflow::divides(rows, whole_dims.rows())) return {};
  const Expr surplus = whole_dims.rows() / rows;
  std::vector<Frame> frames;
  for (const int mixed : order) {
    if (!is_kept(mixed) || !dataflow::divides(surplus, node.extents[mixed])) continue;
    for (const bool kept_outside : {true, false}) {
      Frame& frame = frames.emplace_back();
      for (const int d : order) {
        if (d == mixed && !kept_outside) frame.append(surplus, true);
        frame.append(d == mixed ? node.extents[d] / surplus : node.extents[d], !is_kept(d));
        if (d == mixed && kept_outside) frame.append(surplus, true);
      }
    }
  }
  return frames;
}

class KernelFolder {
 public:
  KernelFolder(std::vector<Group>& groups, const host::Program& program, Guards& guards)
      : groups_(groups), graph_(program.graph), memory_(program.memory), guards_(guards) {}

  void run(std::span<const int> sequence) {
    for (const int index : sequence) {
      for (const TensorId read : groups_[index].reads) readers_[read].push_back(&groups_[index]);
    }
    for (size_t i = 0; i < sequence.size(); ++i) {
      check_interrupt();
      if (i > 0) pick_in_rows(groups_[sequence[i - 1]], groups_[sequence[i]]);
    }
    for (const int index : sequence) merge_in_consumer(groups_[index]);
  }

 private:
  using Role = Member::Role;

  Node node_of(const Member& member) const {
    return Node::of(graph_, memory_, guards_, member.tensor, false);
  }

  static bool needs(const Group& reader, const Group& maker) {
    return std::ranges::any_of(maker.segment.members,
                               [&](const Member& member) { return reader.reads.contains(member.tensor); });
  }

  /// In one kernel, such a result would have to go through workspace.
  bool overwrites_a_read(const Group& writer, const Group& reader) const {
    return std::ranges::any_of(writer.segment.members, [&](const Member& member) {
      const std::optional<dataflow::BufferId>& input = memory_[member.tensor].overwrites;
      return input && reader.reads.contains(memory_.buffers()[*input].tensor);
    });
  }

  bool may_fold(const Group& guest, const Group& host) const {
    const auto has_own_axes = [&](const Member& member) {
      return memory_.is_stored_by_other_axes(member.tensor);
    };
    return guest.open && !host.row_blocks && !guest.row_blocks && guest.segment.second_frame() == nullptr &&
           host.has_room(guest.values, guest.reads.size() + guest.segment.members.size()) &&
           std::ranges::none_of(guest.segment.members, has_own_axes) &&
           std::ranges::none_of(host.segment.members, has_own_axes) && !overwrites_a_read(guest, host) &&
           !overwrites_a_read(host, guest);
  }

  /// The guest's members must have their new roles.
  void fold(Group& guest, Group& host) {
    host.segment.members.insert(host.segment.members.begin(), guest.segment.members.begin(),
                                guest.segment.members.end());
    for (const Member& member : guest.segment.members) host.reads.erase(member.tensor);
    for (const TensorId read : guest.reads) {
      std::erase(readers_[read], &guest);
      if (host.reads.insert(read).second) readers_[read].push_back(&host);
    }
    host.values += guest.values;
    guest = {};
  }

  /// For two kernels that run one after the other.
  void pick_in_rows(Group& first, Group& second) {
    Group &host = first.reduces() ? first : second, &guest = first.reduces() ? second : first;
    const Frame& frame = host.segment.frame;
    if (!host.reduces_rows() || guest.reduces() || guest.segment.members.empty() ||
        guest.segment.frame.elements() != frame.rows() || needs(second, first) || !may_fold(guest, host))
      return;
    const auto holds_the_rows = [&](TensorId read) {
      return host.reads.contains(read) && graph_[read].layout().element_count() == frame.elements();
    };
    // One thread of each row would store its result, which only longer rows make up for.
    if (std::ranges::none_of(guest.reads, holds_the_rows) ||
        !guards_.holds(le(schedule::kMinRunOfBlock, frame.columns())))
      return;
    for (Member& member : guest.segment.members) member.role = Role::Rows;
    fold(guest, host);
  }

  /// The one step that reads any of its results, if it is a pointwise kernel.
  Group* only_consumer(const Group& guest) const {
    Group* consumer = nullptr;
    for (const Member& member : guest.segment.members) {
      const auto readers = readers_.find(member.tensor);
      if (readers == readers_.end()) continue;
      for (Group* reader : readers->second) {
        if (consumer != nullptr && consumer != reader) return nullptr;
        consumer = reader;
      }
    }
    return consumer != nullptr && consumer->open && !consumer->reduces() && !consumer->transposes ? consumer
                                                                                                  : nullptr;
  }

  /// Whether the host needs the old value of what the guest updates in place. One block would store the new
  /// value while others have yet to load the old.
  bool needs_old_values(const Group& host, const Group& guest) const {
    std::unordered_set<TensorId> old;
    for (const Member& member : guest.segment.members) {
      if (const auto& input = memory_[member.tensor].overwrites) old.insert(memory_.buffers()[*input].tensor);
    }
    for (const Member& member : guest.segment.members) {
      if (old.empty()) return false;
      if (std::ranges::any_of(node_of(member).reads,
                              [&](const Node::Read& read) { return old.contains(read.tensor); }))
        old.insert(member.tensor);
    }
    return std::ranges::any_of(old, [&](TensorId id) { return host.reads.contains(id); });
  }

  /// The bytes that the guest reduces for each of its rows. Nothing unless it does so in one pass.
  std::optional<Expr> state_bytes_of(const Group& guest) const {
    int64_t bytes = 0;
    for (const Member& member : guest.segment.members) {
      if (!member.reduces()) continue;
      const Node node = node_of(member);
      const auto is_own = [&](const Node::Read& read) {
        return guest.segment.member_for(read.tensor) != nullptr;
      };
      if (node.concatenates || std::ranges::any_of(node.reads, is_own)) return std::nullopt;
      const ir::Reduce& op = *graph_[member.tensor].as<ir::Reduce>();
      bytes += size_of(graph_[member.tensor].dtype) * (op.merges_states ? ir::field_count(op.kind) : 1);
    }
    return guest.segment.frame.columns() * bytes;
  }

  /// Whether all that the node moves in full lies in memory in this order. If not, tiles may serve it better.
  bool streams_in(const Node& node, const std::vector<int>& order) const {
    const auto is_in_order = [&](const std::vector<int>& dims) {
      const auto long_dims = [&](std::vector<int> all) {
        std::erase_if(all, [&](int d) { return node.extents[d] == 1; });
        return all;
      };
      return long_dims(dims) == long_dims(order);
    };
    Node placed = node;
    placed.write_as_placed(graph_, memory_, guards_);
    return !node.concatenates && is_in_order(placed.write_order) &&
           std::ranges::all_of(node.reads, [&](const Node::Read& read) {
             const std::vector<int64_t> strides =
                 node.strides_in(memory_.offset(graph_, read.tensor, read.at), guards_);
             const auto stands_still = [&](int d) { return node.extents[d] != 1 && strides[d] == 0; };
             return std::ranges::any_of(order, stands_still) ||
                    is_in_order(dataflow::order_by_stride(strides));
           });
  }

  /// The frame in which each of the host's elements reads only its own row of the guest's results, if there
  /// is one.
  std::optional<Frame> frame_of_reads(const Group& guest, const Group& host) const {
    std::optional<std::vector<Frame>> frames;
    if (host.segment.merges()) frames = {host.segment.frame};
    for (const Member& member : host.segment.members) {
      const Node node = node_of(member);
      if (member.role == Role::Elements && !streams_in(node, member.order)) return std::nullopt;
      for (const Node::Read& read : node.reads) {
        const Member* result = guest.segment.member_for(read.tensor);
        if (result == nullptr) continue;
        const auto* reduce = graph_[read.tensor].as<ir::Reduce>();
        if (member.role != Role::Elements ||
            (reduce != nullptr && ir::field_count(reduce->kind) > 1 && !read.at.back().constant()))
          return std::nullopt;
        const Expr row = position_in(graph_, *result, read.at);
        if (!frames) frames = candidate_frames(node, member.order, row, guest.segment.frame.rows());
        std::erase_if(*frames, [&](const Frame& frame) {
          return frame.rows() != guest.segment.frame.rows() ||
                 frame.row_of(node.position(member.order)) != row;
        });
      }
    }
    return frames && !frames->empty() ? std::optional(frames->front()) : std::nullopt;
  }

  void merge_in_consumer(Group& guest) {
    Group* host = guest.reduces() && guest.count(Role::Elements) == 0 ? only_consumer(guest) : nullptr;
    if (host == nullptr || !may_fold(guest, *host) || needs_old_values(*host, guest)) return;
    const Expr states = guest.segment.frame.columns();
    const auto earlier = merged_.find(host);
    if (earlier != merged_.end() && earlier->second.states != states) return;
    const std::optional<Expr> own_bytes = state_bytes_of(guest);
    const std::optional<Frame> frame = own_bytes ? frame_of_reads(guest, *host) : std::nullopt;
    if (!frame) return;
    const Expr bytes = *own_bytes + (earlier != merged_.end() ? earlier->second.bytes : 0);
    if (!schedule::can_merge_in_each_block(*frame, bytes, guards_)) return;
    for (Member& member : guest.segment.members) {
      if (member.reduces()) member.role = Role::Merge;
    }
    host->segment.frame = *frame;
    merged_[host] = {states, bytes};
    fold(guest, *host);
  }

  /// For each row of a kernel that has taken in merges.
  struct Merged {
    Expr states, bytes;
  };

  std::vector<Group>& groups_;
  const ir::Graph& graph_;
  const dataflow::MemoryMap& memory_;
  Guards& guards_;
  std::unordered_map<TensorId, std::vector<Group*>> readers_;
  std::unordered_map<const Group*, Merged> merged_;
};

}  // namespace

void fold_small_kernels(std::vector<Group>& groups, std::span<const int> sequence,
                        const host::Program& program, Guards& guards) {
  KernelFolder(groups, program, guards).run(sequence);
}

}  // namespace meshfuse::fuse
