#include "ops/promotion.h"

#include <algorithm>
#include <array>

#include "support/dtype.h"

namespace meshfuse::ops {
namespace {

int kind_rank(DType dtype) { return is_floating(dtype) ? 2 : static_cast<int>(dtype != DType::Bool); }

DType promote_types(const Builder& b, DType x, DType y) {
  if (x == y) return x;
  if (is_fp8(x) || is_fp8(y)) b.refuse("{} and {} have no common type; cast one", name_of(x), name_of(y));
  if (kind_rank(x) != kind_rank(y)) return kind_rank(x) > kind_rank(y) ? x : y;
  if (size_of(x) != size_of(y)) return size_of(x) > size_of(y) ? x : y;
  return is_floating(x) ? DType::F32 : DType::I16;  // f16 with bf16, or i8 with u8
}

bool all_numbers(const Builder& b, std::span<const TensorId> operands) {
  return std::ranges::all_of(operands, [&](TensorId x) { return b[x].is_number; });
}

}  // namespace

DType result_type(const Builder& b, std::span<const TensorId> operands) {
  const bool only_numbers = all_numbers(b, operands);
  std::array<std::optional<DType>, 3> by_priority;
  for (const TensorId x : operands) {
    const bool is_number = b[x].is_number;
    const DType dtype = is_number && !only_numbers && is_floating(b[x].dtype) ? DType::F32 : b[x].dtype;
    auto& slot = by_priority[is_number ? 2 : static_cast<size_t>(b[x].rank() == 0)];
    slot = slot ? promote_types(b, *slot, dtype) : dtype;
  }
  DType result = DType::Bool;
  for (const auto& dtype : by_priority) {
    if (dtype && kind_rank(*dtype) > kind_rank(result)) result = *dtype;
  }
  return result;
}

DType floating_result_type(const Builder& b, std::span<const TensorId> operands) {
  const DType dtype = result_type(b, operands);
  if (is_floating(dtype)) return dtype;
  return all_numbers(b, operands) ? DType::F64 : DType::F32;
}

DType accumulator_type(DType dtype) {
  if (is_floating(dtype)) return compute_type(dtype);
  return dtype == DType::I64 ? dtype : DType::I32;
}

}  // namespace meshfuse::ops
