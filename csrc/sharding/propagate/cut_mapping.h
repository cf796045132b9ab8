#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/dim_mapping.h"
#include "layout/cuts.h"
#include "symbolic/guards.h"

namespace meshfuse::sharding {

/// Carries cuts across one link of an op so that each device keeps the same elements.
///
/// It first reads each cut as one digit of the row-major position, and looks for the dim that holds that
/// digit on the other side. Take a reshape of [4, 6] on an axis `a` of 2:
///
///   cut          position p is on       reshaped to [24]   reshaped to [2, 12]
///   [a, None]    p / 12 % 2             [a]                [a, None]
///   [None, a]    p / 3 % 2              [cyclic(a, 3)]     [None, cyclic(a, 3)]
///
/// A slice keeps a digit if it starts on a whole round of it. Where no digit serves, chunks of the outermost
/// dim become a window: `slice(x, 0, 1, n)` of `[a]` lies as `window(a, i + 1 of n)`.
class CutMapping {
 public:
  CutMapping(const ir::DimLink& link, const layout::Shape& operand, const layout::Shape& result,
             const layout::Mesh* mesh, Guards& guards);

  /// The cuts of the link's result dims, given those of its operand dims. Nothing if no cuts say that.
  std::optional<std::vector<layout::Cuts>> forward(std::span<const layout::Cuts> operand_cuts) const;
  /// The inverse. Under the answer a device holds all that its piece of the result reads.
  std::optional<std::vector<layout::Cuts>> backward(std::span<const layout::Cuts> result_cuts) const;

 private:
  /// A cut seen as one digit of the index: index i is on coordinate `i / stride % size`.
  struct Digit {
    int axis;
    Expr stride;
  };
  using Digits = std::vector<Digit>;

  std::optional<std::vector<layout::Cuts>> map(std::span<const layout::Cuts> cuts, bool forward) const;
  std::optional<std::vector<layout::Cuts>> map_digits(std::span<const layout::Cuts> cuts, bool forward) const;
  std::optional<layout::Cuts> map_window(const layout::Cuts& cuts, bool forward) const;
  std::optional<Digits> digits_of(const layout::Cuts& cuts, Expr extent) const;
  std::optional<layout::Cuts> cuts_of(Digits digits, Expr extent) const;
  bool divides(const Expr& divisor, const Expr& e) const;
  int64_t size(int axis) const { return mesh_->axes[axis].size; }

  const ir::DimLink* link_;
  layout::Shape operand_, result_;  ///< the extents of the link's dims
  const layout::Mesh* mesh_;
  Guards* guards_;
};

}  // namespace meshfuse::sharding
