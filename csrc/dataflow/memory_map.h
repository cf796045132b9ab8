#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "dataflow/buffers.h"
#include "dataflow/dataflow.h"
#include "symbolic/guards.h"

namespace meshfuse::dataflow {

/// Where a materialized tensor lies, or would lie if some other step needed it.
struct Storage {
  layout::Allocation allocation;
  Expr address;  ///< as far as alignment goes: 0 for memory that is aligned to 256 bytes
  std::optional<BufferId> buffer;
  std::optional<BufferId> overwrites;  ///< the input that it lies in, with the same allocation
  bool operator==(const Storage&) const = default;
};

class MemoryMap {
 public:
  bool contains(ir::TensorId id) const { return storage_.contains(id); }
  const Storage& operator[](ir::TensorId id) const { return storage_.at(id); }
  /// Whether it is in memory, with an allocation that splits or merges its dims. It may then have padding.
  bool is_stored_by_other_axes(ir::TensorId id) const {
    return contains(id) && !(*this)[id].allocation.steps.empty();
  }

  void place(ir::TensorId id, layout::Allocation allocation) {
    storage_[id] = {.allocation = std::move(allocation)};
  }
  /// The tensor, which has no buffer, is inlined after all.
  void forget(ir::TensorId id) { storage_.erase(id); }
  void set_order(ir::TensorId id, std::vector<int> order) {
    storage_.at(id).allocation.order = std::move(order);
  }
  /// Makes the tensor's buffer workspace, in this allocation.
  void move_to_workspace(ir::TensorId id, layout::Allocation allocation);
  /// Follows a graph whose tensors have moved to `new_ids[old id]`.
  void renumber(const ir::Graph& graph, std::span<const ir::TensorId> new_ids);
  void place_external(Storage storage, PlanBuffer buffer);
  /// The tensor's buffer, which is new workspace if it had none.
  BufferId require_buffer(const ir::Graph& graph, ir::TensorId id);
  std::vector<PlanBuffer>& buffers() { return buffers_; }
  const std::vector<PlanBuffer>& buffers() const { return buffers_; }

  Expr offset(const ir::Graph& graph, ir::TensorId id, const Coordinates& at) const {
    return graph[id].layout((*this)[id].allocation).offset(at);
  }

 private:
  std::unordered_map<ir::TensorId, Storage> storage_;
  std::vector<PlanBuffer> buffers_;
};

/// A caller's view in the simplest terms that its guards allow: a dense stride becomes the product of
/// the extents inside it, which is what lets neighbouring dims merge.
/// For [m, n, 4], the symbols {s0, s1, s2} become {4 * n, 4, 1} if the call at hand is dense, and {s0, 4, 1}
/// if there are gaps between its matrices.
Storage storage_of_view(const ir::Tensor& tensor, const std::vector<layout::DomainStep>& steps,
                        const ExternalView& view, Guards& guards);

/// Dims by falling stride. Those of stride 0 keep their place.
std::vector<int> order_by_stride(const std::vector<int64_t>& strides);

}  // namespace meshfuse::dataflow
