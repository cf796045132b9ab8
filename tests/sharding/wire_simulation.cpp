#include "sharding/wire_simulation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "sharding/reshard/wire_layout.h"

namespace meshfuse::sharding_tests {
namespace {

using Buffer = std::vector<double>;
using Kind = ir::CommunicationKind;
constexpr int64_t kElementBytes = sizeof(double);

/// Evaluates the symbolic offset that a kernel would use.
class Addressing {
 public:
  Addressing(const ir::Tensor& tensor, const layout::Allocation& allocation, Bindings sizes)
      : mesh_(tensor.layout().sharding.mesh), values_(std::move(sizes)) {
    for (const Expr& extent : tensor.shape) coordinates_.push_back(Expr::variable("i", extent));
    offset_ = tensor.layout(allocation).offset(coordinates_);
  }

  int64_t offset(int rank, const Index& element) {
    const Index place = mesh_->coordinate_of(rank).value_or(Index{});
    for (size_t axis = 0; axis < place.size(); ++axis) values_[mesh_->axes[axis].coordinate] = place[axis];
    for (size_t d = 0; d < element.size(); ++d) values_[coordinates_[d]] = element[d];
    return evaluate(offset_, values_);
  }

 private:
  std::shared_ptr<const layout::Mesh> mesh_;
  Bindings values_;
  std::vector<Expr> coordinates_;
  Expr offset_;
};

void copy_run(const Buffer& from, int64_t from_offset, Buffer& to, int64_t to_offset, int64_t bytes) {
  EXPECT_GT(bytes, 0);
  for (int64_t i = 0; i < bytes / kElementBytes; ++i) {
    double& element = to.at(to_offset / kElementBytes + i);
    EXPECT_TRUE(std::isnan(element)) << "written twice";
    element = from.at(from_offset / kElementBytes + i);
  }
}

void run_messages(std::span<const sharding::Transfer> transfers, const std::vector<Buffer>& sources,
                  std::vector<Buffer>& targets) {
  std::map<std::pair<int, int>, std::deque<sharding::TransferRun>> in_flight;
  for (int rank = 0; rank < std::ssize(transfers); ++rank) {
    EXPECT_FALSE(transfers[rank].collective);
    for (const sharding::TransferRun& send : transfers[rank].sends)
      in_flight[{rank, send.peer}].push_back(send);
  }
  for (int rank = 0; rank < std::ssize(transfers); ++rank) {
    for (const sharding::SelfCopy& copy : transfers[rank].copies)
      copy_run(sources[rank], copy.source_offset, targets[rank], copy.target_offset, copy.bytes);
    for (const sharding::TransferRun& receive : transfers[rank].receives) {
      std::deque<sharding::TransferRun>& queue = in_flight[{receive.peer, rank}];
      ASSERT_FALSE(queue.empty()) << "rank " << rank << " waits for " << receive.peer;
      ASSERT_EQ(queue.front().bytes, receive.bytes);
      copy_run(sources[receive.peer], queue.front().offset, targets[rank], receive.offset, receive.bytes);
      queue.pop_front();
    }
  }
  for (const auto& [ranks, queue] : in_flight)
    EXPECT_TRUE(queue.empty()) << "nobody receives from " << ranks.first;
}

void run_collective(std::span<const sharding::Transfer> transfers, const std::vector<Buffer>& sources,
                    std::vector<Buffer>& targets) {
  const Kind kind = transfers.front().kind;
  const sharding::Collective first = transfers.front().collective.value_or(sharding::Collective{});
  for (const std::vector<int>& group : first.groups) {
    const int64_t count = transfers[group.front()].collective.value_or(sharding::Collective{}).count;
    for (int64_t place = 0; place < std::ssize(group); ++place) {
      const sharding::Collective own = transfers[group[place]].collective.value_or(sharding::Collective{});
      ASSERT_EQ(own.groups, first.groups);
      ASSERT_EQ(own.groups.at(own.own_group), group);
      ASSERT_EQ(own.count, count);
      Buffer& target = targets[group[place]];
      ASSERT_EQ(std::ssize(target), kind == Kind::AllGather ? count * std::ssize(group) : count);
      for (int64_t i = 0; i < std::ssize(target); ++i) {
        if (kind == Kind::AllGather || kind == Kind::Broadcast) {
          target[i] = sources[group[i / count]].at(i % count);
          continue;
        }
        target[i] = 0;
        for (const int peer : group)
          target[i] += sources[peer].at(kind == Kind::ReduceScatter ? place * count + i : i);
      }
    }
  }
}

}  // namespace

std::vector<Piece> communicate(const ir::Graph& graph, ir::TensorId tensor, const std::vector<Piece>& pieces,
                               const Bindings& sizes, const std::vector<int>& order,
                               std::vector<sharding::Transfer>& transfers,
                               const sharding::NodeOfRank& node_of) {
  const sharding::WireLayout wire = sharding::wire_layout(graph, tensor, order);
  Addressing stores(graph[graph[tensor].operands.front()], wire.source, sizes);
  Addressing loads(graph[tensor], wire.target, sizes);
  const size_t world = pieces.size();
  std::vector<Buffer> sources(world), targets(world);
  std::vector<std::vector<Index>> wanted(world);
  for (int rank = 0; rank < std::ssize(pieces); ++rank) {
    sources[rank].assign(pieces[rank].size(), NAN);
    for (const auto& [element, value] : pieces[rank]) sources[rank].at(stores.offset(rank, element)) = value;
    wanted[rank] = held_elements(graph[tensor], rank, sizes);
    targets[rank].assign(wanted[rank].size(), NAN);
    transfers.push_back(
        sharding::plan_transfer(graph, tensor, wire.source, wire.target, sizes, rank, node_of));
  }
  const std::span<const sharding::Transfer> planned = std::span(transfers).last(world);
  (planned.front().collective ? run_collective : run_messages)(planned, sources, targets);
  std::vector<Piece> results(world);
  for (int rank = 0; rank < std::ssize(pieces); ++rank) {
    for (const Index& element : wanted[rank])
      results[rank][element] = targets[rank].at(loads.offset(rank, element));
  }
  return results;
}

}  // namespace meshfuse::sharding_tests
