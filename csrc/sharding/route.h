#pragma once

#include <cstdint>
#include <vector>

#include "sharding/layout.h"
#include "sharding/traffic.h"

namespace meshfuse {

struct RouteStep {
  enum class Kind : std::uint8_t {
    Keep,         ///< a Reshard op
    ZeroFill,     ///< a Gather, by which the last cuts of one dim become partial axes
    Communicate,  ///< a Communicate op
    Merge,  ///< the pieces along some partial axes travel as slots of a new dim, and a Reduce combines them
  };
  Kind kind = Kind::Keep;
  ir::CommunicationKind communication = ir::CommunicationKind::Exchange;
  ir::Sharding result;
};

/// How a tensor gets from one layout to another.
struct Route {
  static constexpr double kImpossible = 1e14;
  std::vector<RouteStep> steps;
  /// Bytes that the busiest device receives, plus a little for each communication; 0 if there is none.
  double cost = 0;
};

/// The cheapest route for a value of `tensor`'s shape and dtype. A partial target holds addends.
Route plan_route(const ir::Tensor& tensor, const Layout& from, const ir::Sharding& to,
                 const Traffic& traffic);

/// The leading dim that a Merge step adds, before and after it travels.
struct Slots {
  Slots(const ir::Shape& value_shape, const ir::Sharding& from, const ir::Sharding& to);
  ir::Shape shape;
  ir::Sharding spread, collected;
};

}  // namespace meshfuse
