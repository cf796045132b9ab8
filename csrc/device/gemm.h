#pragma once

#include <cstddef>
#include <cstdint>

#include "meshfuse/dtype.h"

namespace meshfuse {

/// Strides are in elements. The row or the column stride is 1, and the other at least the extent that
/// it steps over; the stride of an extent of 1 is ignored. An operand's batch stride may be 0.
struct GemmMatrix {
  void* data = nullptr;
  std::int64_t row_stride = 0, column_stride = 0, batch_stride = 0;
};

/// result[m, n] = a[m, k] b[k, n] + bias[n], for each of `batches`. Any size may be 0.
/// Accumulates in f32, or f64 for f64, and rounds once.
struct Gemm {
  DType operand_type = DType::F32;  ///< f64, f32, f16 or bf16
  DType result_type = DType::F32;   ///< the operands' type, or f32 for 16-bit operands
  std::int64_t batches = 1, m = 0, n = 0, k = 0;
  GemmMatrix a, b, result;
  const void* bias = nullptr;  ///< dense and of `result_type`. With it, the result is row-major.
  /// Optional scratch, aligned to 256 bytes. DeviceImpl::gemm_workspace_bytes() is worth giving.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

/// A matrix as BLAS libraries take it.
struct GemmLayout {
  bool row_major = true;   ///< true where both readings fit
  std::int64_t pitch = 0;  ///< elements from one row to the next, or one column to the next
};
GemmLayout layout_of(const GemmMatrix& matrix, std::int64_t rows, std::int64_t columns);

/// Refuses types and strides that the comments above rule out, the same on every device.
void check_supported(const Gemm& gemm);

}  // namespace meshfuse
