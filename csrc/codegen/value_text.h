#pragma once

#include <span>
#include <string>

#include "ir/op.h"

namespace meshfuse::codegen {

/// A C++ expression of exactly this type and value.
std::string literal_text(const Number& value, DType dtype);

/// The op on named operands, whose last has type `operand`. No type is a narrow float.
std::string pointwise_text(const ir::Pointwise& op, DType result, DType operand,
                           std::span<const std::string> operands);

}  // namespace meshfuse::codegen
