#pragma once

#include <cublasLt.h>

#include <compare>
#include <map>
#include <utility>
#include <vector>

#include "kernels/cuda/runtime/resources.h"
#include "kernels/cuda/scaled_tensors.h"
#include "kernels/tensor.h"

namespace caravan::cuda {

// The algorithm that cuBLASLt's heuristic ranks at `heuristic_index` for a GEMM with `num_rows`
// rows.
struct HeuristicChoice {
  int num_rows;
  int heuristic_index = 0;

  auto operator<=>(const HeuristicChoice&) const = default;
};

// In deterministic mode, this algorithm defines a GEMM's result for every row count. At 128 rows, a
// GEMM changes from memory-bound to compute-bound.
inline constexpr HeuristicChoice kReferenceChoice = {.num_rows = 128};

// GEMMs on cuBLASLt whose activations and weights are both bf16 or both FP8.
class CublasLtGemm {
 public:
  static constexpr int kNumHeuristics = 4;

  struct Output {
    void* data;
    cudaDataType type;  // CUDA_R_32F or CUDA_R_16BF
    int stride;
    bool accumulates = false;
  };

  // If `deterministic`, no algorithm splits K, and kReferenceChoice replaces an algorithm that
  // does not support a GEMM's row count.
  CublasLtGemm(cudaStream_t stream, bool deterministic)
      : stream_(stream), deterministic_(deterministic) {}

  absl::Status InitializeLibrary(DeviceArena& arena);

  // output = input * transpose(weights), whose outputs are a multiple of kRowAlignment. `input`,
  // `weights` and `output` each start at a multiple of 256 bytes.
  absl::Status RunGemm(Tensor<Bf16> input, const Matrix& weights, Output output,
                       HeuristicChoice choice);
  // The same for FP8, from compute capability 8.9, with a multiple of kOutputAlignment outputs.
  // Applies the scales of both operands unless `input.scales` is null, which it must be on every
  // compute capability but 9.0.
  absl::Status RunGemm(Fp8Tensor input, const Matrix& weights, Output output,
                       HeuristicChoice choice);

 private:
  enum class Operands { kBf16, kFp8, kScaledFp8 };

  using Descriptor = UniqueHandle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
  using Layout = UniqueHandle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Problem {
    Operands operands;
    int num_rows;
    int num_inputs;
    int num_outputs;
    int input_stride;
    int output_stride;
    cudaDataType output_type;

    auto operator<=>(const Problem&) const = default;
  };

  struct Plan {
    cublasLtMatmulDesc_t descriptor;
    Layout weights;
    Layout input;
    Layout output;
    std::vector<cublasLtMatmulHeuristicResult_t> heuristics;  // Filled lazily.
    std::map<HeuristicChoice, cublasLtMatmulAlgo_t> algorithms;
  };

  absl::StatusOr<cublasLtMatmulDesc_t> GetDescriptor(Operands operands);
  absl::StatusOr<Plan*> GetPlan(const Problem& problem);
  absl::StatusOr<cublasLtMatmulAlgo_t> GetHeuristic(Problem problem, HeuristicChoice choice);
  absl::Status RunProblem(Operands operands, Tensor<void> input, const Matrix& weights,
                          Output output, HeuristicChoice choice);
  absl::Status LaunchMatmul(const Problem& problem, const void* input, const void* weights,
                            Output output, HeuristicChoice choice);

  cudaStream_t stream_;
  const bool deterministic_;
  void* workspace_ = nullptr;
  UniqueHandle<cublasLtHandle_t, cublasLtDestroy> library_;
  std::map<Operands, Descriptor> descriptors_;
  UniqueHandle<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference_;
  std::map<Problem, Plan> plans_;
};

}  // namespace caravan::cuda
