#include "dataflow/memory_map.h"

#include <algorithm>

#include "layout/memory_order.h"

namespace meshfuse::dataflow {

std::vector<int> order_by_stride(const std::vector<int64_t>& strides) {
  std::vector<int> order = layout::row_major_order(strides.size());
  std::vector<int> moving;
  std::ranges::copy_if(order, std::back_inserter(moving), [&](int d) { return strides[d] != 0; });
  std::vector<int> sorted = moving;
  std::ranges::stable_sort(sorted, std::greater(), [&](int d) { return std::abs(strides[d]); });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

void MemoryMap::place_external(Storage storage, PlanBuffer buffer) {
  storage.buffer = static_cast<BufferId>(buffers_.size());
  storage_[buffer.tensor] = std::move(storage);
  buffers_.push_back(std::move(buffer));
}

void MemoryMap::move_to_workspace(ir::TensorId id, layout::Allocation allocation) {
  Storage& storage = storage_.at(id);
  storage = {.allocation = std::move(allocation), .buffer = storage.buffer};
  buffers_[storage.buffer.value()].role = PlanBuffer::Role::Workspace;
}

void MemoryMap::renumber(const ir::Graph& graph, std::span<const ir::TensorId> new_ids) {
  std::unordered_map<ir::TensorId, Storage> moved;
  for (auto& [id, storage] : storage_) moved.emplace(new_ids[id], std::move(storage));
  storage_ = std::move(moved);
  for (PlanBuffer& buffer : buffers_) {
    buffer.tensor = new_ids[buffer.tensor];
    if (buffer.role == PlanBuffer::Role::Workspace) buffer.name = graph.label(buffer.tensor);
  }
}

BufferId MemoryMap::require_buffer(const ir::Graph& graph, ir::TensorId id) {
  std::optional<BufferId>& buffer = storage_.at(id).buffer;
  if (!buffer) {
    buffer = static_cast<BufferId>(buffers_.size());
    buffers_.push_back({.tensor = id, .name = graph.label(id)});
  }
  return *buffer;
}

Storage storage_of_view(const ir::Tensor& tensor, const std::vector<layout::DomainStep>& steps,
                        const ExternalView& view, Guards& guards) {
  const layout::Shape extents = tensor.layout({.steps = steps}).stored_extents();
  layout::Allocation allocation{
      .order = layout::row_major_order(extents.size()), .strides = view.strides, .steps = steps};
  if (guards.holds(eq(product(extents), 0)))
    return {.allocation = {.order = allocation.order, .steps = steps}};

  // The stride of a dim of one element means nothing, so such a dim keeps its row-major place.
  std::vector<int64_t> strides(extents.size());
  for (size_t d = 0; d < extents.size(); ++d)
    strides[d] = guards.hint(extents[d]) == 1 ? 0 : guards.hint(view.strides[d]);
  allocation.order = order_by_stride(strides);

  Expr dense = 1;
  for (size_t i = extents.size(); i-- > 0;) {
    const int d = allocation.order[i];
    Expr& stride = allocation.strides[d];
    if (guards.holds(either(le(extents[d], 1), eq(stride, dense)))) {
      stride = dense;
    } else if (guards.holds(eq(stride, 0))) {
      stride = 0;
      continue;
    } else if (guards.holds(eq(stride, 1))) {
      stride = 1;
    }
    dense = stride * extents[d];
  }
  return {.allocation = std::move(allocation), .address = view.address};
}

}  // namespace meshfuse::dataflow
