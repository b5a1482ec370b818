// A reference GEMM behind cuBLASLt's interface: D = alpha * op(A) * B + beta * C, column-major.
// Like the real library, it splits K for a narrow GEMM unless that is disallowed, and its first
// heuristic is not its fastest. FP8 and its scale modes depend on the compute capability.

#include <cublasLt.h>

#include <array>
#include <cstring>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "base/dtype.h"
#include "tests/support/cuda_emulation/emulation.h"
#include "tests/support/cuda_emulation/statistics.h"

struct EmulatedBlas {};

struct EmulatedScales {
  bool is_vector() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; }
  float GetScale(size_t column) const {
    return values == nullptr ? 1 : values[is_vector() ? column : 0];
  }

  const float* values = nullptr;
  int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
};

struct EmulatedMatmulDesc {
  int32_t a_operation = CUBLAS_OP_N;
  int8_t uses_fast_accumulation = 0;
  EmulatedScales a_scales;
  EmulatedScales b_scales;
};

struct EmulatedPreference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_scheme_mask = 7;
};

struct EmulatedLayout {
  size_t element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1; }
  bool operator==(const EmulatedLayout&) const = default;

  cudaDataType type;
  size_t num_rows;
  size_t num_columns;
  size_t leading_dimension;
};

namespace caravan::emulation {
namespace {

constexpr size_t kVectorWidth = 8;
constexpr int kNumAlgorithms = 3;
constexpr int kFastestAlgorithm = 1;
constexpr size_t kUnsupportedColumnCount = 61;

template <typename T>
cublasStatus_t CreateHandle(T** handle, T value = {}) {
  *handle = new T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t DestroyHandle(T* handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t SetAttribute(T& attribute, const void* value, size_t num_bytes) {
  if (num_bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&attribute), value, num_bytes);
  return CUBLAS_STATUS_SUCCESS;
}

// FP8 needs compute capability 8.9 or newer, and vectors of scales need 9.0 and both operands.
bool SupportsOperandType(const EmulatedMatmulDesc& operation, cudaDataType type) {
  const bool has_vector_scales = operation.a_scales.is_vector();
  if (has_vector_scales != operation.b_scales.is_vector()) return false;
  if (type == CUDA_R_16BF) return !has_vector_scales && operation.uses_fast_accumulation == 0;
  cudaDeviceProp gpu{};
  cudaGetDeviceProperties(&gpu, 0);
  const int compute_capability = 10 * gpu.major + gpu.minor;
  return type == CUDA_R_8F_E4M3 &&
         (has_vector_scales ? compute_capability == 90 : compute_capability >= 89);
}

// Accepts only the fastest tensor core layout: A transposed, and columns aligned to 16 bytes.
cublasStatus_t CheckShapes(const EmulatedMatmulDesc& operation, const EmulatedLayout& a,
                           const EmulatedLayout& b, const EmulatedLayout& c,
                           const EmulatedLayout& d) {
  if (operation.a_operation != CUBLAS_OP_T || a.type != b.type ||
      !SupportsOperandType(operation, a.type)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (a.num_rows != b.num_rows || d.num_rows != a.num_columns || d.num_columns != b.num_columns ||
      c != d) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  for (const EmulatedLayout& layout : {a, b, d}) {
    if (layout.num_columns == 0 || layout.leading_dimension < layout.num_rows)
      return CUBLAS_STATUS_INVALID_VALUE;
    if ((layout.num_rows | layout.leading_dimension) * layout.element_bytes() % 16 != 0) {
      return CUBLAS_STATUS_NOT_SUPPORTED;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

// cuBLASLt's heuristic assumes 256-byte alignment by default.
bool IsAlignedDeviceMemory(const void* data, size_t num_bytes) {
  return reinterpret_cast<uintptr_t>(data) % 256 == 0 && IsDeviceMemory(data, num_bytes);
}

bool IsAlignedDeviceMemory(const void* data, const EmulatedLayout& layout) {
  return IsAlignedDeviceMemory(
      data, ((layout.num_columns - 1) * layout.leading_dimension + layout.num_rows) *
                layout.element_bytes());
}

bool AreValidScales(const EmulatedScales& scales, const EmulatedLayout& layout) {
  if (scales.values == nullptr) return !scales.is_vector();
  return IsAlignedDeviceMemory(scales.values,
                               (scales.is_vector() ? layout.num_columns : 1) * sizeof(float));
}

float LoadElement(const void* data, const EmulatedLayout& layout, size_t row, size_t column) {
  const size_t element_index = column * layout.leading_dimension + row;
  return layout.type == CUDA_R_32F ? static_cast<const float*>(data)[element_index]
                                   : FromBf16(static_cast<const Bf16*>(data)[element_index]);
}

void ReadColumn(const void* data, const EmulatedLayout& layout, size_t column, float* output) {
  const size_t offset = column * layout.leading_dimension;
  if (layout.type == CUDA_R_16BF) {
    std::ranges::transform(std::span(static_cast<const Bf16*>(data) + offset, layout.num_rows),
                           output, FromBf16);
    return;
  }
  std::ranges::transform(
      std::span(static_cast<const Fp8*>(data) + offset, layout.num_rows), output,
      [](Fp8 code) { return (std::to_underlying(code) & 0x7f) == 0x7f ? NAN : FromFp8(code); });
}

float ComputeDotProduct(const float* lhs, const float* rhs, size_t num_elements,
                        size_t num_splits) {
  float dot_product = 0;
  for (size_t split = 0; split < num_splits; ++split) {
    std::array<float, kVectorWidth> sums{};
    for (size_t i = split * kVectorWidth; i < num_elements; i += num_splits * kVectorWidth) {
      for (size_t lane = 0; lane < kVectorWidth; ++lane)
        sums[lane] += lhs[i + lane] * rhs[i + lane];
    }
    dot_product += std::accumulate(sums.begin(), sums.end(), 0.0F);
  }
  return dot_product;
}

struct ReferenceGemm {
  void operator()() const {
    const size_t k = a_layout.num_rows;
    std::vector<float> lhs(k);
    std::vector<float> rhs(k * b_layout.num_columns);
    for (size_t j = 0; j < b_layout.num_columns; ++j) ReadColumn(b, b_layout, j, &rhs[j * k]);
    for (size_t i = 0; i < d_layout.num_rows; ++i) {
      ReadColumn(a, a_layout, i, lhs.data());
      for (size_t j = 0; j < d_layout.num_columns; ++j) {
        float value = alpha * operation.a_scales.GetScale(i) * operation.b_scales.GetScale(j) *
                      ComputeDotProduct(lhs.data(), &rhs[j * k], k, num_splits);
        if (beta != 0) value += beta * LoadElement(c, d_layout, i, j);
        if (d_layout.type == CUDA_R_32F) {
          static_cast<float*>(d)[j * d_layout.leading_dimension + i] = value;
        } else {
          static_cast<Bf16*>(d)[j * d_layout.leading_dimension + i] = ToBf16(value);
        }
      }
    }
  }

  EmulatedMatmulDesc operation;
  float alpha, beta;
  const void *a, *b, *c;
  void* d;
  EmulatedLayout a_layout, b_layout, d_layout;
  int num_splits;
};

}  // namespace
}  // namespace caravan::emulation

using namespace caravan::emulation;  // NOLINT(google-build-using-namespace): a global C API.

const char* cublasLtGetStatusString(cublasStatus_t status) {
  constexpr const char* kMessages[] = {"success", "invalid value", "not supported",
                                       "execution failed"};
  return kMessages[status];
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return CreateHandle(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return DestroyHandle(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t /*compute_type*/,
                                        cudaDataType scale_type) {
  return scale_type == CUDA_R_32F ? CreateHandle(operation) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return DestroyHandle(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t num_bytes) {
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return SetAttribute(operation->a_operation, value, num_bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
      return SetAttribute(operation->a_scales.values, value, num_bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
      return SetAttribute(operation->b_scales.values, value, num_bytes);
    case CUBLASLT_MATMUL_DESC_FAST_ACCUM:
      return SetAttribute(operation->uses_fast_accumulation, value, num_bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE:
      return SetAttribute(operation->a_scales.mode, value, num_bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
      return SetAttribute(operation->b_scales.mode, value, num_bytes);
  }
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t num_rows, uint64_t num_columns,
                                          int64_t leading_dimension) {
  return CreateHandle(layout,
                      {type, num_rows, num_columns, static_cast<size_t>(leading_dimension)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return DestroyHandle(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return CreateHandle(preference);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return DestroyHandle(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t num_bytes) {
  return attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
             ? SetAttribute(preference->workspace_bytes, value, num_bytes)
             : SetAttribute(preference->reduction_scheme_mask, value, num_bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int max_results,
    cublasLtMatmulHeuristicResult_t* results, int* num_results) {
  const bool may_split = preference->reduction_scheme_mask != 0 && preference->workspace_bytes > 0;
  *num_results = std::min(max_results, kNumAlgorithms);
  for (int i = 0; i < *num_results; ++i) {
    results[i] = {
        .algo = {may_split ? i + (b->num_columns < 8 ? 2 : 1) : 1 + (IsCorrupted("order") ? i : 0),
                 i}};
  }
  return CheckShapes(*operation, *a, *b, *c, *d);
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algorithm,
                                       cublasLtMatmulHeuristicResult_t* /*result*/) {
  if (algorithm->num_splits < 1) return CUBLAS_STATUS_INVALID_VALUE;
  return CheckShapes(*operation, *a, *b, *c, *d);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const cublasStatus_t status = CheckShapes(*operation, *a_layout, *b_layout, *c_layout, *d_layout);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  // As in the real library, this may happen although cublasLtMatmulAlgoCheck succeeds.
  if (algorithm->heuristic_index > 0 && b_layout->num_columns == kUnsupportedColumnCount) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (!IsAlignedDeviceMemory(a, *a_layout) || !IsAlignedDeviceMemory(b, *b_layout) ||
      !IsAlignedDeviceMemory(c, *c_layout) || !IsAlignedDeviceMemory(d, *d_layout) ||
      !IsAlignedDeviceMemory(workspace, workspace_bytes) ||
      !AreValidScales(operation->a_scales, *a_layout) ||
      !AreValidScales(operation->b_scales, *b_layout)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const ReferenceGemm gemm = {
      *operation,
      *static_cast<const float*>(alpha) * (IsCorrupted("gemm") ? kCorruptionFactor : 1),
      *static_cast<const float*>(beta),
      a,
      b,
      c,
      d,
      *a_layout,
      *b_layout,
      *d_layout,
      algorithm->num_splits};
  const auto run_gemm = [gemm, heuristic_index = algorithm->heuristic_index] {
    ++GetStatistics().num_gemms_by_heuristic_index[heuristic_index];
    GetStatistics().num_fp8_gemms += gemm.a_layout.type == CUDA_R_8F_E4M3 ? 1 : 0;
    GetStatistics().num_vector_scaled_gemms += gemm.operation.a_scales.is_vector() ? 1 : 0;
    gemm();
  };
  const double duration_us = GetEnvInt("CARAVAN_EMULATED_GEMM_US", 100) *
                             (algorithm->heuristic_index == kFastestAlgorithm ? 0.5 : 1);
  return EnqueueOperation(stream, run_gemm, duration_us) == cudaSuccess
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}
