#pragma once

#include <optional>
#include <vector>

#include "ir/dim_mapping.h"
#include "ir/op_info.h"
#include "sharding/propagate/call_rule.h"
#include "sharding/propagate/pending_sums.h"
#include "sharding/reshard/layout.h"
#include "symbolic/guards.h"

namespace meshfuse::sharding {

/// How the work of one op is divided among devices.
struct OpPlacement {
  /// Has the result's dims and then those that the op combines away. Along its partial axes the op
  /// carries its operands' pending sums. For a factored call it has one dim for each factor.
  layout::Sharding work;
  int carriers = 0;  ///< which of `Linearity::carriers` hold those sums
  bool operator==(const OpPlacement&) const = default;
};

/// `first`, with the cuts and pending sums of `second` whose axes it leaves free.
OpPlacement filled_from(OpPlacement first, const OpPlacement& second);

/// Translates between an op's placements and the layouts of its operands and result. It knows the
/// op by its dim links and its linearity, or else leaves it to a CallRule.
class OpRule {
 public:
  OpRule(const ir::Graph& graph, ir::TensorId tensor, const PendingSums& sums, Guards& guards);

  OpPlacement replicated_on(std::shared_ptr<const layout::Mesh> mesh) const;
  /// Placements that leave an operand where it is, or nearly so.
  std::vector<OpPlacement> following_operand(int position, const Layout& layout) const;
  /// For a batched matmul: `placement` with the axes that cut its matrices cutting a batch dim instead.
  /// That can take all-to-alls in place of all-gathers, though no neighbour lies that way.
  std::vector<OpPlacement> over_batches(const OpPlacement& placement) const;
  /// The placement that yields `layout`, but for partial axes that the op cannot carry.
  OpPlacement yielding(const Layout& layout) const;

  Layout result_of(const OpPlacement& placement) const;
  /// The layout in which a device holds what its work reads of an operand.
  Layout need_of(const OpPlacement& placement, int position) const;
  /// Whether carrying pending sums through the op may change the result's last bits.
  bool reorders_sums() const { return !linearity_.exact; }
  /// Nothing unless the op is a factored call.
  const std::optional<CallRule>& call() const { return call_; }

 private:
  /// What to do with cuts that a reshape, slice or concat cannot carry over.
  enum class Fallback : std::uint8_t { Gather, ChunkResult, ChunkOperand };

  /// The partial axes of `sharding` along which the op may work on addends, and leave their sum for later.
  Axes carriable(const layout::Sharding& sharding) const;
  /// Returns whether it took the fallback.
  bool map_forward(const ir::DimLink& link, int position, const layout::Sharding& operand, Fallback fallback,
                   OpPlacement& placement) const;

  const ir::Graph* graph_;
  const ir::Tensor* tensor_;
  Guards* guards_;
  ir::Linearity linearity_;
  layout::Sharding addends_;
  /// By operand. A dim that is combined away is a Same link to a dim of the work past the result's.
  std::vector<std::vector<ir::DimLink>> links_;
  size_t work_rank_;
  std::optional<CallRule> call_;
};

}  // namespace meshfuse::sharding
