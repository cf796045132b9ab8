#pragma once

#include <unordered_map>

#include "lower/kernel_ir.h"

namespace meshfuse::lower {

/// A stage's loops, sorted by how a thread runs them. Its last unrolled loops and its lanes are the
/// *tile*: all of a tile's loads are issued before any is used.
struct LoopNest {
  struct Sequential {
    Expr variable;
    bool unrolled;
    layout::RootSet roots;
    schedule::Prefetch prefetch;
  };
  std::array<LaunchDimension, 6> launch;  ///< as the stage counts its threads off
  std::vector<Sequential> sequential;
  std::vector<Expr> unrolled;                    ///< of the tile
  Expr lane;                                     ///< 0 if nothing is vectorized
  std::vector<layout::AxisId> vectorized_roots;  ///< innermost first
  /// Holds in one of the threads that differ only along launch dims that the stage does not use.
  Expr leader = 1;
  layout::LoopIndexing indexing;
  /// For each variable of the tile, the roots that it moves.
  std::unordered_map<Expr, layout::RootSet> moves;
  /// For each variable, the roots that its axis was made of.
  std::unordered_map<Expr, layout::RootSet> covers;

  /// The tile's variables that move any of these roots, always ending with the lane or 0.
  std::vector<Expr> tile_over(layout::RootSet roots) const;
  std::vector<Expr> whole_tile() const;
  /// The unrolled loops around the tile, then the tile: what indexes registers that outlive the stage.
  std::vector<Expr> all_unrolled() const;
};

/// Gives the kernel its launch dims, wide enough for every stage.
std::array<LaunchDimension, 6> launch_dimensions(const schedule::KernelSchedule& schedule);

/// By stage. Stages that run the same axis use the same variable.
std::vector<LoopNest> loop_nests(const schedule::KernelSchedule& schedule,
                                 const std::array<LaunchDimension, 6>& launch);

}  // namespace meshfuse::lower
