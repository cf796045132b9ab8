#pragma once

#include <span>

#include "dataflow/kernel_context.h"
#include "vectorize/access_width.h"
#include "vectorize/projection.h"

namespace meshfuse::vectorize {

/// Puts the projection's findings about one loop nest into words. It records no guard.
class WidthExplainer {
 public:
  /// `chain` holds the roots that the vectorized loop steps through, innermost first.
  WidthExplainer(const dataflow::KernelContext& context, std::span<const layout::AxisId> chain);

  /// `lanes` is the access as the nest makes it, and `width` what it was given.
  AccessWidth explain(const dataflow::Access& access, const LaneAccess& lanes, int width) const;

 private:
  std::string reason(const dataflow::Access& access, const LaneAccess& lanes,
                     const AccessWidth& verdict) const;

  const dataflow::KernelContext& context_;
  layout::Domain domain_;
  layout::AxisId loop_;         ///< the chain as one axis
  layout::LoopIndexing along_;  ///< that axis
};

}  // namespace meshfuse::vectorize
