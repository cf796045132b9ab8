#include "host/kernel_outline.h"

#include <algorithm>

namespace meshfuse::host {
namespace {

bool are_alike(const ir::Tensor& a, const ir::Tensor& b) {
  const bool is_given = a.as<ir::Input>() != nullptr || a.as<ir::ScalarParameter>() != nullptr;
  return (is_given ? a.op.index() == b.op.index() : a.op == b.op) && a.dtype == b.dtype &&
         a.shape == b.shape && a.sharding == b.sharding && a.is_number == b.is_number &&
         a.result == b.result && a.hand_schedule == b.hand_schedule;
}

}  // namespace

KernelOutline::KernelOutline(const Program& program, const dataflow::KernelSegment& segment,
                             const Guards& guards)
    : program_(&program), guards_(&guards), segment_(segment) {
  for (dataflow::Member& member : segment_.members) member.tensor = number_of(member.tensor, true);
  for (ir::TensorId& id : segment_.never_loaded) id = number_of(id, false);
  const auto mix = [&](size_t value) { hash_ = hash_ * 1000003 + value; };
  for (const int64_t entry : structure_) mix(entry);
  for (const ir::TensorId id : tensors_) {
    const ir::Tensor& tensor = program.graph[id];
    for (const Expr& extent : tensor.shape) mix(extent.hash());
    if (const auto* op = tensor.as<ir::Pointwise>()) mix(static_cast<size_t>(op->kind));
    if (const auto* constant = tensor.as<ir::Constant>()) mix(std::hash<Number>{}(constant->value));
    if (const auto* slice = tensor.as<ir::Slice>()) mix(slice->start.hash());
  }
  for (const dataflow::Storage& storage : storages_) {
    for (const Expr& stride : storage.allocation.strides) mix(stride.hash());
  }
}

int KernelOutline::number_of(ir::TensorId id, bool is_member) {
  const auto [entry, is_new] = numbers_.try_emplace(id, std::ssize(tensors_));
  const int number = entry->second;
  structure_.push_back(number);
  if (!is_new) return number;
  tensors_.push_back(id);
  const bool is_in_memory = program_->memory.contains(id);
  const std::vector<ir::TensorId>& operands = program_->graph[id].operands;
  const bool is_computed = is_member || !is_in_memory;
  structure_.push_back(2 * (is_computed ? 1 + std::ssize(operands) : 0) + (is_in_memory ? 1 : 0));
  if (is_in_memory) add_storage(program_->memory[id]);
  for (size_t i = 0; is_computed && i < operands.size(); ++i) number_of(operands[i], false);
  return number;
}

void KernelOutline::add_storage(dataflow::Storage storage) {
  if (storage.buffer) storage.buffer = 0;
  if (storage.overwrites)
    storage.overwrites = number_of(program_->buffers()[*storage.overwrites].tensor, false);
  int64_t position = -1;
  if (storage.address.kind() == Expr::Kind::Symbol) {
    position = std::ranges::find(addresses_, storage.address) - addresses_.begin();
    if (position == std::ssize(addresses_)) addresses_.push_back(storage.address);
    storage.address = guards_->hint(storage.address);
  }
  structure_.push_back(position);
  storages_.push_back(std::move(storage));
}

bool KernelOutline::operator==(const KernelOutline& other) const {
  const ir::Graph& graph = program_->graph;
  return structure_ == other.structure_ && segment_ == other.segment_ && storages_ == other.storages_ &&
         std::ranges::equal(tensors_, other.tensors_,
                            [&](ir::TensorId a, ir::TensorId b) { return are_alike(graph[a], graph[b]); });
}

}  // namespace meshfuse::host
