#pragma once

#include <string>
#include <vector>

#include "harness/draws.h"
#include "layout/sharding.h"

namespace meshfuse::harness {

using Extents = std::vector<int64_t>;

/// A random program `y = layout ops of x`, together with what it means in plain integers. It uses no
/// expression, dim mapping or layout function of the compiler.
struct LayoutChain {
  std::string program;
  int rank = 0;
  int element_bytes = 4;
  Extents shape;  ///< of y
  /// For each element of y, row-major: where this rank has it in x, in elements from an aligned base.
  /// kPadding where it is not from x.
  std::vector<int64_t> address_in_x;
  static constexpr int64_t kPadding = -1;

  /// `with_output` is false to leave the last line to the caller.
  static LayoutChain draw(Draws& draws, bool with_output = true);
};

/// The indices of a dim that a coordinate holds under the given cuts, ascending.
std::vector<int64_t> held_indices(int64_t extent, const std::vector<layout::Cut>& cuts,
                                  const Extents& mesh_sizes, const Extents& coordinate);

int64_t volume(const Extents& shape);

}  // namespace meshfuse::harness
