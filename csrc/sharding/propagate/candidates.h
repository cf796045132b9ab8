#pragma once

#include <vector>

#include "sharding/propagate/edge_costs.h"
#include "sharding/propagate/op_rule.h"
#include "sharding/propagate/preparation.h"

namespace meshfuse::sharding {

/// One way to run an op. The estimates are relative to the op's best strategy, and only guess which uses of a
/// tensor share its reshards. They rank the strategies; the search then adds up the real prices.
struct Strategy {
  OpPlacement placement;
  LayoutId result = 0;
  std::vector<LayoutId> needs;  ///< by operand
  double cost = 0;              ///< of the op itself, as Prices has it
  double upstream = 0;          ///< estimate for the op and all before it
  double downstream = 0;        ///< estimate for all after it
};

/// A layout that some strategy of a consumer needs, and the estimate for all else that it entails.
struct Demand {
  LayoutId need = 0;
  double rest = 0;  ///< for the consumer, its other operands, and all after it
};

/// One place where a tensor is read.
struct Use {
  Edge edge;
  std::vector<Demand> demands;  ///< best first
};

/// What the search chooses from. The results of a factored call have the same placements in the same order,
/// and only the first of them uses the operands and has a cost.
struct Candidates {
  std::vector<std::vector<Strategy>> strategies;  ///< by tensor; never empty
  std::vector<std::vector<Use>> uses;             ///< by tensor, in graph order
};

/// Sweeps forward and backward through the program, offering each op the layouts of its neighbours
/// and keeping the few strategies with the best estimates.
Candidates find_candidates(const PreparedProgram& program, LayoutTable& layouts, const EdgeCosts& costs);

/// The *outlook* of a use: what it and all after it are estimated to cost, if the tensor exists in the
/// layouts `held`. That is the least, over its demands, of the move to the layout demanded plus the rest.
double outlook(const Use& use, std::span<const LayoutId> held, const EdgeCosts& costs);

}  // namespace meshfuse::sharding
