#pragma once

#include <span>
#include <vector>

#include "schedule/access_width.h"
#include "schedule/kernel_schedule.h"
#include "schedule/projection.h"

// The vectorization helper. A thread owns V consecutive loop elements, its *lanes*; each access moves
// them in pieces of its own widest safe width.
namespace meshfuse {

/// The roots whose index, or whose being in range, changes with a loop's variable.
ir::RootSet roots_moved_by(const Expr& variable, const ir::Domain& domain, const ir::LoopIndexing& indexing);

/// An access as a loop nest makes it. A load is only predicated on the roots that it depends on.
LaneAccess project_access(const KernelProblem& problem, const Access& access,
                          const ir::LoopIndexing& indexing, const Expr& lane);

/// Whether to vectorize along some roots, and how.
struct VectorProposal {
  int64_t lanes = 1;        ///< V: no more than some access achieves
  Expr head;                ///< elements before the first vector, which align the widest access
  std::vector<int> widths;  ///< of the accesses that make up the bulk of the traffic

  /// Widens some of those accesses, and narrows none.
  bool improves_on(const VectorProposal& other) const;
};

/// For vectors along `roots` (outermost first), merged and peeled. A head is proposed only if
/// `may_peel_head`, and only where it is an improvement.
VectorProposal propose_vectors(const SchedulingContext& context, std::span<const ir::AxisId> roots,
                               bool may_peel_head);

/// Runs of neighbouring axes that every access, written over those axes, steps through as if they were one.
std::vector<std::vector<ir::AxisId>> coalesce_axes(const KernelProblem& problem, const ir::Domain& domain,
                                                   std::span<const ir::AxisId> axes,
                                                   std::span<const Access> accesses);

/// The projected extent behind a width, and the reason for it in words. `chain` holds the roots that
/// the vectorized loop steps through, innermost first.
AccessWidth explain_width(const SchedulingContext& context, const Access& access,
                          std::span<const ir::AxisId> chain, int width, int64_t lanes);

}  // namespace meshfuse
