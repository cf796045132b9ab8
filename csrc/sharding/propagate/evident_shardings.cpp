#include "sharding/propagate/evident_shardings.h"

#include <numeric>

#include "sharding/reshard/layout.h"

namespace meshfuse::sharding {
namespace {

using ir::TensorId;

/// Tensors that are joined by pointwise ops and reshards.
struct Web {
  const layout::Sharding* sharding = nullptr;  ///< of its inputs and outputs
  bool is_open = false;                        ///< they disagree, or other ops meet it
  bool takes_scalars = false, gives_scalars = false;

  bool is_evident(const ir::Graph& graph) const {
    if (is_open || sharding == nullptr || !sharding->partial.empty() ||
        sharding->mesh != (graph.meshes.empty() ? nullptr : graph.meshes.front()))
      return false;
    // Along an axis that it does not use, a pending sum could pass through it from one scalar to another.
    return !takes_scalars || !gives_scalars || !sharding->mesh ||
           axes_of(sharding->dims).size() == sharding->mesh->axes.size();
  }
};

bool spreads_a_scalar(const ir::Graph& graph, const ir::Tensor& tensor) {
  return tensor.as<ir::Broadcast>() != nullptr && graph[tensor.operands[0]].rank() == 0;
}

bool keeps_elements_in_place(const ir::Tensor& tensor) {
  return tensor.as<ir::Pointwise>() != nullptr || tensor.as<ir::Reshard>() != nullptr;
}

/// By tensor: one that stands for its web.
std::vector<TensorId> find_webs(const ir::Graph& graph) {
  std::vector<TensorId> leaders(graph.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader_of = [&](TensorId id) {
    while (leaders[id] != id) id = leaders[id] = leaders[leaders[id]];
    return id;
  };
  for (TensorId id = 0; id < graph.size(); ++id) {
    if (graph[id].rank() == 0 || !keeps_elements_in_place(graph[id])) continue;
    for (const TensorId operand : graph[id].operands) {
      if (!graph[operand].is_number) leaders[leader_of(id)] = leader_of(operand);
    }
  }
  for (TensorId id = 0; id < graph.size(); ++id) leaders[id] = leader_of(id);
  return leaders;
}

}  // namespace

std::vector<const layout::Sharding*> evident_shardings(const ir::Graph& graph) {
  std::vector<const layout::Sharding*> evident(graph.size());
  if (graph.meshes.size() > 1) return evident;
  const std::vector<TensorId> leaders = find_webs(graph);
  std::vector<Web> webs(graph.size());
  for (TensorId id = 0; id < graph.size(); ++id) {
    const ir::Tensor& tensor = graph[id];
    Web& web = webs[leaders[id]];
    if (tensor.sharding && web.sharding == nullptr) web.sharding = &*tensor.sharding;
    if (tensor.rank() == 0 || (tensor.sharding && *tensor.sharding != *web.sharding)) web.is_open = true;
    if (keeps_elements_in_place(tensor) || tensor.as<ir::Input>() != nullptr) continue;
    if (spreads_a_scalar(graph, tensor)) {
      web.takes_scalars = true;
      continue;
    }
    web.is_open = true;
    for (const TensorId operand : tensor.operands) {
      Web& source = webs[leaders[operand]];
      (tensor.as<ir::Reduce>() != nullptr && tensor.rank() == 0 ? source.gives_scalars : source.is_open) =
          true;
    }
  }
  for (TensorId id = 0; id < graph.size(); ++id) {
    if (const Web& web = webs[leaders[id]]; web.is_evident(graph)) evident[id] = web.sharding;
  }
  return evident;
}

}  // namespace meshfuse::sharding
