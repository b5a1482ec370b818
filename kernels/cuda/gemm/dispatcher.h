#pragma once

#include <compare>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "kernels/cuda/gemm/cublaslt_gemm.h"
#include "kernels/cuda/gemm/kernels.h"

namespace caravan::cuda {

// The parameters that determine a GEMM's latency, except its row count.
struct GemmShape {
  explicit GemmShape(const GemmArgs& args)
      : num_outputs(args.weights.num_outputs),
        num_inputs(args.weights.num_inputs),
        dtype(args.weights.format.dtype),
        group_size(args.weights.format.group_size),
        has_input_indices(args.weights.format.input_indices != nullptr),
        uses_fp8_activations(args.weights.format.uses_8bit_activations),
        epilogue(args.epilogue) {}

  auto operator<=>(const GemmShape&) const = default;

  int num_outputs;
  int num_inputs;
  DType dtype;
  int group_size;
  bool has_input_indices;
  bool uses_fp8_activations;
  Epilogue epilogue;
};

// A cuBLASLt algorithm, or std::nullopt for the skinny GEMM.
using GemmAlgorithm = std::optional<HeuristicChoice>;

// Runs each GEMM with the algorithm that was chosen for its shape and its bucket of row counts.
class GemmDispatcher {
 public:
  // cuBLASLt has no GEMM of bf16 and quantized weights, so they are dequantized this many outputs
  // at a time: enough to fill a GPU with tiles, and a multiple of 128, so that outputs stay
  // aligned.
  static constexpr int kSliceOutputs = 16384;

  // The largest row count in the bucket. Up to kSkinnyGemmRows is one bucket, so that speculative
  // decoding, which stays within that bucket, gives bitwise identical results.
  static int GetBucket(int num_rows);

  // If `deterministic`, every algorithm must be bitwise identical to kReferenceChoice.
  // `compute_capability` is 89 for 8.9.
  GemmDispatcher(cudaStream_t stream, int compute_capability, bool deterministic,
                 DeviceArena& arena)
      : stream_(stream),
        compute_capability_(compute_capability),
        deterministic_(deterministic),
        arena_(arena),
        cublas_(stream, deterministic) {}

  absl::Status InitializeCublasLt() { return cublas_.InitializeLibrary(arena_); }

  // RegisterMatrix and RegisterInput grow the scratch buffers. Captured graphs keep using the old
  // buffers.
  absl::Status RegisterMatrix(const Matrix& matrix, bool is_gated);
  absl::Status RegisterInput(int num_rows);

  bool deterministic() const { return deterministic_; }
  bool supports_fp8() const { return compute_capability_ >= 89; }

  // Returns the buffer into which the kernel that writes `input` should quantize it, or an empty
  // tensor if no GEMM is expected to read that. All inputs share the buffer.
  Fp8Tensor GetFusedFp8Buffer(Tensor<Bf16> input) const;
  // Whether RunGemm(args) also quantizes its output into that buffer.
  bool QuantizesOutput(const GemmArgs& args) const;

  void SetAlgorithm(const GemmShape& shape, int bucket, GemmAlgorithm algorithm);

  absl::Status RunGemm(const GemmArgs& args) { return RunGemm(args, GetAlgorithm(args)); }
  absl::Status RunGemm(GemmArgs args, GemmAlgorithm algorithm);

 private:
  template <typename Element>
  struct ScratchBuffer {
    absl::Status Reserve(DeviceArena& arena, size_t min_num_elements);

    Element* data = nullptr;
    size_t num_elements = 0;
  };

  absl::Status ReserveRowBuffers();
  Fp8Tensor GetFp8Buffer(Tensor<Bf16> input) const;
  GemmAlgorithm GetAlgorithm(const GemmArgs& args) const;

  absl::Status RunGatedGemm(const GemmArgs& args, HeuristicChoice choice);
  absl::Status RunFp8Gemm(const GemmArgs& args, HeuristicChoice choice);
  absl::StatusOr<GemmProduct> ComputeFp8Product(Tensor<Bf16> input, const Matrix& weights,
                                                HeuristicChoice choice);
  absl::Status RunBf16Gemm(const GemmArgs& args, CublasLtGemm::Output output,
                           HeuristicChoice choice);

  cudaStream_t stream_;
  const int compute_capability_;
  const bool deterministic_;
  DeviceArena& arena_;
  CublasLtGemm cublas_;
  std::map<std::pair<GemmShape, int>, GemmAlgorithm> algorithms_;

  size_t max_num_rows_ = 0;
  int max_product_columns_ = 0;
  int max_gathered_columns_ = 0;
  std::set<int> fp8_input_sizes_;  // The `num_inputs` of each matrix with FP8 activations.

  ScratchBuffer<Bf16> product_buffer_;   // [max_num_rows_][max_product_columns_]
  ScratchBuffer<Bf16> gathered_buffer_;  // [max_num_rows_][max_gathered_columns_]
  ScratchBuffer<Fp8> fp8_codes_;         // [max_num_rows_][the largest padded FP8 input size]
  ScratchBuffer<float> fp8_scales_;      // [max_num_rows_]
  ScratchBuffer<Bf16> slice_buffer_;     // Dequantized weights.
};

}  // namespace caravan::cuda
