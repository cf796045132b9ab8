#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "meshfuse/parallel_type.h"

namespace meshfuse::layout {

/// One transform of a list of axes that starts as a device's dims. Positions are already in range.
struct DomainStep {
  enum class Kind : std::uint8_t { Split, OuterSplit, Merge, Reorder, Parallelize };
  Kind kind = Kind::Split;
  int axis = 0;
  std::int64_t factor = 0;
  std::vector<int> order;
  ParallelType parallel = ParallelType::Serial;
  std::string origin;
  bool splits() const { return kind == Kind::Split || kind == Kind::OuterSplit; }
  bool operator==(const DomainStep&) const = default;
};

/// Applies a step to a list of anything that stands for axes. `split` gives the outer and the inner part of
/// one, and `merge` one for two.
template <typename Axis, typename Split, typename Merge>
void apply_step(const DomainStep& step, std::vector<Axis>& axes, const Split& split, const Merge& merge) {
  const auto at = axes.begin() + step.axis;
  switch (step.kind) {
    case DomainStep::Kind::Split:
    case DomainStep::Kind::OuterSplit: {
      const auto [outer, inner] = split(*at);
      *at = inner;
      axes.insert(at, outer);
      break;
    }
    case DomainStep::Kind::Merge:
      *at = merge(at[0], at[1]);
      axes.erase(at + 1);
      break;
    case DomainStep::Kind::Reorder: {
      const std::vector<Axis> before = axes;
      for (size_t i = 0; i < axes.size(); ++i) axes[i] = before[step.order[i]];
      break;
    }
    case DomainStep::Kind::Parallelize: break;
  }
}

/// For each axis that the steps leave, the dim that it is; nothing for a part of one, or a merge of several.
inline std::vector<std::optional<int>> dims_of_stored_axes(int rank, std::span<const DomainStep> steps) {
  using Dim = std::optional<int>;
  std::vector<Dim> axes(rank);
  for (int dim = 0; dim < rank; ++dim) axes[dim] = dim;
  for (const DomainStep& step : steps)
    apply_step(step, axes, [](Dim) { return std::pair<Dim, Dim>(); }, [](Dim, Dim) { return Dim(); });
  return axes;
}

}  // namespace meshfuse::layout
