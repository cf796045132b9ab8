#pragma once

#include "compile/program.h"
#include "ops/size_solver.h"

namespace meshfuse {

/// Finds the sizes that a caller leaves out: from the unsharded dims of the rank's inputs, from the
/// equalities that the program requires, and last from the defaults. A shard's extent is never used.
class SizeInference {
 public:
  SizeInference(const compile::Program& program, int rank);

  /// Writes the sizes into `signature`, which has the inputs' extents already. Allocates nothing.
  void run(const SizeValues& given, compile::Signature& signature) const;

 private:
  const compile::Program& program_;
  int rank_;
  SizeSolver solver_;
};

}  // namespace meshfuse
