#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "symbolic/expr.h"

// Questions about all values of some variables at once, for one call's sizes.
namespace meshfuse {

/// The value in the call at hand of an expression that has no variables.
using UniformValue = std::function<int64_t(const Expr&)>;

struct RangeVerdict {
  bool proved = false;
  std::optional<int64_t> counterexample;  ///< a value outside the range; with neither, the search gave up
};

/// Whether `e` lies in `allowed` wherever `condition` holds.
RangeVerdict check_range(const Expr& e, const Expr& condition, Interval allowed,
                         const UniformValue& value_of);

/// The share of all values of its variables for which `condition` holds. It is exact for bounds on loops, and
/// an estimate within about 1% for a pattern that repeats many times. A variable in `shortened` never takes
/// its last value.
double share_where(const Expr& condition, const UniformValue& value_of, std::span<const Expr> shortened = {});

}  // namespace meshfuse
