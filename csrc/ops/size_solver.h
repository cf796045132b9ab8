#pragma once

#include "ir/graph.h"
#include "meshfuse/size.h"

namespace meshfuse {

/// Finds the sizes that a caller leaves out: by linear equations, and last from the defaults. It starts
/// with the equalities that the program requires, so of two dims that must be equal, either will do.
class SizeSolver {
 public:
  static constexpr int64_t kUnknown = -1;

  explicit SizeSolver(const ir::Graph& graph);

  /// Says that `size` is `values[position]`, a known value past the dims. It is tried before the equalities.
  void add_observation(const Expr& size, int position);

  /// Writes the dims, in order, to the start of `values`; kUnknown for one that nothing determines.
  /// Refuses unknown names and negative sizes. Allocates nothing.
  void solve(const SizeValues& given, std::span<int64_t> values) const;

 private:
  /// offset + the sum of coefficient * value = 0.
  struct Equation {
    int64_t offset = 0;
    std::vector<std::pair<int, int64_t>> terms;
  };

  /// For `sum` = 0. Nothing if it is constant, or not linear in the dims.
  std::optional<Equation> equation_of(const Expr& sum) const;
  void propagate(std::span<int64_t> values) const;

  const std::vector<ir::DimDeclaration>& dims_;
  std::vector<Equation> equations_;
  std::ptrdiff_t observation_count_ = 0;
};

}  // namespace meshfuse
