#include "sharding/propagate/edge_costs.h"

#include <algorithm>
#include <limits>

namespace meshfuse::sharding {
namespace {

constexpr double kForbidden = 1e13;
/// Communicating after an op and not before lets that op's kernel write the wire layout.
constexpr double kEarliness = 0.001;
/// But what is in memory already needs no kernel at all.
constexpr double kSentInPlace = 0.002;
/// A result that is cut further on its way out may take a copy.
constexpr double kNarrowing = 0.0001;

}  // namespace

bool asks_for_communication(const ir::Tensor& consumer) { return consumer.sharding.has_value(); }

double EdgeCosts::cost(Edge edge, LayoutId from, LayoutId need) const {
  const ir::Tensor& consumer = (*graph_)[edge.consumer];
  const ir::TensorId id = consumer.operands[edge.position];
  const ir::Tensor& operand = (*graph_)[id];
  if (from == need || operand.is_number) return 0;
  double cost = layouts_->route(id, from, need).cost;
  if (cost == 0) return consumer.as<ir::Reshard>() != nullptr ? kNarrowing : 0;
  if (strict_ && !asks_for_communication(consumer)) cost += kForbidden;
  const bool viewed = consumer.as<ir::Permute>() != nullptr || consumer.as<ir::Reshape>() != nullptr;
  if (operand.as<ir::LibraryCall>() != nullptr || (operand.as<ir::Input>() != nullptr && viewed))
    cost -= kSentInPlace;
  return cost + kEarliness * (graph_->size() - id) / graph_->size();
}

double EdgeCosts::cost(Edge edge, std::span<const LayoutId> held, LayoutId need) const {
  double least = std::numeric_limits<double>::infinity();
  for (const LayoutId from : held) least = std::min(least, cost(edge, from, need));
  return least;
}

}  // namespace meshfuse::sharding
