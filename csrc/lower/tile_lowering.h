#pragma once

#include <unordered_map>
#include <unordered_set>

#include "lower/builder.h"
#include "lower/loop_nest.h"
#include "lower/ordering_state.h"
#include "lower/reduction_state.h"
#include "vectorize/explanation.h"
#include "vectorize/interleaved_access.h"
#include "vectorize/proposal.h"

namespace meshfuse::lower {

/// What outlives a stage.
struct KernelState {
  const schedule::SchedulingContext& context;
  const schedule::KernelSchedule& schedule;
  Builder builder;
  std::unordered_map<ir::TensorId, BufferRef> globals;
  std::unordered_map<int, BufferRef> stagings;
  std::unordered_map<dataflow::ValueId, ReductionState> reductions;
  std::unordered_map<dataflow::ValueId, OrderingState> orderings;  ///< the reductions that are scans or sorts
  std::vector<vectorize::AccessWidth> widths;
  std::vector<BufferRef> slabs;  ///< by message
};

/// Lowers the inside of one stage's sequential loops: all loads of the tile, then for each vector
/// its arithmetic and its stores. For `y = x + b` with two unrolled vectors of 4 lanes, where `b` is the same
/// for both:
///
///   for part < 2:  x_in[part] <- x, 4 wide     registers only for the variables that move the load
///   b_in <- b, 4 wide
///   for part < 2, if in range:
///     for lane < 4:  y_out[lane] = x_in[part][lane] + b_in[lane]
///     y_out -> y, 4 wide
class TileLowering {
 public:
  TileLowering(KernelState& state, const schedule::Stage& stage, const LoopNest& nest);
  /// Every value that the stage computes or takes from elsewhere.
  const std::vector<dataflow::ValueId>& needed() const { return needed_; }
  void run();

 private:
  /// Registers, and the variables that pick one.
  struct Held {
    BufferRef buffer;
    std::vector<Expr> at;
  };
  /// A store, or several that interleave, and the registers that it moves.
  struct Outgoing {
    dataflow::Access access;
    vectorize::LaneAccess lanes;
    Held registers;
  };
  /// How a thread's registers go to or from a staging in shared memory.
  struct SharedMove {
    int staging = 0;
    vectorize::LaneAccess access;
    std::vector<Expr> tile;   ///< the variables of the registers, ending with the access's lane
    std::vector<Expr> place;  ///< of the current element in them
  };
  struct Computed {
    ValueRef value;
    size_t depth;
  };

  void close_to(size_t depth);
  ValueRef value(dataflow::ValueId id);
  ValueRef read_held(dataflow::ValueId id);
  ValueRef compute(dataflow::ValueId id);
  Expr has_work_for(dataflow::ValueId index) const;
  void bind_indices(const dataflow::Access& access);
  /// Computes now whatever does not change with `variables`.
  void hoist_from(std::span<const Expr> variables);

  BufferRef global_buffer(ir::TensorId tensor);
  dataflow::Access access_of(int store) const;
  SharedMove plan_shared_move(int staging) const;
  void move_shared(const SharedMove& planned, AccessMask mask, const Held& registers);
  /// All of the thread's tile.
  void move_all_shared(const SharedMove& planned, AccessMask mask, BufferRef registers);
  int choose_width(const dataflow::Access& access, const vectorize::LaneAccess& lanes);
  /// `registers.at` ends with the lane, or 0.
  void move(BufferRef memory, AccessMask mask, const vectorize::LaneAccess& access, int width,
            const Held& registers, const dataflow::Access* gathers = nullptr, const Expr& peer = 0);
  /// Whether the stage has nothing to go over, in a kernel that still stores the states of empty reductions.
  bool is_idle() const;
  void load(dataflow::ValueId id);
  /// The interleaving of an access, if this stage makes all of its accesses.
  const dataflow::Interleaving* whole_interleaving(const dataflow::Access& access) const;
  void load_shared(int staging);
  /// `e`, which may mention the element's place in a plane, over the loops' variables.
  Expr with_place(const Expr& e) const;
  vectorize::LaneAccess slab_access(int message, const Expr& plane, const Expr& mask) const;
  void receive(dataflow::ValueId id);
  /// `registers` hold each value that the stage sends.
  void send(int message, const std::unordered_map<dataflow::ValueId, Held>& registers, bool is_in_range);
  Held result_registers(dataflow::ValueId id, const std::string& name);
  /// Nothing where the store goes out with an earlier one.
  std::optional<Outgoing> prepare_store(int store);
  /// `fills` are the stagings in shared memory that take one vector at a time.
  void run_vector(std::span<const SharedMove> fills);

  KernelState& state_;
  Builder& builder_;
  const dataflow::KernelProblem& problem_;
  const schedule::Stage& stage_;
  const LoopNest& nest_;
  vectorize::WidthExplainer explainer_;
  std::unordered_map<dataflow::ValueId, int> used_stagings_;
  std::vector<dataflow::ValueId> needed_;
  std::unordered_map<dataflow::ValueId, Held> held_;
  std::unordered_map<dataflow::ValueId, Computed> computed_;
  /// The values that come from stagings, or need some that do. They are indexed by the whole tile.
  std::unordered_set<dataflow::ValueId> varies_everywhere_;
  std::vector<std::pair<dataflow::ValueId, Held>> results_;  ///< to be written in the current loop over lanes
};

}  // namespace meshfuse::lower
