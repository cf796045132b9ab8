#include "device/gemm.h"

#include "support/check.h"

namespace meshfuse {
namespace {

std::optional<GemmLayout> row_major_layout(std::int64_t rows, std::int64_t columns, std::int64_t row_stride,
                                           std::int64_t column_stride) {
  if ((columns > 1 && column_stride != 1) || (rows > 1 && row_stride < columns)) return std::nullopt;
  return GemmLayout{.row_major = true, .pitch = rows > 1 ? row_stride : columns};
}

}  // namespace

GemmLayout layout_of(const GemmMatrix& matrix, std::int64_t rows, std::int64_t columns) {
  if (const auto layout = row_major_layout(rows, columns, matrix.row_stride, matrix.column_stride))
    return *layout;
  if (const auto layout = row_major_layout(columns, rows, matrix.column_stride, matrix.row_stride)) {
    return {.row_major = false, .pitch = layout->pitch};
  }
  internal_error("matmul: a {} x {} matrix with strides {} and {} is neither row-major nor column-major",
                 rows, columns, matrix.row_stride, matrix.column_stride);
}

void check_supported(const Gemm& gemm) {
  const DType operand = gemm.operand_type;
  const bool widens = size_of(operand) == 2 && gemm.result_type == DType::F32;
  if (!is_floating(operand) || size_of(operand) < 2 || (gemm.result_type != operand && !widens)) {
    fail(
        "matmul: needs f64, f32, f16 or bf16 operands, and a result of their type or f32 from 16 bits; got "
        "{} to {}",
        name_of(operand), name_of(gemm.result_type));
  }
  if (gemm.batches == 0 || gemm.m == 0 || gemm.n == 0) return;
  const bool row_major_result = layout_of(gemm.result, gemm.m, gemm.n).row_major;
  MESHFUSE_ASSERT(row_major_result || gemm.bias == nullptr);
  if (gemm.k == 0) return;
  layout_of(gemm.a, gemm.m, gemm.k);
  layout_of(gemm.b, gemm.k, gemm.n);
}

}  // namespace meshfuse
