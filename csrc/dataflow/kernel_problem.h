#pragma once

#include <optional>
#include <vector>

#include "dataflow/kernel_segment.h"
#include "dataflow/memory_map.h"
#include "layout/tensor_domain.h"

namespace meshfuse::dataflow {

/// A write to global memory.
struct Store {
  ir::TensorId tensor = 0;
  Member::Role role = Member::Role::Elements;  ///< a Scatter adds atomically
  ValueId value = 0;
  Coordinates at;
  Expr mask = 1;
};

/// A load or store as the vectorization helper sees it, over the kernel's root axes.
struct Access {
  ir::TensorId tensor = 0;
  DType dtype = DType::F32;
  Coordinates at;
  Expr offset;  ///< in elements from `address`
  Expr mask;
  Expr address;
  bool is_store = false;
  ValueId load = 0;  ///< which, if it is a load
  int store = 0;     ///< which, if it is a store
};

/// What a kernel must compute, before anyone has said how: values and stores over root axes.
struct KernelProblem {
  KernelProblem(const ir::Graph& graph, const MemoryMap& memory, const KernelSegment& segment);

  const ir::Graph& graph;
  const MemoryMap& memory;
  const KernelSegment& segment;
  const Member* reference;     ///< the member that gives the roots
  const Member* by_hand;       ///< the one that has a hand schedule, if any
  ir::TensorId iterated;       ///< the tensor that the reference goes over
  layout::TensorDomain start;  ///< of that tensor
  /// The axes of `start` that are the roots: the dims that a device holds, in the reference's order, or else
  /// the stored axes of a result that is not stored by its dims.
  std::vector<layout::AxisId> root_axes;
  layout::Domain domain;  ///< the roots alone
  layout::RootSet reduced = 0;
  Dataflow flow;
  std::vector<Store> stores;
  std::vector<Access> accesses;  ///< the loads, then the stores
  std::vector<ValueId> reductions;
  /// Which block's state a per-block reduction is storing; a scheduler says what it stands for.
  std::optional<Expr> block;

  const Access& load_access(ValueId load) const;
  const Access& store_access(int store) const { return accesses[accesses.size() - stores.size() + store]; }
  /// Positions in `stores`.
  std::vector<int> all_stores() const;
  std::vector<int> stores_with_role(std::initializer_list<Member::Role> roles) const;
  /// The roots that are, or are not, reduced, outermost first.
  std::vector<layout::AxisId> roots(bool reduced) const;
  /// The roots along which a value varies.
  layout::RootSet roots_of(ValueId value) const { return value_roots_[value]; }
  /// The roots that `e` mentions, itself or through gathered indices.
  layout::RootSet roots_of(const Expr& e) const;
  /// Whether there is nothing to store.
  Expr is_empty() const;

 private:
  void choose_roots();
  /// The row-major position among the reference's dims that have, or have not, one of these roots.
  Expr position_over(layout::RootSet roots) const;
  void add_member(const Member& member);
  void list_accesses();
  void add_reduction(const Member& member, const Coordinates& at);

  layout::LoopIndexing of_start_;  ///< from the roots back to `start`
  std::vector<layout::RootSet> value_roots_;
};

}  // namespace meshfuse::dataflow
