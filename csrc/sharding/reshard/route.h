#pragma once

#include <cstdint>
#include <vector>

#include "sharding/reshard/layout.h"
#include "sharding/reshard/traffic.h"

namespace meshfuse::sharding {

struct RouteStep {
  enum class Kind : std::uint8_t {
    Keep,         ///< a Reshard op
    ZeroFill,     ///< a Gather, by which the last cuts of one dim become partial axes
    Communicate,  ///< a Communicate op
    Merge,  ///< the pieces along some partial axes travel as slots of a new dim, and a Reduce combines them
  };
  Kind kind = Kind::Keep;
  ir::CommunicationKind communication = ir::CommunicationKind::Exchange;
  layout::Sharding result;
};

/// How a tensor gets from one layout to another.
struct Route {
  static constexpr double kImpossible = 1e14;
  std::vector<RouteStep> steps;
  /// Bytes that the busiest device receives, plus a little for each communication; 0 if there is none.
  double cost = 0;
};

/// The cheapest route for a value of `tensor`'s shape and dtype. A partial target holds addends.
Route plan_route(const ir::Tensor& tensor, const Layout& from, const layout::Sharding& to,
                 const Traffic& traffic);

/// The leading dim that a Merge step adds, before and after it travels.
struct Slots {
  Slots(const layout::Shape& value_shape, const layout::Sharding& from, const layout::Sharding& to);
  layout::Shape shape;
  layout::Sharding spread, collected;
};

}  // namespace meshfuse::sharding
