#pragma once

#include "symbolic/expr.h"
#include "symbolic/guards.h"

namespace meshfuse::vectorize {

/// One thread's view of an access while its lane variable runs over a vector.
struct LaneAccess {
  Expr offset;  ///< in elements
  Expr predicate;
  Expr address;  ///< of element 0, in bytes
  int element_bytes = 1;
  Expr lane;                     ///< a variable whose extent is a power of two, or 0
  bool gathers_by_lane = false;  ///< each lane has an index of its own, which it must check
};

/// Why an access is no wider.
enum class Obstacle : std::uint8_t { None, NotAdjacent, Predicate, Misaligned };

/// What stands in the way of moving each aligned group of `width` lanes at once.
Obstacle obstacle_to(const LaneAccess& access, int64_t width, Guards& guards);

/// The widest power of two, up to `max_bytes` worth, that nothing stands in the way of.
int widest_safe(const LaneAccess& access, int max_bytes, Guards& guards);

}  // namespace meshfuse::vectorize
