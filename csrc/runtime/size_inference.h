#pragma once

#include "runtime/program.h"

namespace meshfuse {

/// Finds the sizes that a caller leaves out: from the unsharded dims of the rank's inputs, from the
/// equalities that the program requires, and last from the defaults. A shard's extent is never used.
class SizeInference {
 public:
  SizeInference(const Program& program, int rank);

  /// Writes the sizes into `signature`, which has the inputs' extents already. Allocates nothing.
  void run(const SizeValues& given, Signature& signature) const;

 private:
  /// offset + the sum of coefficient * signature value = 0.
  struct Equation {
    int64_t offset = 0;
    std::vector<std::pair<int, int64_t>> terms;
  };

  /// For `sum` = the signature's value at `extent`, or else = 0. Skips a sum that is not linear in the dims.
  void add_equation(const Expr& sum, std::optional<int> extent);
  void solve(std::span<int64_t> values) const;

  const Program& program_;
  int rank_;
  std::vector<Equation> equations_;
};

}  // namespace meshfuse
