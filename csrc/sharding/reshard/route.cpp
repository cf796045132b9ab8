#include "sharding/reshard/route.h"

#include <algorithm>
#include <optional>

namespace meshfuse::sharding {
namespace {

using layout::Sharding;
using Pattern = ir::CommunicationKind;

/// Small, so that bytes decide and the number of communications settles near ties.
constexpr double kBytesPerCommunication = 16;
/// An all-reduce is a reduce-scatter and an all-gather, and beats them only if no op could run in between.
constexpr double kSecondHalfOfAllReduce = kBytesPerCommunication - 0.005;
/// Below this, states are merged in one step, which moves more bytes than scattering and then gathering.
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
  RouteBuilder(const ir::Tensor& tensor, const Layout& from, const Traffic& traffic)
      : tensor_(&tensor), traffic_(&traffic), now_(from.sharding), pending_(from.pending) {}

  const Sharding& now() const { return now_; }
  const Route& route() const { return route_; }
  double piece_bytes() const { return bytes(traffic_->largest_piece(tensor_->shape, now_)); }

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
    add({RouteStep::Kind::Communicate, pattern_of(shape, now_, next), next},
        traffic_->most_lacking(shape, now_, next));
  }

  /// Combines the pieces along the partial axes that `next` lacks, which it may cut dims by.
  void combine(const Sharding& next) {
    if (next == now_) return;
    const Axes summed = without(now_.partial, next.partial);
    if (pending_ != ir::ReduceKind::Sum || !library_sums(tensor_->dtype)) return merge(next);
    double devices = 1;
    for (const int axis : summed) devices *= static_cast<double>(now_.mesh->axes[axis].size);
    const double shares = traffic_->largest_piece(tensor_->shape, now_) * (devices - 1) / devices;
    if (next.dims == now_.dims) {
      route_.cost += kSecondHalfOfAllReduce;
      return add({RouteStep::Kind::Communicate, Pattern::AllReduce, next}, 2 * shares);
    }
    for (size_t d = 0; d < next.dims.size(); ++d) {
      if (next.dims[d] == now_.dims[d]) continue;
      if (!traffic_->guards().holds(layout::cuts_evenly(tensor_->shape[d], next.mesh.get(), next.dims[d])))
        return merge(next);
    }
    add({RouteStep::Kind::Communicate, Pattern::ReduceScatter, next}, shares);
  }

  /// As `combine`, for any `next` and any kind of state.
  void merge(const Sharding& next) {
    const Slots slots(tensor_->shape, now_, next);
    // The extra element makes the library's sum win a tie.
    add({RouteStep::Kind::Merge, pattern_of(slots.shape, slots.spread, slots.collected), next},
        traffic_->most_lacking(slots.shape, slots.spread, slots.collected) + 1);
  }

 private:
  double bytes(double elements) const { return elements * size_of(tensor_->dtype); }

  void add(RouteStep step, double elements) {
    now_ = step.result;
    route_.steps.push_back(std::move(step));
    route_.cost += bytes(elements) + kBytesPerCommunication;
  }

  const ir::Tensor* tensor_;
  const Traffic* traffic_;
  Sharding now_;
  ir::ReduceKind pending_;
  Route route_;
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
  // Slots take more memory and a kernel, so they must save more than one communication's overhead.
  if (pending != ir::ReduceKind::Sum || direct.route().cost + kBytesPerCommunication < best.route().cost)
    consider(direct);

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

Route plan_route(const ir::Tensor& tensor, const Layout& from, const Sharding& to, const Traffic& traffic) {
  // Only what was made on every rank is on every rank.
  if (from.sharding.mesh && !to.mesh) return {.cost = Route::kImpossible};
  const bool same_addends = from.sharding.mesh == to.mesh && from.pending == ir::ReduceKind::Sum;
  RouteBuilder builder(tensor, from, traffic);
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
  return builder.route();
}

}  // namespace meshfuse::sharding
