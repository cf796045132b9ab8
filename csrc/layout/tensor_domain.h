#pragma once

#include "layout/domain.h"

namespace meshfuse::layout {

/// A tensor's logical and allocation domains, as one graph of axes. Its roots are the logical domain. Device
/// splits lead from those to the dims that a device holds, and the allocation's steps from those to the
/// stored axes. A kernel's loop domain goes on from either, and finds its coordinates by inverting these
/// transforms.
///
///   [10, 48] with shard=[dp, None], stored in blocks of 16 columns
///   logical   {10}          {48}
///   local     dp{2}  {5}    {48}
///   stored           {5}    {3} {16}
struct TensorDomain {
  explicit TensorDomain(const LocalLayout& layout);

  Domain domain;
  std::vector<AxisId> local;    ///< by dim
  std::vector<AxisId> stored;   ///< by stored axis
  std::vector<AxisId> devices;  ///< those that cut a dim
  std::vector<AxisId> pending;  ///< device axes along which the pieces are still to be combined

  /// The allocation domain: the stored axes in `order`, each device axis before the first of those of its
  /// dim.
  std::vector<AxisId> allocation(std::span<const int> order) const;
};

}  // namespace meshfuse::layout
