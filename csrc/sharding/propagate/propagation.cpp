// Propagation chooses how every op is divided among devices. Take an axis `a`, and
//
//   x = input(f32, [m, k], shard=[None, a])
//   w = input(f32, [k, n], shard=[a, None])
//   output(relu(matmul(x, w)), shard=[a, None])
//
//   preparation   restates the program, so that data need only move between an op and its operand
//   candidates    lists a few *strategies* for each op. The matmul may cut k, which takes x and w as they lie
//                 and leaves a pending sum; or it may cut m, which needs other layouts of both
//   search        picks one for each op, by the predicted time of the ops and of the moves between them:
//                 say k for the matmul, and m for the relu
//   supply        says which layout of a tensor each needed one is made from: [a, None] from the pending sum
//   rewrite       adds the ops of the *route* between those two, here one reduce-scatter
#include "sharding/propagate/propagation.h"

#include <algorithm>

#include "sharding/propagate/ordering_placements.h"
#include "sharding/propagate/rewrite.h"
#include "sharding/propagate/search.h"

namespace meshfuse::sharding {
namespace {

/// What a symbolic dim counts as in the first try, which holds for all sizes if it moves no data. Most mesh
/// axes divide it.
constexpr int64_t kNominalSize = 1680;

/// What becomes of communication that the program did not ask for. To avoid it is to price it out of reach.
enum class Unasked : std::uint8_t { Allowed, Avoided, Refused };

/// Whether any route that the supplies take moves data.
bool any_communicates(const std::vector<Supply>& supplies, LayoutTable& layouts) {
  for (ir::TensorId id = 0; id < std::ssize(supplies); ++id) {
    for (const auto& [need, from] : supplies[id]) {
      const auto moves_data = [](const RouteStep& step) {
        return step.kind == RouteStep::Kind::Communicate || step.kind == RouteStep::Kind::Merge;
      };
      if (need != from && std::ranges::any_of(layouts.route(id, from, need).steps, moves_data)) return true;
    }
  }
  return false;
}

/// With `only_if_silent`, nothing for a plan that communicates.
std::optional<ir::Graph> propagate_at(const PreparedProgram& program, Unasked unasked, const Prices& prices,
                                      bool only_if_silent = false) {
  LayoutTable layouts(program.graph, prices);
  const EdgeCosts costs(program.graph, layouts, unasked != Unasked::Allowed);
  const Candidates candidates = find_candidates(program, layouts, costs);
  const std::vector<Strategy> chosen = choose_strategies(program.graph, candidates, costs);
  if (unasked == Unasked::Refused) refuse_unasked_communication(program.graph, chosen, layouts);
  const std::vector<Supply> supplies = plan_supplies(candidates, chosen, layouts, program.graph);
  if (only_if_silent && any_communicates(supplies, layouts)) return std::nullopt;
  for (ir::TensorId id = 0; only_if_silent && id < program.graph.size(); ++id) {
    if (orders_across_devices(program.graph[id], chosen[id].placement)) return std::nullopt;
  }
  return apply_strategies(program, chosen, supplies, layouts);
}

}  // namespace

ir::Graph propagate_shardings(const ir::Graph& program, bool strict, Guards& guards, const LinkModel& links,
                              bool counts_on_rings) {
  const PreparedProgram prepared = prepare_for_propagation(program);
  const Unasked unasked = strict ? Unasked::Refused : Unasked::Allowed;
  const auto prices_for = [&](Traffic traffic) {
    return Prices(prepared.graph, std::move(traffic), links, counts_on_rings);
  };
  if (program.dims.empty()) return *propagate_at(prepared, unasked, prices_for({guards, {}}));

  Bindings sizes;
  for (const ir::DimDeclaration& dim : program.dims) sizes[dim.symbol] = kNominalSize;
  // A program that moves nothing is best at every size. Any other is planned once for each power of two.
  if (auto silent =
          propagate_at(prepared, strict ? Unasked::Avoided : unasked, prices_for({guards, sizes}), true))
    return std::move(*silent);
  return *propagate_at(prepared, unasked, prices_for(Traffic::by_magnitude(program, guards)));
}

}  // namespace meshfuse::sharding
