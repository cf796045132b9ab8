#pragma once

#include "lower/builder.h"

namespace meshfuse::lower {

/// A thread's running states of one reduction: one for each of its unrolled or vectorized results.
class ReductionState {
 public:
  /// Declares and initializes the states. `kept` are the variables that pick one.
  ReductionState(Builder& builder, const ir::Reduce& op, DType dtype, std::vector<Expr> kept);

  /// Whether `add_lanes` is cheaper than adding lanes one by one.
  bool takes_whole_vectors() const;
  /// `operands` are an element (with its position, for ArgMax), or the fields of a state.
  void add(Builder& builder, std::vector<ValueRef> operands) const;
  void add_lanes(Builder& builder, BufferRef lanes) const;
  /// Leaves every thread with the combination of all that its rounds reach. The order is fixed, so results
  /// repeat.
  void combine_threads(Builder& builder, std::span<const schedule::Combination> rounds) const;
  ValueRef field(Builder& builder, int64_t number) const;

 private:
  /// With a division or an exponential: too much code to unroll for every step.
  bool combines_dearly() const {
    return op_.kind == ir::ReduceKind::Moments || op_.kind == ir::ReduceKind::LogSumExp;
  }
  std::vector<Expr> at(int64_t field) const;
  void reset(Builder& builder) const;
  void combine(Builder& builder, std::vector<ValueRef> fields) const;
  /// Returns the depth to close to.
  size_t open_states(Builder& builder) const;
  /// Among `ways` threads that are `stride` apart.
  void combine_by_shuffles(Builder& builder, int64_t ways, int64_t stride) const;
  void combine_through_shared(Builder& builder, const Expr& group, int64_t groups, const Expr& slot,
                              const Expr& slots, const Expr& speaks) const;

  ir::Reduce op_;
  DType dtype_;
  int fields_;
  std::vector<Expr> kept_;
  BufferRef buffer_;
};

}  // namespace meshfuse::lower
