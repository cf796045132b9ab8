#include "compile/number_program.h"

#include <array>
#include <bit>

#include "ops/number_evaluation.h"
#include "support/check.h"

namespace meshfuse::compile {

NumberProgram::NumberProgram(const ir::Graph& graph, std::span<const ir::TensorId> wanted) {
  std::vector<bool> needed(graph.size());
  for (const ir::TensorId id : wanted) needed[id] = true;
  for (ir::TensorId id = graph.size() - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    for (const ir::TensorId operand : graph[id].operands) needed[operand] = true;
  }
  for (ir::TensorId id = 0; id < graph.size(); ++id) {
    if (!needed[id]) continue;
    const ir::Tensor& number = graph[id];
    MESHFUSE_ASSERT(number.as<ir::Constant>() || number.as<ir::SizeValue>() ||
                    number.as<ir::ScalarParameter>() || number.as<ir::Pointwise>());
    slot_of_[id] = static_cast<int>(instructions_.size());
    Instruction& instruction = instructions_.emplace_back(Instruction{number.op, number.dtype, {}});
    for (const ir::TensorId operand : number.operands) instruction.operands.push_back(slot_of(operand));
  }
}

std::vector<Expr> NumberProgram::sizes() const {
  std::vector<Expr> sizes;
  for (const Instruction& instruction : instructions_) {
    if (const auto* size = std::get_if<ir::SizeValue>(&instruction.op)) sizes.push_back(size->size);
  }
  return sizes;
}

std::vector<Number> NumberProgram::initial_slots(const ExpressionTable::Values& values) const {
  std::vector<Number> slots(instructions_.size());
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const Instruction& instruction = instructions_[slot];
    if (const auto* size = std::get_if<ir::SizeValue>(&instruction.op)) {
      slots[slot] = values(size->size);
    } else if (const auto* constant = std::get_if<ir::Constant>(&instruction.op)) {
      slots[slot] = ops::convert_number(constant->value, instruction.dtype);
    }
  }
  return slots;
}

void NumberProgram::run(std::span<const Number> scalars, std::span<Number> slots) const {
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const auto& [op, dtype, operand_slots] = instructions_[slot];
    if (const auto* scalar = std::get_if<ir::ScalarParameter>(&op)) {
      slots[slot] = scalars[scalar->position];
    } else if (const auto* pointwise = std::get_if<ir::Pointwise>(&op)) {
      std::array<Number, 3> operands;
      for (size_t i = 0; i < operand_slots.size(); ++i) operands.at(i) = slots[operand_slots[i]];
      slots[slot] =
          ops::evaluate_number(pointwise->kind, std::span(operands).first(operand_slots.size()), dtype);
    }
  }
}

std::uint64_t argument_bits(const Number& value, DType dtype) {
  static_assert(std::endian::native == std::endian::little);
  const Number converted = ops::convert_number(value, dtype);
  if (dtype == DType::F64) return std::bit_cast<std::uint64_t>(std::get<double>(converted));
  if (dtype == DType::F32)
    return std::bit_cast<std::uint32_t>(static_cast<float>(std::get<double>(converted)));
  if (dtype == DType::Bool) return std::get<bool>(converted) ? 1 : 0;
  return std::get<int64_t>(converted);
}

}  // namespace meshfuse::compile
