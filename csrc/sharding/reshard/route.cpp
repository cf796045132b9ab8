// A route first combines any pending sum, and then moves what is still in the wrong place. Whatever a device
// can drop without communication, it drops as early as possible. On axes `a` and `b`:
//
//   [a, None] partial=[b]
//   [a, b]                    a reduce-scatter along b, since the target cuts a dim by b
//   [None, b]                 an all-gather along a
//
// Only the first part leaves a choice, and `combined` prices each way.
#include "sharding/reshard/route.h"

#include <algorithm>
#include <optional>

namespace meshfuse::sharding {
namespace {

using layout::Sharding;
using Pattern = ir::CommunicationKind;

/// Below this, states are merged in one step, even in a program that is priced as a larger one.
constexpr double kLargeStateBytes = 32 << 10;

bool library_sums(DType dtype) {
  return dtype == DType::I64 || dtype == DType::I32 || (is_floating(dtype) && size_of(dtype) >= 2);
}

Pattern pattern_of(const layout::Shape& shape, const Sharding& from, const Sharding& to) {
  if (from.mesh != to.mesh) {
    return from.mesh->devices.size() == 1 && to.mesh->devices.size() > 1 && axes_of(to.dims).empty()
               ? Pattern::Broadcast
               : Pattern::Exchange;
  }
  std::vector<layout::Cuts> removed, added;
  bool single_holder = true;
  for (size_t d = 0; d < shape.size(); ++d) {
    const auto shared = static_cast<ptrdiff_t>(layout::common_prefix(from.dims[d], to.dims[d]));
    removed.emplace_back(from.dims[d].begin() + shared, from.dims[d].end());
    added.emplace_back(to.dims[d].begin() + shared, to.dims[d].end());
    if (!removed.back().empty() && !added.back().empty()) return Pattern::Exchange;
    single_holder = single_holder && (removed.back().empty() || shape[d] == 1);
  }
  if (axes_of(added).empty()) return single_holder ? Pattern::Broadcast : Pattern::AllGather;
  return axes_of(added) == axes_of(removed) ? Pattern::AllToAll : Pattern::Exchange;
}

/// `from` with the cuts that `to` has next in each dim, for as long as `takes` their axes.
template <typename Predicate>
Sharding cut_towards(Sharding from, const Sharding& to, const Predicate& takes) {
  if (from.mesh != to.mesh) return from;
  for (size_t d = 0; d < from.dims.size(); ++d) {
    layout::Cuts& cuts = from.dims[d];
    if (!layout::refines(to.dims[d], cuts)) continue;
    while (cuts.size() < to.dims[d].size() && takes(to.dims[d][cuts.size()].axis)) {
      cuts.push_back(to.dims[d][cuts.size()]);
    }
  }
  from.partial = without(from.partial, axes_of(from.dims));
  return from;
}

/// Each device keeps the part of its piece that `to` gives it along axes that replicate `from`.
Sharding narrowed(const Sharding& from, const Sharding& to) {
  return cut_towards(from, to, [&](int axis) { return !uses_axis(from, axis); });
}

class RouteBuilder {
 public:
  RouteBuilder(const ir::Tensor& tensor, const Layout& from, const Prices& prices)
      : tensor_(&tensor),
        prices_(&prices),
        traffic_(&prices.traffic()),
        now_(from.sharding),
        pending_(from.pending) {}

  const Sharding& now() const { return now_; }
  const Route& route() const { return route_; }
  /// Surcharges weigh one sharding against another. They play no part in the choice of a route.
  Route finish() && {
    for (const Prices::Crossing& surcharge : surcharges_) pay(surcharge);
    return std::move(route_);
  }
  double piece_bytes() const { return piece_bytes(tensor_->shape, now_); }
  ptrdiff_t communications() const {
    return std::ranges::count_if(route_.steps, [](const RouteStep& step) {
      return step.kind == RouteStep::Kind::Communicate || step.kind == RouteStep::Kind::Merge;
    });
  }

  void keep(const Sharding& next) {
    if (next == now_) return;
    if (!route_.steps.empty() && route_.steps.back().kind == RouteStep::Kind::Keep) route_.steps.pop_back();
    route_.steps.push_back({.result = next});
    now_ = next;
  }

  /// A piece is an addend of the whole once zeros surround it, so those of `axes` that cut can
  /// become partial without communication.
  void zero_fill(const Axes& axes) {
    for (auto& cuts : now_.dims) {
      const size_t before = cuts.size();
      while (!cuts.empty() && std::ranges::count(axes, cuts.back().axis) > 0) {
        now_.partial = joined(now_.partial, {cuts.back().axis});
        cuts.pop_back();
      }
      if (cuts.size() < before) route_.steps.push_back({.kind = RouteStep::Kind::ZeroFill, .result = now_});
    }
  }

  /// `next` has the same partial axes.
  void move(const Sharding& next) {
    const layout::Shape& shape = tensor_->shape;
    if (traffic_->moves_nothing(shape, now_, next)) return keep(next);
    if (const Sharding part = narrowed(now_, next); pattern_of(shape, part, next) != Pattern::Exchange)
      keep(part);
    communicate(pattern_of(shape, now_, next), next);
  }

  /// Combines the pieces along the partial axes that `next` lacks, which it may cut dims by.
  void combine(const Sharding& next) {
    if (next == now_) return;
    if (pending_ != ir::ReduceKind::Sum || !library_sums(tensor_->dtype)) return merge(next);
    if (next.dims == now_.dims) return communicate(Pattern::AllReduce, next);
    for (size_t d = 0; d < next.dims.size(); ++d) {
      if (next.dims[d] == now_.dims[d]) continue;
      if (!traffic_->guards().holds(layout::cuts_evenly(tensor_->shape[d], next.mesh.get(), next.dims[d])))
        return merge(next);
    }
    communicate(Pattern::ReduceScatter, next);
  }

  /// As `combine`, for any `next` and any kind of state.
  void merge(const Sharding& next) {
    const Slots slots(tensor_->shape, now_, next);
    const Pattern pattern = pattern_of(slots.shape, slots.spread, slots.collected);
    add({RouteStep::Kind::Merge, pattern, next},
        traffic_->communication(pattern, slots.shape, tensor_->dtype, slots.spread, slots.collected,
                                prices_->links()));
    route_.cost += prices_->kernel(piece_bytes(slots.shape, slots.collected));
    route_.target = {};
  }

 private:
  double piece_bytes(const layout::Shape& shape, const Sharding& sharding) const {
    return traffic_->largest_piece(shape, sharding) * size_of(tensor_->dtype);
  }

  Route::End end_of(const Sharding& own, const Sharding& other) const {
    return {division_of(tensor_->shape, own, other), prices_->kernel(2 * piece_bytes(tensor_->shape, own))};
  }

  void communicate(Pattern pattern, const Sharding& next) {
    add({RouteStep::Kind::Communicate, pattern, next},
        traffic_->communication(pattern, tensor_->shape, tensor_->dtype, now_, next, prices_->links()));
  }

  void pay(const Prices::Crossing& price) {
    route_.cost += price.whole;
    route_.latency += price.latency;
    route_.on_the_wire += price.on_the_wire;
  }

  void add(RouteStep step, const cost::Communication& communication) {
    const Route::End source = end_of(now_, step.result);
    if (route_.cost == 0) {
      route_.source = source;
    } else if (route_.target.division != Division::Outermost || source.division != Division::Outermost) {
      route_.cost += source.copy;
    }
    route_.target = end_of(step.result, now_);
    pay(prices_->communication(communication));
    if (communication.kind == Pattern::AllReduce) surcharges_.push_back(prices_->surcharge(communication));
    now_ = step.result;
    route_.steps.push_back(std::move(step));
  }

  const ir::Tensor* tensor_;
  const Prices* prices_;
  const Traffic* traffic_;
  Sharding now_;
  ir::ReduceKind pending_;
  Route route_;
  std::vector<Prices::Crossing> surcharges_;
};

/// Tries the ways to combine along `summed` on the way to `to`, and returns the cheapest.
RouteBuilder combined(RouteBuilder start, const Axes& summed, const Sharding& to, ir::ReduceKind pending) {
  // The fields of a state stay together until it is whole.
  const size_t cuttable = to.dims.size() - (ir::field_count(pending) > 1 ? 1 : 0);
  Sharding goal = to;
  if (cuttable < goal.dims.size()) goal.dims.back().clear();
  start.keep(narrowed(start.now(), goal));
  const Sharding scattered =
      cut_towards(start.now(), goal, [&](int axis) { return std::ranges::count(summed, axis) > 0; });
  const Axes left = common(scattered.partial, summed);

  RouteBuilder best = start;
  best.combine(scattered);
  best.keep(narrowed(scattered, goal));
  Sharding whole = best.now();
  whole.partial = without(whole.partial, left);
  best.combine(whole);
  best.move(to);
  const auto consider = [&](RouteBuilder other) {
    other.move(to);
    if (other.route().cost < best.route().cost) best = std::move(other);
  };

  RouteBuilder direct = start;
  direct.merge(goal);
  // Slots take more memory, so they stand in for the library's sum only where they save a communication.
  if (pending != ir::ReduceKind::Sum || direct.communications() < best.communications()) consider(direct);

  if (left.empty() || (pending != ir::ReduceKind::Sum && start.piece_bytes() < kLargeStateBytes)) return best;
  for (size_t d = 0; d < cuttable; ++d) {
    Sharding spread = scattered;
    for (const int axis : left) spread.dims[d].emplace_back(axis);
    spread.partial = without(spread.partial, left);
    RouteBuilder other = start;
    other.combine(spread);
    consider(other);
  }
  return best;
}

}  // namespace

Slots::Slots(const layout::Shape& value_shape, const Sharding& from, const Sharding& to)
    : shape(value_shape), spread(from), collected(to) {
  layout::Cuts cuts;
  for (const int axis : without(from.partial, to.partial)) cuts.emplace_back(axis);
  shape.insert(shape.begin(), layout::part_count(from.mesh.get(), cuts));
  spread.dims.insert(spread.dims.begin(), cuts);
  spread.partial = to.partial;
  collected.dims.emplace(collected.dims.begin());
}

Route plan_route(const ir::Tensor& tensor, const Layout& from, const Sharding& to, const Prices& prices) {
  // Only what was made on every rank is on every rank.
  if (from.sharding.mesh && !to.mesh) return {.cost = Route::kImpossible};
  const bool same_addends = from.sharding.mesh == to.mesh && from.pending == ir::ReduceKind::Sum;
  RouteBuilder builder(tensor, from, prices);
  if (same_addends) builder.zero_fill(to.partial);
  Sharding moved = to;
  moved.partial = same_addends ? common(builder.now().partial, to.partial) : Axes{};
  const Axes summed = without(from.sharding.partial, moved.partial);
  if (summed.empty()) {
    builder.move(moved);
  } else {
    builder = combined(builder, summed, moved, from.pending);
  }
  builder.keep(to);
  return std::move(builder).finish();
}

}  // namespace meshfuse::sharding
