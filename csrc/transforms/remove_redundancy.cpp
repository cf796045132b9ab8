#include <numeric>
#include <unordered_map>

#include <algorithm>
#include "ir/factored_call.h"
#include "ir/liveness.h"
#include "ir/op_info.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

size_t definition_hash(const ir::Tensor& tensor) {
  size_t hash = std::hash<std::string_view>{}(ir::op_name(tensor));
  if (const auto* constant = tensor.as<ir::Constant>()) hash += std::hash<Number>{}(constant->value);
  if (const auto* input = tensor.as<ir::Input>()) hash += input->position;
  if (const auto* size = tensor.as<ir::SizeValue>()) hash += size->size.hash();
  if (const auto* slice = tensor.as<ir::Slice>()) hash += slice->start.hash();
  for (const ir::TensorId operand : tensor.operands) hash = hash * 1000003 + operand;
  return hash;
}

bool same_definition(const ir::Tensor& a, const ir::Tensor& b) {
  return a.op == b.op && a.operands == b.operands && a.dtype == b.dtype && a.shape == b.shape &&
         a.sharding == b.sharding && a.is_number == b.is_number && a.result == b.result &&
         a.allocation == b.allocation && (a.pass == ir::Pass::Recomputed) == (b.pass == ir::Pass::Recomputed);
}

/// The results of a library call or a sort stand together, so it takes all of them from an earlier one, or
/// none.
bool may_share(const ir::Graph& graph, ir::TensorId earlier, std::span<const ir::Tensor> results) {
  return std::ranges::all_of(results, [&](const ir::Tensor& result) {
    const ir::Tensor& twin = graph[earlier++];
    return result.hand_schedule.empty() && twin.hand_schedule.empty() && same_definition(twin, result);
  });
}

/// An op that changes nothing, such as a cast to the same dtype, still gives a new tensor. Unless the program
/// has said something of that one, it would only hide its operand from the passes that look for it.
bool is_idle_copy(const ir::Graph& graph, const ir::Tensor& tensor) {
  if (!ir::is_pointwise(tensor, ir::PointwiseKind::Copy)) return false;
  const ir::Tensor& source = graph[tensor.operands[0]];
  const bool is_only_a_name = source.name.empty() && !source.sharding && !source.allocation;
  return !tensor.sharding && !tensor.allocation && tensor.hand_schedule.empty() &&
         tensor.pass == source.pass && tensor.is_number == source.is_number &&
         (tensor.name.empty() || is_only_a_name);
}

}  // namespace

ir::Graph remove_redundancy(ir::Graph graph) {
  const std::vector<bool> live = ir::liveness_of(graph);
  std::vector<ir::Tensor> tensors = graph.take_tensors();
  std::vector<ir::TensorId> new_ids(tensors.size());
  std::unordered_multimap<size_t, ir::TensorId> by_hash(tensors.size());
  for (ir::TensorId id = 0; id < std::ssize(tensors); ++id) {
    if (!live[id]) continue;
    ir::Tensor& tensor = tensors[id];
    const auto results =
        std::span(tensors).subspan(id, ir::has_fellows(tensor) ? ir::info_of(tensor).counts.results : 1);
    for (ir::Tensor& result : results) {
      for (ir::TensorId& operand : result.operands) operand = new_ids[operand];
    }
    if (tensor.as<ir::Reshard>() != nullptr && !tensor.allocation && tensor.hand_schedule.empty() &&
        tensor.sharding == graph[tensor.operands[0]].sharding) {
      new_ids[id] = tensor.operands[0];
      continue;
    }
    if (is_idle_copy(graph, tensor)) {
      new_ids[id] = tensor.operands[0];
      if (!tensor.name.empty()) graph[new_ids[id]].name = std::move(tensor.name);
      continue;
    }
    const size_t hash = definition_hash(tensor);
    auto [twin, end] = by_hash.equal_range(hash);
    while (twin != end && !may_share(graph, twin->second, results)) ++twin;
    if (twin == end) {
      twin = by_hash.emplace(hash, graph.size());
      for (ir::Tensor& result : results) graph.add(std::move(result));
    }
    std::iota(new_ids.begin() + id, new_ids.begin() + id + std::ssize(results), twin->second);
    id += static_cast<int>(results.size()) - 1;
  }
  graph.redirect(new_ids);
  return graph;
}

}  // namespace meshfuse::transforms
