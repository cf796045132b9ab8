#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace meshfuse::ops {

class Builder;

/// One call of a tensor's methods. Positions count device axes too.
struct AxisCall {
  layout::DomainStep step;
  std::optional<int> mesh_axis;  ///< on a Parallelize, which then makes a device axis
  bool sets_allocation = false;  ///< in place of a step

  bool places() const { return mesh_axis || sets_allocation; }
};

/// What a tensor's method calls come to.
struct AxisMeaning {
  std::vector<std::vector<layout::Cut>> cuts;  ///< by dim; empty if there is no device axis
  std::optional<layout::Allocation> allocation;
  std::vector<layout::DomainStep> hand_schedule;
};

/// Separates the device axes from the steps on what a device holds. Refuses an axis that is no shard.
AxisMeaning interpret_axis_calls(Builder& builder, const layout::Shape& shape, const layout::Mesh* mesh,
                                 std::span<const AxisCall> calls);

}  // namespace meshfuse::ops
