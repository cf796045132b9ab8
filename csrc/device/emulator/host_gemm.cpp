#include "device/emulator/host_gemm.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "device/half.h"
#include "meshfuse/interrupt.h"

namespace meshfuse::emulator {
namespace {

// A tile of the result fills the vector registers, and a panel of a stays in cache.
constexpr std::int64_t kTileRows = 4;
constexpr std::int64_t kTileBytes = 32;
constexpr std::int64_t kPanelRows = 256;
// Summing in runs keeps the error of a long sum near that of a GPU's tree.
constexpr std::int64_t kRun = 256;

template <typename Sum>
constexpr std::int64_t kTileColumns = kTileBytes / sizeof(Sum);
template <typename Sum>
using Tile = std::array<std::array<Sum, kTileColumns<Sum>>, kTileRows>;

/// Copies `count` lines of length `k` as `width` interleaved ones; the rest are zero.
template <typename Sum, typename Operand>
void interleave(const Operand* first, std::int64_t line_stride, std::int64_t k_stride, std::int64_t count,
                std::int64_t k, std::int64_t width, Sum* packed) {
  for (std::int64_t p = 0; p < k; ++p) {
    for (std::int64_t line = 0; line < width; ++line) {
      packed[p * width + line] =
          line < count ? static_cast<Sum>(first[line * line_stride + p * k_stride]) : 0;
    }
  }
}

template <typename Sum>
Tile<Sum> multiply_tile(const Sum* a, const Sum* b, std::int64_t k) {
  Tile<Sum> total{};
  for (std::int64_t start = 0; start < k; start += kRun) {
    Tile<Sum> run{};
    for (std::int64_t p = start; p < std::min(k, start + kRun); ++p) {
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 8
        for (std::int64_t j = 0; j < kTileColumns<Sum>; ++j) {
          run[i][j] += a[p * kTileRows + i] * b[p * kTileColumns<Sum> + j];
        }
      }
    }
    for (std::int64_t i = 0; i < kTileRows; ++i) {
      for (std::int64_t j = 0; j < kTileColumns<Sum>; ++j) total[i][j] += run[i][j];
    }
  }
  return total;
}

template <typename T>
T* element_of(const GemmMatrix& matrix, std::int64_t batch, std::int64_t row, std::int64_t column) {
  return static_cast<T*>(matrix.data) + batch * matrix.batch_stride + row * matrix.row_stride +
         column * matrix.column_stride;
}

template <typename Sum>
Sum scaled(Sum sum, const Gemm& gemm, std::int64_t row, std::int64_t column) {
  if (!gemm.fp8 || gemm.fp8->scales == Fp8Terms::Scales::None || gemm.k == 0) return sum;
  const bool by_line = gemm.fp8->scales == Fp8Terms::Scales::OfRowsAndColumns;
  return sum * static_cast<const float*>(gemm.fp8->a_scales)[by_line ? row : 0] *
         static_cast<const float*>(gemm.fp8->b_scales)[by_line ? column : 0];
}

template <typename Sum, typename Operand, typename Result, typename RightOperand = Operand>
void multiply(const Gemm& g) {
  constexpr std::int64_t kColumns = kTileColumns<Sum>;
  const auto* bias = static_cast<const Result*>(g.bias);
  std::vector<Sum> a(std::min(kPanelRows, g.m + kTileRows) * g.k), b(kColumns * g.k);
  for (std::int64_t batch = 0; batch < g.batches; ++batch) {
    for (std::int64_t top = 0; top < g.m; top += kPanelRows) {
      const std::int64_t bottom = std::min(g.m, top + kPanelRows);
      for (std::int64_t row = top; row < bottom && g.k > 0; row += kTileRows) {
        interleave(element_of<Operand>(g.a, batch, row, 0), g.a.row_stride, g.a.column_stride, bottom - row,
                   g.k, kTileRows, a.data() + (row - top) * g.k);
      }
      for (std::int64_t column = 0; column < g.n; column += kColumns) {
        check_interrupt();
        if (g.k > 0) {
          interleave(element_of<RightOperand>(g.b, batch, 0, column), g.b.column_stride, g.b.row_stride,
                     g.n - column, g.k, kColumns, b.data());
        }
        for (std::int64_t row = top; row < bottom; row += kTileRows) {
          const Tile<Sum> tile = multiply_tile(a.data() + (row - top) * g.k, b.data(), g.k);
          for (std::int64_t i = 0; i < std::min(kTileRows, bottom - row); ++i) {
            for (std::int64_t j = 0; j < std::min(kColumns, g.n - column); ++j) {
              const Sum sum = bias != nullptr ? tile[i][j] + static_cast<Sum>(bias[column + j]) : tile[i][j];
              *element_of<Result>(g.result, batch, row + i, column + j) =
                  static_cast<Result>(scaled(sum, g, row + i, column + j));
            }
          }
        }
      }
    }
  }
}

template <typename Result>
void multiply_fp8(const Gemm& gemm) {
  if (gemm.operand_type == DType::F8E5M2) return multiply<float, Float8E5M2, Result, Float8E4M3>(gemm);
  if (gemm.fp8->b_type == DType::F8E5M2) return multiply<float, Float8E4M3, Result, Float8E5M2>(gemm);
  multiply<float, Float8E4M3, Result>(gemm);
}

/// No extent is 0.
ByteSet bytes_of_matrices(const GemmMatrix& matrix, std::int64_t batches, std::int64_t rows,
                          std::int64_t columns, std::int64_t element_bytes) {
  const GemmLayout layout = layout_of(matrix, rows, columns);
  const auto [lines, length] = layout.row_major ? std::pair(rows, columns) : std::pair(columns, rows);
  const std::array<ByteSet::Axis, 2> axes{{{batches, matrix.batch_stride}, {lines, layout.pitch}}};
  return ByteSet::of_strided(matrix.data, element_bytes, axes, length);
}

}  // namespace

void add_to_footprint(const Gemm& gemm, Footprint& footprint) {
  if (gemm.batches == 0 || gemm.m == 0 || gemm.n == 0) return;
  const int operand_bytes = size_of(gemm.operand_type), result_bytes = size_of(gemm.result_type);
  if (gemm.k > 0) {
    footprint.reads.push_back(bytes_of_matrices(gemm.a, gemm.batches, gemm.m, gemm.k, operand_bytes));
    footprint.reads.push_back(bytes_of_matrices(gemm.b, gemm.batches, gemm.k, gemm.n, operand_bytes));
    if (gemm.fp8 && gemm.fp8->scales != Fp8Terms::Scales::None) {
      footprint.read(gemm.fp8->a_scales, gemm.fp8->scale_bytes(gemm.m));
      footprint.read(gemm.fp8->b_scales, gemm.fp8->scale_bytes(gemm.n));
    }
  }
  if (gemm.bias != nullptr) footprint.read(gemm.bias, gemm.n * result_bytes);
  footprint.writes.push_back(bytes_of_matrices(gemm.result, gemm.batches, gemm.m, gemm.n, result_bytes));
}

void host_gemm(const Gemm& gemm) {
  if (gemm.batches == 0 || gemm.m == 0 || gemm.n == 0) return;
  if (gemm.fp8) {
    if (gemm.result_type == DType::F32) return multiply_fp8<float>(gemm);
    return gemm.result_type == DType::F16 ? multiply_fp8<Half>(gemm) : multiply_fp8<BFloat16>(gemm);
  }
  const bool widens = gemm.result_type != gemm.operand_type;
  switch (gemm.operand_type) {
    case DType::F64: return multiply<double, double, double>(gemm);
    case DType::F16: return widens ? multiply<float, Half, float>(gemm) : multiply<float, Half, Half>(gemm);
    case DType::BF16:
      return widens ? multiply<float, BFloat16, float>(gemm) : multiply<float, BFloat16, BFloat16>(gemm);
    default: return multiply<float, float, float>(gemm);
  }
}

}  // namespace meshfuse::emulator
