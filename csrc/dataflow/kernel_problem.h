#pragma once

#include <optional>
#include <vector>

#include "dataflow/kernel_segment.h"
#include "dataflow/memory_map.h"
#include "dataflow/peer_messages.h"
#include "layout/tensor_domain.h"

namespace meshfuse::dataflow {

/// A write to global memory.
struct Store {
  ir::TensorId tensor = 0;
  Member::Role role = Member::Role::Elements;
  ValueId value = 0;
  Coordinates at;
  Expr mask = 1;
  bool adds = false;  ///< atomically
  int message = 0;    ///< that brings a Delivery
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

/// Loads, or stores, of one tensor that take turns along its memory, each for `run` elements. Together they
/// are dense, and can move as one: `x[2 i]` and `x[2 i + 1]` for four lanes are eight neighbours.
struct Interleaving {
  std::vector<int> accesses;  ///< positions in KernelProblem::accesses, by rising offset
  int64_t run = 1;            ///< a power of two
};

/// What a kernel must compute, before anyone has said how: values and stores over *roots*, the axes from
/// which a scheduler makes its loops. For y = x - amax(x, 1, keepdim=True) over [m, n]:
///
///   roots      i < m, and j < n, which is reduced
///   flow       0 Load x at {i, j};  1 Reduction of 0;  2 Field of 1;  3 Compute Sub of 0 and 2
///   stores     value 3 to y at {i, j}
///   accesses   a load of x and a store of y, each at the offset i * n + j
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
  /// the stored axes of a result that is not stored by its dims. Dims are split where a member's rows end.
  std::vector<layout::AxisId> root_axes;
  layout::Domain domain;  ///< the roots alone
  layout::RootSet reduced = 0;
  /// What Merge members go over. It is the last root, and no part of the frame.
  std::optional<layout::AxisId> states;
  Dataflow flow;
  std::vector<Store> stores;
  std::vector<Access> accesses;  ///< the loads, then the stores
  std::vector<Interleaving> interleavings;
  std::vector<ValueId> reductions;
  /// It leaves elements of a result alone: those outside a window, or those that an in-place result keeps.
  bool stores_in_part = false;
  /// Which block's state a per-block reduction is storing; a scheduler says what it stands for.
  std::optional<Expr> block;

  // Of a kernel that talks to its peers.
  std::vector<Message> messages;
  /// Roots that peers must count off alike are as long as on the fullest device. These say where this rank's
  /// own rows end, and its own elements.
  std::vector<layout::LoopIndexing::Predicate> row_bounds, element_bounds;
  /// Of the current element in a plane of a message; a scheduler says what it stands for.
  Expr place;

  const Access& load_access(ValueId load) const;
  const Access& store_access(int store) const { return accesses[accesses.size() - stores.size() + store]; }
  /// Null if the access is in none.
  const Interleaving* interleaving_of(const Access& access) const;
  /// Of a Reduction value, which is a PeerReshard's if its scope is the mesh.
  ir::Reduce op_of(ValueId reduction) const;
  /// Whether a Reduction value is a scan or a sort, and so has no such op.
  bool is_ordering(ValueId reduction) const;
  bool spans_mesh(ValueId reduction) const {
    return graph[flow[reduction].tensor].as<ir::PeerReshard>() != nullptr;
  }
  /// Whether a message has a place for each element, and not only for each row.
  bool sends_elements() const;
  /// The loads that these stores need, with those behind their reductions.
  std::vector<ValueId> loads_behind(std::span<const int> some_stores) const;
  /// Positions in `stores`.
  std::vector<int> all_stores() const;
  std::vector<int> stores_with_role(std::initializer_list<Member::Role> roles) const;
  /// The frame's roots that are, or are not, reduced, outermost first.
  std::vector<layout::AxisId> roots(bool reduced) const;
  /// The roots along which a value varies.
  layout::RootSet roots_of(ValueId value) const { return value_roots_[value]; }
  /// The roots that `e` mentions, itself or through gathered indices.
  layout::RootSet roots_of(const Expr& e) const;
  /// Whether there is nothing to store.
  Expr is_empty() const;

 private:
  /// One of the places that a point of the roots stands for. There are several if a factor is written out.
  struct Copy {
    layout::LoopIndexing of_start;  ///< from the roots back to `start`
    std::vector<std::pair<ir::TensorId, ValueId>> members;
  };

  void choose_roots();
  /// Returns the variable by which coordinates are worked out, which has this rank's own extent.
  Expr add_root_among_peers(const Expr& own_extent);
  /// Splits `frame_axes_` until each run of each member's frame is made of whole axes.
  void split_at_runs();
  void add_root_of_states();
  /// The roots that a member's rows run along.
  layout::RootSet along_rows_of(const Member& member) const;
  /// The row-major position among the axes of the frame that have one of these roots.
  Expr position_over(const Copy& copy, layout::RootSet roots) const;
  Coordinates coordinates_of(const Member& member, const Copy& copy) const;
  /// The condition that a member has an element at these coordinates, and no padding.
  Expr has_element(const Member& member, const Coordinates& at) const;
  /// The element of a scan or a sort.
  ValueId add_ordering(const Member& member, const Coordinates& at, const Expr& mask);
  /// Lets the dataflow take the members so far from this copy.
  void enter(const Copy& copy);
  void add_member(const Member& member, Copy& copy);
  void add_reduction(const Member& member);
  void add_peer_reshard(const Member& member, Copy& copy);
  void add_store(Store store);
  void list_accesses();

  /// The axes of `start` whose row-major positions are the frame's. Root i is made of the i-th.
  std::vector<layout::AxisId> frame_axes_;
  std::vector<Copy> copies_;
  Substitution padded_roots_;  ///< by their variables of this rank's own extent
  std::vector<layout::RootSet> value_roots_;
};

}  // namespace meshfuse::dataflow
