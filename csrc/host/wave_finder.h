#pragma once

#include "host/program.h"
#include "symbolic/guards.h"

namespace meshfuse::host {

/// Sorts consecutive kernels into *waves*: each needs only the waves before it, and its own kernels need no
/// order. Waves are as early, and so as few, as they can be, except where that would keep much more workspace
/// in use at once.
///
///   s0 = sum(a)   y0 = a / s0   s1 = sum(b)   y1 = b / s1        gives {s0, s1}, {y0, y1}
class WaveFinder {
 public:
  WaveFinder(const Program& program, const Guards& guards);

  /// For the steps [first, end).
  std::vector<std::vector<StepId>> waves(StepId first, StepId end) const;

 private:
  /// The end of the steps from `first` on that may be reordered together.
  StepId end_within_budget(StepId first, StepId end) const;
  void add_waves(StepId first, StepId end, std::vector<std::vector<StepId>>& waves) const;
  /// Whether the step fills a part of the same tensor as the step before it.
  bool continues(StepId id) const;

  const Program& program_;
  const Guards& guards_;
  std::vector<StepId> first_use_, last_use_;  ///< by buffer
};

}  // namespace meshfuse::host
