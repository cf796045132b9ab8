#pragma once

#include <optional>

#include "lower/kernel_ir.h"
#include "symbolic/box_search.h"

namespace meshfuse::lower {

/// Every access of a finished kernel to global and shared memory, with all that decides whether it happens.
/// It outlives the kernel IR, so that any call of the plan can be asked about.
class MemoryAccesses {
 public:
  MemoryAccesses() = default;
  explicit MemoryAccesses(const Kernel& kernel);

  int size() const { return static_cast<int>(accesses_.size()); }
  /// How many are proved to stay in their buffers, for all threads and any gathered index, in this call.
  /// Throws InternalError for one that is shown not to.
  int prove_in_bounds(const Bindings& call) const;

  struct Traffic {
    dataflow::BufferId buffer;
    bool writes;
    double bytes;
  };
  /// What all threads together move, for each access to global memory. Gathered indices count as spread
  /// evenly.
  std::vector<Traffic> traffic(const Bindings& call) const;

 private:
  struct Access {
    std::string name;
    std::optional<dataflow::BufferId> buffer;  ///< nothing in shared memory
    AccessMask mask;
    Expr first;  ///< in elements, as `reach` is
    int64_t elements;
    int element_bytes;
    layout::Reach reach;
    Expr condition;
    std::vector<Expr> loop_extents;  ///< of the launch, and of the loops around it
  };

  void collect(const Kernel& kernel, const Block& block, const Expr& condition,
               std::vector<Expr>& loop_extents);
  UniformValue values_in(const Bindings& call) const;

  std::vector<Access> accesses_;
  std::vector<Expr> gathered_;  ///< variables that hold a gathered index
  Substitution size_arguments_;
};

}  // namespace meshfuse::lower
