// The stand-in for cuBLASLt: a plain column-major product, written from the library's manual. Like some
// real algorithms, it needs a bias aligned to 16 bytes and has no bias epilogue for f64. It refuses
// a bias for a single column only when asked to multiply, as the manual allows. For fp8 it
// has the rules of the manual's sections on cublasLtMatmul, Tensor Core Usage and narrow precisions.
#include <array>
#include <cstring>
#include <map>
#include <stdexcept>
#include <vector>

#include "device/half.h"
#include "stand_ins/gpu.h"
#include "stand_ins/settings.h"

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

namespace {

using stand_in::broken;

// Headers before CUDA 12.9 lack these names.
constexpr int kScaleModeOfA = 31, kScaleModeOfB = 32, kOneScale = 0, kOuterVector = 3;
#if CUBLAS_VERSION >= 120900
static_assert(kScaleModeOfA == CUBLASLT_MATMUL_DESC_A_SCALE_MODE &&
              kScaleModeOfB == CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
static_assert(kOneScale == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F &&
              kOuterVector == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
#endif

/// Each attribute's size and value.
using Attributes = std::map<int, std::pair<size_t, std::int64_t>>;

struct Descriptor {
  Attributes attributes;
  cudaDataType type = CUDA_R_32F;
  std::int64_t rows = 0, columns = 0, pitch = 0;

  std::int64_t operator[](int attribute) const { return attributes.at(attribute).second; }
  std::int64_t batches() const { return (*this)[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT]; }
  bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
  size_t element_bytes() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : is_fp8() ? 1 : 2; }
  std::int64_t index(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return batch * (*this)[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] + row + column * pitch;
  }
  /// `touch` is given each column, since the gaps between them may be another tensor's.
  std::byte* view(const void* memory, std::byte* (*touch)(const void*, size_t)) const {
    for (std::int64_t at = 0; at < batches() * columns; ++at) {
      touch(static_cast<const std::byte*>(memory) + index(at / columns, 0, at % columns) * element_bytes(),
            rows * element_bytes());
    }
    return stand_in::host_view(memory, (index(batches() - 1, rows - 1, columns - 1) + 1) * element_bytes());
  }
};

Descriptor& descriptor(void* handle) { return *static_cast<Descriptor*>(handle); }

template <typename Handle>
cublasStatus_t create(Handle* handle, Descriptor value) {
  *handle = reinterpret_cast<Handle>(new Descriptor(std::move(value)));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) {
  delete &descriptor(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_attribute(void* handle, int attribute, const void* value, size_t bytes) {
  auto& [size, stored] = descriptor(handle).attributes.at(attribute);
  if (bytes != size) return broken("an attribute of the wrong size", CUBLAS_STATUS_INVALID_VALUE);
  stored = 0;
  std::memcpy(&stored, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

double read_element(const std::byte* data, std::int64_t i, cudaDataType type) {
  if (type == CUDA_R_64F) return reinterpret_cast<const double*>(data)[i];
  if (type == CUDA_R_32F) return reinterpret_cast<const float*>(data)[i];
  if (type == CUDA_R_8F_E4M3)
    return static_cast<float>(reinterpret_cast<const meshfuse::Float8E4M3*>(data)[i]);
  if (type == CUDA_R_8F_E5M2)
    return static_cast<float>(reinterpret_cast<const meshfuse::Float8E5M2*>(data)[i]);
  return type == CUDA_R_16F ? static_cast<float>(reinterpret_cast<const meshfuse::Half*>(data)[i])
                            : static_cast<float>(reinterpret_cast<const meshfuse::BFloat16*>(data)[i]);
}

void write_element(std::byte* data, std::int64_t i, cudaDataType type, double value) {
  const auto single = static_cast<float>(value);
  if (type == CUDA_R_64F) reinterpret_cast<double*>(data)[i] = value;
  if (type == CUDA_R_32F) reinterpret_cast<float*>(data)[i] = single;
  if (type == CUDA_R_16F) reinterpret_cast<meshfuse::Half*>(data)[i] = meshfuse::Half(single);
  if (type == CUDA_R_16BF) reinterpret_cast<meshfuse::BFloat16*>(data)[i] = meshfuse::BFloat16(single);
}

struct Product {
  Descriptor operation, a, b, d;

  bool transposes(int operand) const { return operation[operand] == CUBLAS_OP_T; }
  bool has_bias() const { return operation[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS; }
  std::int64_t depth() const { return transposes(CUBLASLT_MATMUL_DESC_TRANSA) ? a.rows : a.columns; }

  bool scales_lines() const { return operation[kScaleModeOfA] == kOuterVector; }
  /// How many of the two pointers to scales are set.
  int scale_count() const {
    return (operation[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER] != 0 ? 1 : 0) +
           (operation[CUBLASLT_MATMUL_DESC_B_SCALE_POINTER] != 0 ? 1 : 0);
  }
  /// For each row or column of the result.
  std::vector<double> scales(int pointer, std::int64_t lines) const {
    std::vector<double> all(lines, 1);
    if (operation[pointer] == 0) return all;
    const std::byte* stored = stand_in::view_to_read(std::bit_cast<const void*>(operation[pointer]),
                                                     (scales_lines() ? lines : 1) * sizeof(float));
    const bool reads_each = scales_lines() && !stand_in::is_set("bad_row_scales");
    for (std::int64_t i = 0; i < lines; ++i) all[i] = read_element(stored, reads_each ? i : 0, CUDA_R_32F);
    return all;
  }

  cublasStatus_t check_fp8() const {
    const auto refuse = [](const char* rule) { return broken(rule, CUBLAS_STATUS_NOT_SUPPORTED); };
    if (!a.is_fp8() || !b.is_fp8() || (a.type == CUDA_R_8F_E5M2 && b.type == CUDA_R_8F_E5M2) ||
        (d.type != CUDA_R_32F && d.element_bytes() != 2) || operation.type != CUDA_R_32F)
      return refuse("no fp8 product has these types");
    if (!transposes(CUBLASLT_MATMUL_DESC_TRANSA) || transposes(CUBLASLT_MATMUL_DESC_TRANSB))
      return refuse("an fp8 product that is not TN");
    for (const Descriptor* matrix : {&a, &b, &d}) {
      if (matrix->rows * matrix->element_bytes() % 16 != 0 ||
          matrix->pitch * matrix->element_bytes() % 16 != 0)
        return refuse("an fp8 product whose columns are no multiple of 16 bytes");
    }
    if (operation[kScaleModeOfA] != operation[kScaleModeOfB]) return refuse("two modes of scaling");
    if (scales_lines() && stand_in::is_set("sm_100")) return refuse("vectors of scales need sm_90");
    if (scales_lines() && scale_count() < 2)
      return broken("vectors of scales need their pointers", CUBLAS_STATUS_INVALID_VALUE);
    return CUBLAS_STATUS_SUCCESS;
  }

  cublasStatus_t check() const {
    if (stand_in::current_gpu() < 0) return broken("no context is current", CUBLAS_STATUS_NOT_INITIALIZED);
    const bool ta = transposes(CUBLASLT_MATMUL_DESC_TRANSA), tb = transposes(CUBLASLT_MATMUL_DESC_TRANSB);
    if ((ta ? a.columns : a.rows) != d.rows || (tb ? b.rows : b.columns) != d.columns ||
        (tb ? b.columns : b.rows) != depth() || a.batches() != d.batches() || b.batches() != d.batches()) {
      return broken("the matrices' shapes do not match", CUBLAS_STATUS_INVALID_VALUE);
    }
    if (a.is_fp8() || b.is_fp8()) return check_fp8();
    if (scale_count() > 0) return broken("scales for a product that is not fp8", CUBLAS_STATUS_INVALID_VALUE);
    const bool typed = a.type == b.type &&
                       (d.type == a.type || (d.type == CUDA_R_32F && a.element_bytes() == 2)) &&
                       (operation.type == CUDA_R_64F) == (d.type == CUDA_R_64F);
    return typed && !(has_bias() && d.type == CUDA_R_64F) ? CUBLAS_STATUS_SUCCESS
                                                          : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  void run(double alpha, const std::byte* left, const std::byte* right, double beta,
           std::byte* result) const {
    const bool ta = transposes(CUBLASLT_MATMUL_DESC_TRANSA), tb = transposes(CUBLASLT_MATMUL_DESC_TRANSB);
    const auto* address = std::bit_cast<const void*>(operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER]);
    const std::byte* bias =
        has_bias() ? stand_in::view_to_read(address, d.rows * d.element_bytes()) : nullptr;
    if (reinterpret_cast<std::uintptr_t>(bias) % 16 != 0) throw std::runtime_error("a misaligned bias");
    const std::int64_t k = depth(), a_step = ta ? 1 : a.pitch, b_step = tb ? b.pitch : 1;
    const std::vector<double> row_scales = scales(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, d.rows),
                              column_scales = scales(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, d.columns);
    for (std::int64_t at = 0; at < d.batches() * d.rows * d.columns; ++at) {
      const std::int64_t i = at % d.rows, j = at / d.rows % d.columns, batch = at / d.rows / d.columns;
      const std::int64_t a_start = ta ? a.index(batch, 0, i) : a.index(batch, i, 0);
      const std::int64_t b_start = tb ? b.index(batch, j, 0) : b.index(batch, 0, j);
      double sum = 0;
      for (std::int64_t p = 0; p < k; ++p) {
        sum += read_element(left, a_start + p * a_step, a.type) *
               read_element(right, b_start + p * b_step, b.type);
      }
      sum = alpha * row_scales[i] * column_scales[j] * sum +
            (bias != nullptr ? read_element(bias, i, d.type) : 0);
      if (beta != 0) sum += beta * read_element(result, d.index(batch, i, j), d.type);
      write_element(result, d.index(batch, i, j), d.type, sum);
    }
  }
};

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = nullptr;
  if (stand_in::forbid_during_capture("cublasLtCreate") != CUDA_SUCCESS) return CUBLAS_STATUS_NOT_INITIALIZED;
  return stand_in::current_gpu() >= 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "an error of the stand-in"; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  if (compute != (scale == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F))
    return CUBLAS_STATUS_INVALID_VALUE;
  return create(handle, {{{CUBLASLT_MATMUL_DESC_TRANSA, {4, CUBLAS_OP_N}},
                          {CUBLASLT_MATMUL_DESC_TRANSB, {4, CUBLAS_OP_N}},
                          {CUBLASLT_MATMUL_DESC_EPILOGUE, {4, CUBLASLT_EPILOGUE_DEFAULT}},
                          {CUBLASLT_MATMUL_DESC_BIAS_POINTER, {8, 0}},
                          {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, {8, 0}},
                          {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, {8, 0}},
                          {kScaleModeOfA, {4, kOneScale}},
                          {kScaleModeOfB, {4, kOneScale}}},
                         scale});
}
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t pitch) {
  const auto height = static_cast<std::int64_t>(rows), width = static_cast<std::int64_t>(columns);
  if (height == 0 || width == 0 || pitch < height)
    return broken("an empty or overlapping matrix", CUBLAS_STATUS_INVALID_VALUE);
  return create(handle, {{{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {4, 1}},
                          {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {8, 0}}},
                         type,
                         height,
                         width,
                         pitch});
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  return create(handle, {{{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, {8, 0}},
                          {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, {4, CUBLASLT_REDUCTION_SCHEME_MASK}},
                          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, {4, 256}},
                          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, {4, 256}},
                          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, {4, 256}},
                          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, {4, 256}}}});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) { return destroy(handle); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              size_t bytes) {
  return set_attribute(handle, attribute, value, bytes);
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                size_t bytes) {
  return set_attribute(handle, attribute, value, bytes);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return set_attribute(handle, attribute, value, bytes);
}

// The algorithm relies on all that the preferences allow.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  const cublasStatus_t status =
      Product{descriptor(operation), descriptor(a), descriptor(b), descriptor(d)}.check();
  *found = status == CUBLAS_STATUS_SUCCESS ? 1 : 0;
  results[0] = {};
  for (int i = 0; i < 4; ++i)
    results[0].algo.data[i] = descriptor(preference)[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i];
  results[0].workspaceSize = results[0].algo.data[4] =
      descriptor(preference)[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES];
  return status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* left, cublasLtMatrixLayout_t a, const void* right,
                              cublasLtMatrixLayout_t b, const void* beta, const void* addend,
                              cublasLtMatrixLayout_t c, void* result, cublasLtMatrixLayout_t d,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const Product product{descriptor(operation), descriptor(a), descriptor(b), descriptor(d)};
  if (const cublasStatus_t status = product.check(); status != CUBLAS_STATUS_SUCCESS) return status;
  if (addend != result || c != d) return broken("only in-place products", CUBLAS_STATUS_NOT_SUPPORTED);
  if (product.has_bias() && product.d.columns == 1) return CUBLAS_STATUS_NOT_SUPPORTED;
  const std::array matrices{&product.a, &product.b, &product.d, &product.d};
  for (int i = 0; const void* pointer : {left, right, addend, addend}) {
    const Descriptor& matrix = *matrices[i];
    const size_t batch_bytes = matrix.batches() > 1 ? matrix.index(1, 0, 0) * matrix.element_bytes() : 0;
    if ((reinterpret_cast<std::uintptr_t>(pointer) | batch_bytes) % algorithm->data[i++] != 0) {
      return broken("a batch's matrix is less aligned than the preferences said",
                    CUBLAS_STATUS_EXECUTION_FAILED);
    }
    if (product.a.is_fp8() && reinterpret_cast<std::uintptr_t>(pointer) % 16 != 0)
      return broken("a matrix of an fp8 product is not aligned to 16 bytes", CUBLAS_STATUS_NOT_SUPPORTED);
  }
  if (workspace_bytes < algorithm->data[4] || reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) {
    return broken("the workspace is too small or misaligned", CUBLAS_STATUS_INVALID_VALUE);
  }
  const auto scale = [&](const void* value) {
    return read_element(static_cast<const std::byte*>(value), 0, product.operation.type);
  };
  const CUresult queued =
      stand_in::enqueue(stand_in::current_gpu(), stream, [=, alpha = scale(alpha), beta = scale(beta)] {
        if (workspace_bytes > 0) *stand_in::view_to_write(workspace, workspace_bytes) = std::byte{0xff};
        product.run(alpha, product.a.view(left, stand_in::view_to_read),
                    product.b.view(right, stand_in::view_to_read), beta,
                    product.d.view(result, stand_in::view_to_write));
      });
  return queued == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
