#pragma once

#include <cstdint>
#include <vector>

#include "sharding/reshard/layout.h"
#include "sharding/reshard/prices.h"
#include "sharding/reshard/wire_layout.h"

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
  static constexpr double kImpossible = 1e15;
  /// The tensor as the first communication takes it, or as the last one leaves it.
  struct End {
    Division division = Division::Outermost;
    double copy = 0;  ///< the price of a kernel that packs or unpacks it, should it need one
  };
  std::vector<RouteStep> steps;
  double cost = 0;         ///< as Prices has it; 0 if there is no communication
  double on_the_wire = 0;  ///< the part of that which other compute could hide
  double latency = 0;      ///< the part that it could share with other routes
  End source, target;
};

/// The cheapest route for a value of `tensor`'s shape and dtype. A partial target holds addends.
Route plan_route(const ir::Tensor& tensor, const Layout& from, const layout::Sharding& to,
                 const Prices& prices);

/// The leading dim that a Merge step adds, before and after it travels. It has one *slot* for each piece that
/// is to be combined. On an axis `a` of 4, from a value of [10] that is partial along `a` to one that is cut
/// by it:
///
///   shape [4, 10]     spread [a, None]: each device has its own slot, whole
///                     collected [None, a]: each has its part of every slot, which it then reduces
struct Slots {
  Slots(const layout::Shape& value_shape, const layout::Sharding& from, const layout::Sharding& to);
  layout::Shape shape;
  layout::Sharding spread, collected;
};

}  // namespace meshfuse::sharding
