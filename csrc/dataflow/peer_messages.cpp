// Both ends of a message work out the same tile, so no index ever crosses. One end has the tile as its own;
// the other finds the tile's elements by putting that rank's coordinates into the same expressions, and masks
// those that are not its business. For a reduce-scatter of 5 rows over 2 ranks, with a row in each tile:
//
//   tile   rank 0's row   rank 1's row   each rank sends
//   0      0              3              its row 0 to rank 0, and its row 3 to rank 1
//   1      1              4              likewise
//   2      2              none           its row 2 to rank 0
//
// That is an incoming reshard, whose result the kernel can go on with. In an outgoing one the sender has the
// tile, and the receiver stores what comes from each. So any two shardings of one mesh work, and an
// all-gather, an all-to-all and an all-reduce differ only in their masks.

#include "dataflow/peer_messages.h"

#include <algorithm>
#include <map>

#include "ir/op_info.h"
#include "layout/cuts.h"
#include "support/dtype.h"
#include "support/integers.h"

namespace meshfuse::dataflow {
namespace {

/// In two shots, the ranks own runs of places in turn. A run holds whole vectors, and if the tile is large
/// enough all those of a warp.
constexpr int64_t kShortestOwnedRun = 32, kLongestOwnedRun = 256;

/// Of this rank, or of the peer whose coordinates are `there`.
Expr holds_element(const ir::Tensor& tensor, const Coordinates& at, const Substitution& there = {}) {
  std::vector<Expr> device;
  for (const layout::MeshAxis& axis : tensor.sharding->mesh->axes)
    device.push_back(substitute(axis.coordinate, there));
  const layout::LocalLayout piece = layout::local_layout(tensor.shape, *tensor.sharding, {}, device);
  Expr holds = 1;
  for (size_t d = 0; d < at.size(); ++d) holds = both(holds, piece.dims[d].holds(at[d]));
  return holds;
}

Coordinates substitute_each(Coordinates at, const Substitution& coordinates) {
  for (Expr& index : at) index = substitute(index, coordinates);
  return at;
}

ir::PointwiseKind combining_op(ir::ReduceKind kind) {
  return kind == ir::ReduceKind::Max   ? ir::PointwiseKind::Maximum
         : kind == ir::ReduceKind::Min ? ir::PointwiseKind::Minimum
                                       : ir::PointwiseKind::Add;
}

class MessageWriter {
 public:
  MessageWriter(const ir::Graph& graph, ir::TensorId id, const PeerPoint& point, Dataflow& flow,
                std::vector<Message>& messages)
      : id_(id),
        result_(graph[id]),
        source_(graph[result_.operands[0]]),
        op_(*result_.as<ir::PeerReshard>()),
        kernel_(*result_.in_peer_kernel->kernel),
        group_(kernel_.group),
        addends_(layout::PeerGroup::combining(*source_.sharding, *result_.sharding)),
        planes_(planes_of(graph, id)),
        point_(point),
        flow_(flow),
        messages_(messages) {}

  void run() {
    start_message(0);
    if (op_.is_outgoing) return send_own_tile();
    if (point_.is_row) return share_states();
    if (op_.two_shots) return sum_in_two_shots();
    send_for_each_receiver();
  }

 private:
  Message& message() { return messages_.back(); }

  void start_message(int shot) {
    messages_.push_back(
        {.tensor = id_, .exchange = op_.exchange + shot, .of_rows = point_.is_row, .planes = planes_[shot]});
  }

  ValueId source_at(const Coordinates& at, const Expr& mask = 1) {
    return flow_.read(result_.operands[0], at, mask);
  }

  ValueId received(int64_t plane, const Expr& mask = 1) {
    Value value{.kind = Value::Kind::Received,
                .dtype = result_.dtype,
                .expr = mask,
                .tensor = id_,
                .coordinates = {std::ssize(messages_) - 1, plane},
                .reduced = point_.is_row ? point_.along_rows : 0};
    for (const Message::Part& part : message().parts) value.operands.push_back(part.value);
    return flow_.add(std::move(value));
  }

  DType accumulator_type() const {
    const DType dtype = result_.dtype;
    return is_floating(dtype) || size_of(dtype) >= 4 ? compute_type(dtype) : DType::I32;
  }

  /// Of these planes, from the first to the last, so that all ranks get the same bits.
  ValueId combined(std::span<const int> planes, const Expr& mask = 1) {
    if (planes.size() == 1) return received(planes[0], mask);
    const auto addend = [&](int plane) { return flow_.converted(received(plane, mask), accumulator_type()); };
    ValueId total = addend(planes[0]);
    for (const int plane : planes.subspan(1)) {
      total = flow_.add({.kind = Value::Kind::Compute,
                         .dtype = accumulator_type(),
                         .operands = {total, addend(plane)},
                         .op = {combining_op(op_.combines.value())}});
    }
    return flow_.converted(total, result_.dtype);
  }

  ValueId all_planes_combined(const Expr& mask = 1) {
    return combined(layout::row_major_order(message().planes), mask);
  }

  void send_for_each_receiver() {
    message().sends_for_peers =
        layout::effective(*source_.sharding).dims != layout::effective(*result_.sharding).dims;
    for (int member = 0; member < group_.size(); ++member) {
      Coordinates at = point_.at;
      Expr mask = 1;
      if (message().sends_for_peers) {
        const Substitution there = group_.as_member(member);
        at = substitute_each(std::move(at), there);
        mask = both(substitute(point_.is_held, there), holds_element(source_, at));
      }
      message().parts.push_back({source_at(at, mask), member, addends_.position(), mask});
    }
    message().arrival = all_planes_combined();
  }

  void sum_in_two_shots() {
    const int64_t share = kernel_.rows_per_tile * kernel_.pitch / group_.size();
    const int64_t run = std::clamp(power_of_two_below(share), kShortestOwnedRun, kLongestOwnedRun);
    const Expr owner = point_.place / run % group_.size(), owns = eq(owner, group_.position());
    message().parts.push_back({source_at(point_.at), owner, group_.position()});
    const ValueId total = all_planes_combined(owns);
    message().arrival = total;

    start_message(1);
    for (int member = 0; member < group_.size(); ++member)
      message().parts.push_back({total, member, 0, owns});
    message().arrival = received(0);
  }

  /// Every rank's state of a row is one element of a Reduction, which then lasts as any other does.
  void share_states() {
    const int fields = ir::field_count(result_);
    for (int field = 0; field < fields; ++field) {
      Coordinates at = point_.at;
      if (fields > 1) at.emplace_back(field);
      for (int member = 0; member < group_.size(); ++member)
        message().parts.push_back({source_at(at), member, group_.position() * fields + field});
    }
    Value state{.kind = Value::Kind::Reduction,
                .dtype = accumulator_type(),
                .tensor = id_,
                .reduced = point_.along_rows,
                .elements = group_.size()};
    for (int64_t plane = 0; plane < message().planes; ++plane)
      state.operands.push_back(flow_.converted(received(plane), state.dtype));
    message().arrival = flow_.add(std::move(state));
  }

  void send_own_tile() {
    const ValueId own = source_at(point_.at);
    const Expr holder = layout::PeerGroup::holding_parts(*source_.sharding, *result_.sharding).position();
    std::map<int64_t, std::vector<int>> with_one_tile;
    for (int member = 0; member < group_.size(); ++member) {
      const Substitution there = group_.as_member(member);
      message().parts.push_back({own, member, group_.position(), holds_element(result_, point_.at, there)});
      with_one_tile[substitute(holder, there).value()].push_back(member);
    }
    for (const auto& [part, senders] : with_one_tile) {
      const Substitution there = group_.as_member(senders.front());
      Coordinates at = substitute_each(point_.at, there);
      const Expr mask = both(substitute(point_.is_held, there), holds_element(result_, at));
      if (mask != 0) message().deliveries.push_back({combined(senders, mask), std::move(at), mask});
    }
  }

  ir::TensorId id_;
  const ir::Tensor &result_, &source_;
  const ir::PeerReshard& op_;
  const ir::PeerKernel& kernel_;
  const layout::PeerGroup& group_;
  layout::PeerGroup addends_;
  std::vector<int64_t> planes_;
  const PeerPoint& point_;
  Dataflow& flow_;
  std::vector<Message>& messages_;
};

}  // namespace

std::vector<int64_t> planes_of(const ir::Graph& graph, ir::TensorId id) {
  const ir::PeerReshard& op = *graph[id].as<ir::PeerReshard>();
  const layout::Sharding &from = *graph[graph[id].operands[0]].sharding, &to = *graph[id].sharding;
  if (op.is_outgoing) return {layout::PeerGroup::resharding(from, to).size()};
  const int64_t addends = layout::PeerGroup::combining(from, to).size();
  if (op.two_shots) return {addends, 1};
  return {addends * ir::field_count(graph[id])};
}

void add_messages(const ir::Graph& graph, ir::TensorId id, const PeerPoint& point, Dataflow& flow,
                  std::vector<Message>& messages) {
  MessageWriter(graph, id, point, flow, messages).run();
}

}  // namespace meshfuse::dataflow
