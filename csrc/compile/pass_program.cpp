#include "compile/pass_program.h"

#include <utility>

#include "ir/liveness.h"
#include "ops/access.h"

namespace meshfuse::compile {
namespace {

using ir::TensorId;

/// Drops what the outputs do not need, inputs too.
ir::Graph pruned(ir::Graph graph) {
  const std::vector<ir::InputDeclaration> declared = std::exchange(graph.inputs, {});
  std::vector<bool> needed = ir::liveness_of(graph);
  for (const ir::OutputDeclaration& output : graph.outputs) {
    if (output.into) needed[declared[*output.into].tensor] = true;
  }

  std::vector<int> positions(declared.size());
  for (size_t old = 0; old < declared.size(); ++old) {
    if (!needed[declared[old].tensor]) continue;
    positions[old] = static_cast<int>(graph.inputs.size());
    graph[declared[old].tensor].op = ir::Input{positions[old]};
    graph.inputs.push_back(declared[old]);
  }
  for (ir::OutputDeclaration& output : graph.outputs) {
    if (output.into) output.into = positions[*output.into];
  }
  std::vector<TensorId> new_ids(graph.size());
  std::vector<ir::Tensor> tensors = graph.take_tensors();
  for (size_t id = 0; id < tensors.size(); ++id) {
    if (!needed[id]) continue;
    for (TensorId& operand : tensors[id].operands) operand = new_ids[operand];
    if (tensors[id].pass == ir::Pass::Saved) tensors[id].pass = ir::Pass::Forward;
    new_ids[id] = graph.add(std::move(tensors[id]));
  }
  graph.redirect(new_ids);
  return graph;
}

}  // namespace

Fusion pass_program(const Fusion& whole, std::string_view name, ir::Graph graph) {
  Fusion part = whole;
  ops::Access::builder(part).become_part(std::string(name), pruned(std::move(graph)));
  return part;
}

}  // namespace meshfuse::compile
