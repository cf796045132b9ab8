#pragma once

#include <span>
#include <vector>

#include "symbolic/expr.h"

namespace meshfuse {

/// Many uniform expressions compiled to one flat program, so that a new call evaluates them all
/// without allocating or hashing.
class Tape {
 public:
  /// Slot i holds `parameters[i]`.
  explicit Tape(std::span<const Expr> parameters);

  /// The slot that will hold the value of `e`.
  int add(const Expr& e);
  /// Slots with the constants filled in. Write the parameters, then call `run`.
  const std::vector<int64_t>& initial_slots() const { return initial_; }
  /// Throws Error if a value overflows 64 bits.
  void run(std::span<int64_t> slots) const;

 private:
  struct Instruction {
    Expr::Kind kind;
    int result, left, right;
  };
  int emit(Expr::Kind kind, int left, int right);

  std::unordered_map<Expr, int> slots_;
  std::vector<int64_t> initial_;
  std::vector<Instruction> instructions_;
};

}  // namespace meshfuse
