#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "meshfuse/planner.h"

namespace meshfuse {

struct SplitOptions {
  /// The most bytes that a rank should hold between the passes; by default, whatever is fastest. One that
  /// cannot be met is refused, but for 0, which asks for the fewest.
  std::optional<std::int64_t> saved_bytes;
  /// Those for which the choice is made; dims that are left out take their defaults. The passes run at any.
  SizeValues sizes;
  LinkModel links;
};

/// A program with `grad`, as two that an Executor each can run at different times.
struct ForwardAndBackward {
  /// Gives the outputs that need no gradient, and the saved tensors.
  Fusion forward;
  /// Gives all other outputs. Each of the two takes only those of the program's inputs that it needs, so a
  /// cotangent need not exist before this one runs.
  Fusion backward;
  /// The outputs of `forward` that `backward` takes, under the same names and in the same shardings.
  std::vector<std::string> saved;
  std::int64_t saved_bytes = 0;  ///< on the rank that holds most, without the program's own outputs
};

/// For frameworks that run the two passes apart. Refuses a program in which no output needs `grad`.
MESHFUSE_API ForwardAndBackward split_passes(const Fusion& fusion, const SplitOptions& options = {});

/// The backward pass for a call in which some results went unused. The inputs that are cotangents are listed
/// in `given` or in `absent`. Nothing is computed from those that are absent, and an output that no given one
/// reaches is left out. The saved tensors are the same, though fewer may be taken.
MESHFUSE_API Fusion restrict_backward(const Fusion& backward, const std::vector<std::string>& given,
                                      const std::vector<std::string>& absent);

}  // namespace meshfuse
