#include "ir/graph.h"

#include <algorithm>
#include <utility>

#include "support/check.h"

namespace meshfuse::ir {

layout::LocalLayout Tensor::layout(const layout::Allocation& in) const {
  if (sharding) return local_layout(shape, *sharding, in);
  return local_layout(shape, layout::Sharding::replicated(nullptr, shape.size()), in);
}

TensorId Graph::add(Tensor tensor) {
  tensors.push_back(std::move(tensor));
  return size() - 1;
}

TensorId Graph::add_copy(TensorId id) {
  const Tensor& source = tensors[id];
  return add({.op = Pointwise{},
              .operands = {id},
              .dtype = source.dtype,
              .shape = source.shape,
              .sharding = source.sharding,
              .name = source.name,
              .origin = source.origin,
              .launches_ended = source.launches_ended,
              .pass = source.is_in_backward_pass() ? source.pass : Pass::Forward});
}

bool Graph::communicates() const {
  return std::ranges::any_of(tensors,
                             [](const Tensor& tensor) { return tensor.as<Communicate>() != nullptr; });
}

Expr Graph::communicated_bytes() const {
  Expr bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (tensor.as<Communicate>() != nullptr) bytes = bytes + product(tensor.shape) * size_of(tensor.dtype);
  }
  return bytes;
}

int Graph::world_size() const {
  int world = 1;
  for (const auto& mesh : meshes) world = std::max(world, std::ranges::max(mesh->devices) + 1);
  return world;
}

std::string Graph::label(TensorId id) const {
  return tensors[id].name.empty() ? fmt::format("T{}", id) : tensors[id].name;
}

Graph Graph::without_tensors() const {
  Graph empty{.meshes = meshes,
              .dims = dims,
              .scalars = scalars,
              .inputs = inputs,
              .outputs = outputs,
              .requirements = requirements,
              .peer_groups = peer_groups,
              .staged_groups = staged_groups,
              .notes = notes};
  empty.tensors.reserve(tensors.size());
  return empty;
}

std::vector<Tensor> Graph::take_tensors() {
  std::vector<Tensor> taken = std::exchange(tensors, {});
  tensors.reserve(taken.size());
  return taken;
}

void Graph::redirect(std::span<const TensorId> new_ids) {
  for (InputDeclaration& input : inputs) input.tensor = new_ids[input.tensor];
  for (OutputDeclaration& output : outputs) output.tensor = new_ids[output.tensor];
}

void Graph::rewrite(const std::function<TensorId(Tensor)>& add_anew) {
  std::vector<TensorId> new_ids;
  for (Tensor& tensor : take_tensors()) {
    for (TensorId& operand : tensor.operands) operand = new_ids[operand];
    new_ids.push_back(add_anew(std::move(tensor)));
  }
  redirect(new_ids);
}

std::string located(const std::string& origin, const std::string& message) {
  return origin.empty() ? message : fmt::format("{}: error: {}", origin, message);
}

}  // namespace meshfuse::ir
