#include "sharding/propagate/edge_costs.h"

#include <algorithm>
#include <limits>

#include "sharding/reshard/ring.h"

namespace meshfuse::sharding {
namespace {

/// Of communication that a strict program did not ask for: 100 seconds, yet less than an impossible route.
constexpr double kForbidden = 1e14;
/// Communicating after an op and not before lets that op's kernel write the wire layout.
constexpr double kEarliness = 0.001;
/// But what is in memory already needs no kernel at all.
constexpr double kSentInPlace = 0.002;
/// A result that is cut further on its way out may take a copy.
constexpr double kNarrowing = 0.0001;
/// The share of its price that a communication saves by running beside a matmul. It slows that matmul down,
/// holds memory for longer, and may find the place taken by another.
constexpr double kSavedByHiding = 0.25;
/// The search settles a forward pass before it sees the backward pass. That will repeat each collective once,
/// for the cotangent, but each copy twice, since it also reads the value again.
constexpr double kCopyInForwardPass = 1.5;

/// A collective sends or fills whole runs of memory. Where the tensor is tied to a layout that lacks them, a
/// kernel must pack or unpack it.
double price_of_copy(const Route::End& end, Surroundings::Tie tie) {
  using enum Surroundings::Tie;
  const bool needs_copy = tie == Rearranged || (tie == RowMajor && end.division != Division::Outermost) ||
                          (tie == Rows && end.division == Division::Columns);
  return needs_copy ? end.copy : 0;
}

}  // namespace

bool asks_for_communication(const ir::Tensor& consumer) { return consumer.sharding.has_value(); }

bool EdgeCosts::makes_addend_of_finished_value(Edge edge, LayoutId from, LayoutId need) const {
  const layout::Sharding &held = (*layouts_)[from].sharding, &needed = (*layouts_)[need].sharding;
  const layout::Sharding& demanded = sums_.demanded[edge.consumer];
  const Axes added = held.mesh == needed.mesh ? without(needed.partial, held.partial) : needed.partial;
  return !(demanded.mesh == needed.mesh ? without(added, demanded.partial) : added).empty();
}

// An edge tells two of its matmul's three sizes. The third is taken to be divided among the same devices.
double EdgeCosts::saved_by_ring(Edge edge, LayoutId from, LayoutId need, const Route& route) const {
  using enum ir::CommunicationKind;
  const Prices& prices = layouts_->prices();
  if (!prices.counts_on_rings() || route.steps.size() != 1) return 0;
  const ir::TensorId moved = (*graph_)[edge.consumer].operands[edge.position];
  const ir::CommunicationKind kind = route.steps[0].communication;
  const bool gathers =
      kind == AllGather && route.steps[0].kind == RouteStep::Kind::Communicate && edge.position == 0;
  const bool scatters =
      kind == ReduceScatter || (kind == AllToAll && route.steps[0].kind == RouteStep::Kind::Merge);
  const ir::Tensor& matmul = (*graph_)[gathers ? edge.consumer : moved];
  if (!(gathers || scatters) || matmul.as<ir::Matmul>() == nullptr ||
      (*graph_)[matmul.operands[1]].rank() != 2)
    return 0;
  const auto ends = RingEnds::between((*graph_)[moved].shape, (*layouts_)[gathers ? need : from].sharding,
                                      (*layouts_)[gathers ? from : need].sharding);
  if (!ends) return 0;
  const ir::Tensor& left = (*graph_)[matmul.operands[0]];
  const auto [m, known] = prices.traffic().largest_matrix(ends->shape, ends->whole);
  const double third =
      prices.traffic().elements({(gathers ? matmul : left).shape.back()}) / ends->group.size();
  const double saved =
      prices.saved_by_ring(ends->as_collective(kind, prices.traffic()),
                           {m, gathers ? third : known, gathers ? known : third, left.dtype, matmul.dtype});
  return saved > 0 && ends->stays_in_one_node(prices.links()) ? saved : 0;
}

double EdgeCosts::cost(Edge edge, LayoutId from, LayoutId need) const {
  const ir::Tensor& consumer = (*graph_)[edge.consumer];
  const ir::TensorId id = consumer.operands[edge.position];
  const ir::Tensor& operand = (*graph_)[id];
  if (from == need || operand.is_number) return 0;
  if (sums_.only_joins[edge.consumer] && makes_addend_of_finished_value(edge, from, need))
    return Route::kImpossible;
  const Route& route = layouts_->route(id, from, need);
  if (route.cost == 0) return consumer.as<ir::Reshard>() != nullptr ? kNarrowing : 0;
  const Surroundings &source = surroundings_[id], &user = surroundings_[edge.consumer];
  const double cover = std::max(source.is_computed ? 0 : user.cover_before, user.cover_after);
  const double hidden = std::max(kSavedByHiding * std::min(route.on_the_wire, cover),
                                 std::min(route.on_the_wire, saved_by_ring(edge, from, need, route)));
  const double copies =
      (price_of_copy(route.source, source.as_source) + price_of_copy(route.target, user.as_user)) *
      (user.precedes_backward ? kCopyInForwardPass : 1);
  double cost = (route.cost - route.latency) + route.latency / std::max(source.siblings, user.companions) -
                hidden + copies;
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
