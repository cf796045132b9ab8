#include "sharding/propagate/supply.h"

#include <algorithm>

#include "ir/op_info.h"
#include "support/check.h"

namespace meshfuse::sharding {
namespace {

LayoutId nearest_layout(ir::TensorId tensor, const std::vector<LayoutId>& held, LayoutId need,
                        LayoutTable& layouts) {
  return std::ranges::min(
      held, {}, [&](LayoutId from) { return from == need ? -1 : layouts.route(tensor, from, need).cost; });
}

/// Makes each layout from the nearest of those before it. The second answer is the price of it all.
std::pair<Supply, double> supply_in_order(ir::TensorId tensor, LayoutId own,
                                          const std::vector<LayoutId>& needs, LayoutTable& layouts) {
  Supply supply;
  double total = 0;
  std::vector<LayoutId> held{own};
  for (const LayoutId need : needs) {
    const LayoutId from = nearest_layout(tensor, held, need, layouts);
    supply[need] = from;
    const double cost = layouts.route(tensor, from, need).cost;
    if (cost > 0) held.push_back(need);
    total += cost;
  }
  return {supply, total};
}

std::string described_op(const ir::Graph& graph, ir::TensorId id) {
  const ir::Tensor& tensor = graph[id];
  for (const ir::OutputDeclaration& output : graph.outputs) {
    if (output.tensor == id && !tensor.sharding) return fmt::format("output '{}'", output.name);
  }
  return tensor.name.empty() ? std::string(ir::op_name(tensor))
                             : fmt::format("{} '{}'", ir::op_name(tensor), tensor.name);
}

}  // namespace

std::vector<Supply> plan_supplies(const Candidates& candidates, const std::vector<Strategy>& chosen,
                                  LayoutTable& layouts, const ir::Graph& graph) {
  std::vector<Supply> supplies;
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    std::vector<LayoutId> needs;
    for (const Use& use : candidates.uses[id]) {
      const LayoutId need = chosen[use.edge.consumer].needs[use.edge.position];
      if (std::ranges::count(needs, need) == 0) needs.push_back(need);
    }
    auto as_used = supply_in_order(id, chosen[id].result, needs, layouts);
    if (needs.size() < 2) {
      supplies.push_back(std::move(as_used.first));
      continue;
    }
    // A later use may need so much of the tensor that the earlier ones could take theirs from it.
    std::ranges::stable_sort(needs, {}, [&](LayoutId need) {
      return -layouts.traffic().largest_piece(graph[id].shape, layouts[need].sharding);
    });
    const auto largest_first = supply_in_order(id, chosen[id].result, needs, layouts);
    supplies.push_back(largest_first.second < as_used.second ? largest_first.first : as_used.first);
  }
  return supplies;
}

void refuse_unasked_communication(const ir::Graph& graph, const std::vector<Strategy>& chosen,
                                  LayoutTable& layouts) {
  std::vector<std::vector<LayoutId>> held(graph.size());
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    held[id] = {chosen[id].result};
    for (size_t position = 0; position < graph[id].operands.size(); ++position) {
      const ir::TensorId operand = graph[id].operands[position];
      if (graph[operand].is_number) continue;
      const LayoutId need = chosen[id].needs[position];
      const LayoutId from = nearest_layout(operand, held[operand], need, layouts);
      if (layouts.route(operand, from, need).cost == 0) continue;
      held[operand].push_back(need);
      if (asks_for_communication(graph[id])) continue;
      fail("{}",
           ir::located(graph[id].origin,
                       fmt::format("strict communication: {} needs its operand ({}) as {} but it is {}; ask "
                                   "for that with reshard",
                                   described_op(graph, id), described_op(graph, operand),
                                   to_string(layouts[need].sharding), to_string(layouts[from].sharding))));
    }
  }
}

}  // namespace meshfuse::sharding
