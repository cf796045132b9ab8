#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "compile/expression_table.h"
#include "ir/graph.h"

namespace meshfuse::compile {

/// Computes on the host the numbers that kernels take as arguments.
class NumberProgram {
 public:
  NumberProgram() = default;
  NumberProgram(const ir::Graph& graph, std::span<const ir::TensorId> wanted);

  int slot_of(ir::TensorId number) const { return slot_of_.at(number); }
  /// What `initial_slots` evaluates.
  std::vector<Expr> sizes() const;
  /// With the constants and the sizes in place.
  std::vector<Number> initial_slots(const ExpressionTable::Values& values) const;
  /// Fills in the rest, allocating nothing.
  void run(std::span<const Number> scalars, std::span<Number> slots) const;

 private:
  struct Instruction {
    ir::Op op;
    DType dtype;
    std::vector<int> operands;
  };
  std::vector<Instruction> instructions_;  // by slot
  std::unordered_map<ir::TensorId, int> slot_of_;
};

/// The bytes of a kernel argument of type `dtype`, in the low end of the result.
std::uint64_t argument_bits(const Number& value, DType dtype);

}  // namespace meshfuse::compile
