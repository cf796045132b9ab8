#include "device/cuda/cublaslt.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "device/cuda/fill_result.h"
#include "device/cuda/shared_library.h"
#include "support/check.h"

// cuBLASLt is column-major, and adds its bias along columns. So a row-major result is computed as its
// transpose, b' a', which is the same memory.
namespace meshfuse::cuda {
namespace {

struct Lt {
  SharedLibrary library{std::array<std::string, 2>{"libcublasLt.so.13", "libcublasLt.so.12"},
                        "Install cuBLAS 12 or 13, from the CUDA Toolkit or with pip (nvidia-cublas)"};
  MESHFUSE_IMPORT(cublasLtCreate);
  MESHFUSE_IMPORT(cublasLtGetStatusString);
  MESHFUSE_IMPORT(cublasLtMatmulDescCreate);
  MESHFUSE_IMPORT(cublasLtMatmulDescDestroy);
  MESHFUSE_IMPORT(cublasLtMatmulDescSetAttribute);
  MESHFUSE_IMPORT(cublasLtMatrixLayoutCreate);
  MESHFUSE_IMPORT(cublasLtMatrixLayoutDestroy);
  MESHFUSE_IMPORT(cublasLtMatrixLayoutSetAttribute);
  MESHFUSE_IMPORT(cublasLtMatmulPreferenceCreate);
  MESHFUSE_IMPORT(cublasLtMatmulPreferenceDestroy);
  MESHFUSE_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  MESHFUSE_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  MESHFUSE_IMPORT(cublasLtMatmul);
  cublasLtHandle_t handle = nullptr;  ///< lasts as long as the process, like its device

  Lt() { check(cublasLtCreate(&handle)); }
  void check(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS) fail("matmul: cuBLASLt failed: {}", cublasLtGetStatusString(status));
  }
  /// The library insists on each attribute's exact size, so callers spell out `Value`.
  template <typename Value>
  void set(auto setter, auto descriptor, auto attribute, std::type_identity_t<Value> value) const {
    check(setter(descriptor, attribute, static_cast<const void*>(&value), sizeof(Value)));
  }
};

cudaDataType cuda_type(DType dtype) {
  switch (dtype) {
    case DType::F64: return CUDA_R_64F;
    case DType::F16: return CUDA_R_16F;
    case DType::BF16: return CUDA_R_16BF;
    case DType::F8E4M3: return CUDA_R_8F_E4M3;
    case DType::F8E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

/// Of `pointer`, and of every address that lies a multiple of `step_bytes` after it. Finer grades than these
/// would only multiply the plans.
std::uint32_t alignment_of(const void* pointer, std::uint64_t step_bytes = 0) {
  const auto address =
      static_cast<std::uint32_t>((reinterpret_cast<std::uintptr_t>(pointer) | step_bytes) % 256);
  return address == 0 ? 256 : std::min(16U, address & -address);
}

/// A matrix's memory, read as column-major.
struct Stored {
  DType dtype;
  bool transposed;  ///< from what the product wants
  std::int64_t rows, columns, pitch, batch_stride;
  std::uint32_t alignment;

  static Stored of(const GemmMatrix& matrix, std::int64_t rows, std::int64_t columns, DType dtype,
                   bool batched) {
    const auto [row_major, pitch] = layout_of(matrix, rows, columns);
    const std::int64_t batch_stride = batched ? matrix.batch_stride : 0;
    return {dtype,
            !row_major,
            row_major ? columns : rows,
            row_major ? rows : columns,
            pitch,
            batch_stride,
            alignment_of(matrix.data, batch_stride * size_of(dtype))};
  }
  auto operator<=>(const Stored&) const = default;
};

/// All that the choice of an algorithm depends on.
struct Problem {
  Stored left, right, result;
  std::int32_t batches;
  std::uint32_t bias_alignment;  ///< 0 for no bias epilogue
  std::size_t workspace_bytes;
  Fp8Terms::Scales scales;

  auto operator<=>(const Problem&) const = default;
};

struct GemmPlan {
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> left, right, result;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
};

std::shared_ptr<cublasLtMatrixLayoutOpaque_t> describe_matrix(const Lt& lt, const Stored& matrix,
                                                              std::int32_t batches) {
  cublasLtMatrixLayout_t layout = nullptr;
  lt.check(lt.cublasLtMatrixLayoutCreate(&layout, cuda_type(matrix.dtype), matrix.rows, matrix.columns,
                                         matrix.pitch));
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> owner(layout, lt.cublasLtMatrixLayoutDestroy);
  const auto setter = lt.cublasLtMatrixLayoutSetAttribute;
  lt.set<std::int32_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  lt.set<std::int64_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return owner;
}

/// The addresses that a descriptor holds. The library's A is the product's `b`.
void point_at_vectors(const Lt& lt, cublasLtMatmulDesc_t operation, const Gemm& gemm, const void* bias) {
  const auto describe = lt.cublasLtMatmulDescSetAttribute;
  if (bias != nullptr) lt.set<const void*>(describe, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  if (!gemm.fp8 || gemm.fp8->scales == Fp8Terms::Scales::None) return;
  lt.set<const void*>(describe, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.fp8->b_scales);
  lt.set<const void*>(describe, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.fp8->a_scales);
}

GemmPlan plan_gemm(const Lt& lt, const Problem& problem, const Gemm& gemm, const void* bias) {
  const bool f64 = problem.result.dtype == DType::F64;
  cublasLtMatmulDesc_t operation = nullptr;
  lt.check(lt.cublasLtMatmulDescCreate(&operation, f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                       f64 ? CUDA_R_64F : CUDA_R_32F));
  GemmPlan plan{{operation, lt.cublasLtMatmulDescDestroy},
                describe_matrix(lt, problem.left, problem.batches),
                describe_matrix(lt, problem.right, problem.batches),
                describe_matrix(lt, problem.result, problem.batches)};
  const auto describe = lt.cublasLtMatmulDescSetAttribute;
  lt.set<std::int32_t>(describe, operation, CUBLASLT_MATMUL_DESC_TRANSA,
                       problem.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  lt.set<std::int32_t>(describe, operation, CUBLASLT_MATMUL_DESC_TRANSB,
                       problem.right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (bias != nullptr)
    lt.set<std::uint32_t>(describe, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
#if CUBLAS_VERSION >= 120900  // a build with older headers has no target that scales rows
  if (problem.scales == Fp8Terms::Scales::OfRowsAndColumns) {
    for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
      lt.set<std::int32_t>(describe, operation, mode, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
  }
#endif
  point_at_vectors(lt, operation, gemm, bias);  // the heuristics refuse a mode whose pointer is null

  cublasLtMatmulPreference_t preference = nullptr;
  lt.check(lt.cublasLtMatmulPreferenceCreate(&preference));
  const std::shared_ptr<void> owner(preference, lt.cublasLtMatmulPreferenceDestroy);
  const auto prefer = lt.cublasLtMatmulPreferenceSetAttribute;
  lt.set<std::uint64_t>(prefer, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                        problem.workspace_bytes);
  // The other ways to split k round their partial sums to the result's type.
  lt.set<std::uint32_t>(prefer, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  lt.set<std::uint32_t>(prefer, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                        problem.left.alignment);
  lt.set<std::uint32_t>(prefer, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                        problem.right.alignment);
  lt.set<std::uint32_t>(prefer, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                        problem.result.alignment);
  lt.set<std::uint32_t>(prefer, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                        problem.result.alignment);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      lt.cublasLtMatmulAlgoGetHeuristic(lt.handle, operation, plan.left.get(), plan.right.get(),
                                        plan.result.get(), plan.result.get(), preference, 1, &best, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return plan;
  lt.check(status);
  if (found > 0 && best.state == CUBLAS_STATUS_SUCCESS) plan.algorithm = best.algo;
  return plan;
}

Gemm with_row_major_result(Gemm gemm) {
  if (layout_of(gemm.result, gemm.m, gemm.n).row_major) return gemm;
  std::swap(gemm.a, gemm.b);
  std::swap(gemm.m, gemm.n);
  for (GemmMatrix* matrix : {&gemm.a, &gemm.b, &gemm.result})
    std::swap(matrix->row_stride, matrix->column_stride);
  return gemm;
}

}  // namespace

class CublasLt::State {
 public:
  explicit State(DeviceImpl& device) : fill_result_(device) {}

  void multiply(const Gemm& gemm, Stream stream) {
    const std::scoped_lock lock(mutex_);  // each call sets its bias and scales in a shared descriptor
    if (gemm.k == 0) return fill_result_(gemm, stream);
    if (!lt_) lt_.emplace();
    // No preference covers the bias, and some epilogues read it 16 bytes at a time.
    if (gemm.bias != nullptr && alignment_of(gemm.bias) >= 16 && run(*lt_, gemm, gemm.bias, 0, stream))
      return;
    if (gemm.bias != nullptr) fill_result_(gemm, stream);
    if (!run(*lt_, gemm, nullptr, gemm.bias != nullptr ? 1 : 0, stream)) {
      fail("matmul: cuBLASLt has no algorithm for {} x {} by {} x {} in {}{}", gemm.m, gemm.k, gemm.k, gemm.n,
           name_of(gemm.operand_type),
           gemm.fp8 ? "; MESHFUSE_DISABLE=row_scales or fp8_matmuls plans it another way" : "");
    }
  }

 private:
  static constexpr size_t kMostPlans = 4096;

  /// result = a b + beta result + bias. Returns false if the library cannot.
  bool run(const Lt& lt, const Gemm& gemm, const void* bias, float beta, Stream stream) {
    const bool batched = gemm.batches > 1;
    const Problem problem{
        Stored::of(gemm.b, gemm.k, gemm.n, gemm.fp8 ? gemm.fp8->b_type : gemm.operand_type, batched),
        Stored::of(gemm.a, gemm.m, gemm.k, gemm.operand_type, batched),
        Stored::of(gemm.result, gemm.m, gemm.n, gemm.result_type, batched),
        static_cast<std::int32_t>(gemm.batches),
        bias != nullptr ? alignment_of(bias) : 0,
        gemm.workspace != nullptr ? gemm.workspace_bytes : 0,
        gemm.fp8 ? gemm.fp8->scales : Fp8Terms::Scales::None};
    auto found = plans_.find(problem);
    if (found == plans_.end()) {
      if (plans_.size() == kMostPlans) plans_.clear();
      found = plans_.emplace(problem, plan_gemm(lt, problem, gemm, bias)).first;
    }
    const GemmPlan& plan = found->second;
    if (!plan.algorithm) return false;
    point_at_vectors(lt, plan.operation.get(), gemm, bias);
    const auto call = [&](auto alpha, auto scale) {
      return lt.cublasLtMatmul(lt.handle, plan.operation.get(), &alpha, gemm.b.data, plan.left.get(),
                               gemm.a.data, plan.right.get(), &scale, gemm.result.data, plan.result.get(),
                               gemm.result.data, plan.result.get(), &*plan.algorithm, gemm.workspace,
                               problem.workspace_bytes, static_cast<cudaStream_t>(stream));
    };
    const cublasStatus_t status = gemm.result_type == DType::F64 ? call(1.0, double{beta}) : call(1.0F, beta);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;  // even of an algorithm that it proposed
    lt.check(status);
    return true;
  }

  std::mutex mutex_;
  FillResult fill_result_;
  std::optional<Lt> lt_;
  std::map<Problem, GemmPlan> plans_;
};

CublasLt::CublasLt(DeviceImpl& device) : state_(std::make_unique<State>(device)) {}
CublasLt::~CublasLt() = default;

void CublasLt::multiply(const Gemm& gemm, Stream stream) {
  if (gemm.m == 0 || gemm.n == 0) return;
  constexpr std::int64_t kMostBatches = 65535;  // a grid's z extent
  for (std::int64_t first = 0; first < gemm.batches; first += kMostBatches) {
    Gemm part = with_row_major_result(gemm);
    part.batches = std::min(kMostBatches, gemm.batches - first);
    for (GemmMatrix* matrix : {&part.a, &part.b, &part.result}) {
      const int bytes = size_of(matrix == &part.result ? gemm.result_type : gemm.operand_type);
      if (matrix->data != nullptr)
        matrix->data = static_cast<std::byte*>(matrix->data) + first * matrix->batch_stride * bytes;
    }
    state_->multiply(part, stream);
  }
}

}  // namespace meshfuse::cuda
