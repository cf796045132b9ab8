#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/target.h"

namespace meshfuse {

/// What MESHFUSE_DISABLE can switch off, under these names.
struct Features {
  bool overlap = true;     ///< collectives run on a stream of their own
  bool reordering = true;  ///< steps leave the program's order so that compute hides collectives
  bool grouping = true;    ///< several collectives share a launch
  bool batching = true;    ///< independent kernels share a launch
  bool clusters = true;    ///< the blocks of a cluster share a long row
  bool prefetch = true;    ///< a kernel copies its next rows to shared memory while it computes
  bool tiles = true;     ///< accesses in different orders, and reductions beside them, meet in shared memory
  bool folding = true;   ///< a merge of states, or a pick from each row, runs inside a neighbouring kernel
  bool in_place = true;  ///< in a call with memory on demand, a kernel writes over what it reads last
  bool fp8_matmuls = true;        ///< the library multiplies fp8 operands as they are, and not cast to f16
  bool row_scales = true;         ///< it also applies a scale to each row and column of such a product
  bool fused_collectives = true;  ///< with peer memory, kernels do small collectives themselves
  bool chunked_matmuls = true;    ///< with peer memory, a matmul runs a peer's rows while the next are copied
  bool fused_attention = true;    ///< attention is one step of cuDNN's, and not matmuls and a softmax
  bool replay_order =
      true;  ///< a CUDA graph that uses peer memory waits for other such calls, and they for it

  /// What MESHFUSE_FORCE can demand at sizes where the model of time would not choose it, for tests.
  struct Forced {
    bool fused_collectives = false;  ///< wherever they fit
    bool two_shots = false;          ///< for every fused all-reduce of elements
    bool turns = false;              ///< a kernel that talks to its peers has two blocks, which take turns
    bool chunked_matmuls = false;
  };
  Forced forced;

  /// All that MESHFUSE_DISABLE takes.
  static std::vector<std::string_view> names();
  /// Refuses a name that it does not know.
  static Features from_environment();
  /// The target as planners may see it, without the abilities that are off.
  Target applied_to(Target target) const;
  /// The names of those that are off, as the variable would list them.
  std::string disabled() const;
  /// Likewise for MESHFUSE_FORCE.
  std::string forced_names() const;
};

}  // namespace meshfuse
