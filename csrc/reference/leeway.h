#pragma once

#include <cmath>
#include <cstdint>

#include "reference/random_bits.h"

namespace meshfuse::reference {

/// Moves each result that a device may round differently (a sum, a function such as exp) to one end of
/// what is allowed. Each evaluation with such moves is a *trial*. A few show how far that freedom carries to
/// each output element.
class Leeway {
 public:
  /// Trial 0 moves nothing, 1 moves everything up, 2 down, and the later ones at random.
  explicit Leeway(int trial = 0) : trial_(trial) {}

  bool is_active() const { return trial_ != 0; }

  double move(double value, double allowed_error) {
    if (!is_active() || !std::isfinite(allowed_error)) return value;
    const bool up = trial_ == 1 || (trial_ > 2 && (split_mix(trial_, draws_++) & 1) != 0);
    return up ? value + allowed_error : value - allowed_error;
  }

 private:
  int trial_;
  std::uint64_t draws_ = 0;
};

}  // namespace meshfuse::reference
