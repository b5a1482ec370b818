#include "kernels/cuda/gemm/dispatcher.h"

#include <algorithm>

#include "kernels/cuda/row_kernels.h"
#include "kernels/cuda/runtime/graph_cache.h"
#include "kernels/quantization/quantized_matrix.h"

namespace caravan::cuda {
namespace {

// On an H100, a small FP8 GEMM takes a third longer if cuBLASLt applies row scales. Above this many
// rows the GEMM is compute-bound, and a separate pass over its result would cost more. This is the
// end of a bucket.
constexpr int kMaxSeparatelyScaledRows = 256;

// Equals the `num_stored_inputs` of the weights.
int GetFp8Stride(int num_columns) { return RoundUp(num_columns, kSubgroupSize); }

Tensor<Bf16> GetSwiGluOutput(const GemmArgs& args) {
  return {static_cast<Bf16*>(args.output), args.input.num_rows, args.weights.num_outputs / 2,
          args.output_stride};
}

CublasLtGemm::Output GetFp32Output(const GemmArgs& args) {
  return {args.output, CUDA_R_32F, args.output_stride, args.epilogue == Epilogue::kAdd};
}

}  // namespace

int GemmDispatcher::GetBucket(int num_rows) {
  return std::max(kSkinnyGemmRows, PadTokenCount(num_rows));
}

template <typename Element>
absl::Status GemmDispatcher::ScratchBuffer<Element>::Reserve(DeviceArena& arena,
                                                             size_t min_num_elements) {
  if (min_num_elements <= num_elements) return absl::OkStatus();
  ASSIGN_OR_RETURN(data, arena.Allocate<Element>(min_num_elements));
  num_elements = min_num_elements;
  return absl::OkStatus();
}

absl::Status GemmDispatcher::RegisterMatrix(const Matrix& matrix, bool is_gated) {
  const WeightFormat& format = matrix.format;
  const int num_outputs = RoundUp(matrix.num_outputs, kOutputAlignment);
  const int num_slice_outputs = std::min(num_outputs, kSliceOutputs);
  if (format.uses_8bit_activations) {
    fp8_input_sizes_.insert(matrix.num_inputs);
    max_product_columns_ = std::max(max_product_columns_, num_slice_outputs);
  } else if (format.dtype != DType::kBf16) {
    RETURN_IF_ERROR(slice_buffer_.Reserve(
        arena_, static_cast<size_t>(num_slice_outputs) * format.num_stored_inputs));
  }
  if (is_gated) max_product_columns_ = std::max(max_product_columns_, num_outputs);
  if (format.input_indices != nullptr) {
    max_gathered_columns_ = std::max(max_gathered_columns_, format.num_stored_inputs);
  }
  return ReserveRowBuffers();
}

absl::Status GemmDispatcher::RegisterInput(int num_rows) {
  max_num_rows_ = std::max<size_t>(max_num_rows_, num_rows);
  return ReserveRowBuffers();
}

absl::Status GemmDispatcher::ReserveRowBuffers() {
  RETURN_IF_ERROR(product_buffer_.Reserve(arena_, max_num_rows_ * max_product_columns_));
  RETURN_IF_ERROR(gathered_buffer_.Reserve(arena_, max_num_rows_ * max_gathered_columns_));
  if (fp8_input_sizes_.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(fp8_scales_.Reserve(arena_, max_num_rows_));
  return fp8_codes_.Reserve(arena_, max_num_rows_ * GetFp8Stride(*fp8_input_sizes_.rbegin()));
}

Fp8Tensor GemmDispatcher::GetFp8Buffer(Tensor<Bf16> input) const {
  return {{fp8_codes_.data, input.num_rows, input.num_columns, GetFp8Stride(input.num_columns)},
          fp8_scales_.data};
}

Fp8Tensor GemmDispatcher::GetFusedFp8Buffer(Tensor<Bf16> input) const {
  // The skinny GEMM reads bf16.
  const bool expects_cublaslt = deterministic_ || input.num_rows > kSkinnyGemmRows;
  return expects_cublaslt && fp8_input_sizes_.contains(input.num_columns) ? GetFp8Buffer(input)
                                                                          : Fp8Tensor{};
}

bool GemmDispatcher::QuantizesOutput(const GemmArgs& args) const {
  return args.epilogue == Epilogue::kSwiGlu &&
         GetFusedFp8Buffer(GetSwiGluOutput(args)).scales != nullptr &&
         GetAlgorithm(args).has_value();
}

// Never replaces an existing entry, since graphs may have captured its algorithm.
void GemmDispatcher::SetAlgorithm(const GemmShape& shape, int bucket, GemmAlgorithm algorithm) {
  algorithms_.try_emplace({shape, bucket}, algorithm);
}

GemmAlgorithm GemmDispatcher::GetAlgorithm(const GemmArgs& args) const {
  const int bucket = GetBucket(args.input.num_rows);
  const auto entry = algorithms_.find({GemmShape(args), bucket});
  if (entry != algorithms_.end()) return entry->second;
  // The autotuner has not measured this bucket.
  if (deterministic_) return kReferenceChoice;
  if (bucket == kSkinnyGemmRows) return std::nullopt;
  return HeuristicChoice{args.input.num_rows};
}

absl::Status GemmDispatcher::RunGemm(GemmArgs args, GemmAlgorithm algorithm) {
  const WeightFormat& format = args.weights.format;
  if (format.input_indices != nullptr) {
    const Tensor<Bf16> gathered_input = {gathered_buffer_.data, args.input.num_rows,
                                         format.num_stored_inputs, format.num_stored_inputs};
    RETURN_IF_ERROR(
        CheckCuda(GatherColumns(stream_, args.input, format.input_indices, gathered_input),
                  "reordering activations"));
    args.input = gathered_input;
    args.weights.num_inputs = format.num_stored_inputs;
  }
  if (!algorithm) return CheckCuda(RunSkinnyGemm(stream_, args), "skinny GEMM");

  if (format.uses_8bit_activations && !args.has_fp8_input) {
    RETURN_IF_ERROR(CheckCuda(QuantizeToFp8(stream_, args.input, GetFp8Buffer(args.input)),
                              "quantizing activations"));
  }
  if (args.epilogue == Epilogue::kSwiGlu) return RunGatedGemm(args, *algorithm);
  return format.uses_8bit_activations ? RunFp8Gemm(args, *algorithm)
                                      : RunBf16Gemm(args, GetFp32Output(args), *algorithm);
}

// The gate and up projections are stored in bf16, which halves a long step's largest activations.
absl::Status GemmDispatcher::RunGatedGemm(const GemmArgs& args, HeuristicChoice choice) {
  const int num_outputs = args.weights.num_outputs;
  GemmProduct gate_up = {{product_buffer_.data, args.input.num_rows, num_outputs, num_outputs}};
  if (args.weights.format.uses_8bit_activations) {
    ASSIGN_OR_RETURN(gate_up, ComputeFp8Product(args.input, args.weights, choice));
  } else {
    RETURN_IF_ERROR(RunBf16Gemm(args, {product_buffer_.data, CUDA_R_16BF, num_outputs}, choice));
  }
  const Tensor<Bf16> output = GetSwiGluOutput(args);
  return CheckCuda(ApplySwiGlu(stream_, gate_up, args.bias, output, GetFusedFp8Buffer(output)),
                   "SwiGLU");
}

absl::Status GemmDispatcher::RunFp8Gemm(const GemmArgs& args, HeuristicChoice choice) {
  const Matrix& weights = args.weights;
  // cuBLASLt has row scales only on 9.0. The two paths round differently, so deterministic mode
  // must not choose between them by the row count.
  if (compute_capability_ == 90 && !deterministic_ &&
      args.input.num_rows > kMaxSeparatelyScaledRows &&
      weights.num_outputs % kOutputAlignment == 0) {
    return cublas_.RunGemm(GetFp8Buffer(args.input), weights, GetFp32Output(args), choice);
  }
  for (int first_output = 0; first_output < weights.num_outputs; first_output += kSliceOutputs) {
    const Matrix slice = SliceOutputs(weights, first_output, kSliceOutputs);
    ASSIGN_OR_RETURN(const GemmProduct product, ComputeFp8Product(args.input, slice, choice));
    const Fp32Tensor output = {static_cast<float*>(args.output) + first_output, args.input.num_rows,
                               slice.num_outputs, args.output_stride};
    RETURN_IF_ERROR(
        CheckCuda(ScaleProduct(stream_, product, args.epilogue == Epilogue::kAdd, output),
                  "scaling an FP8 GEMM"));
  }
  return absl::OkStatus();
}

// Multiplies the codes of the quantized `input` and of `weights` into product_buffer_.
absl::StatusOr<GemmProduct> GemmDispatcher::ComputeFp8Product(Tensor<Bf16> input,
                                                              const Matrix& weights,
                                                              HeuristicChoice choice) {
  const Fp8Tensor fp8_input = GetFp8Buffer(input);
  const int stride = RoundUp(weights.num_outputs, kOutputAlignment);
  RETURN_IF_ERROR(cublas_.RunGemm(Fp8Tensor{fp8_input.codes},
                                  {weights.data, stride, weights.num_inputs, weights.format},
                                  {product_buffer_.data, CUDA_R_16BF, stride}, choice));
  return GemmProduct{{product_buffer_.data, input.num_rows, weights.num_outputs, stride},
                     fp8_input.scales,
                     weights.format.scales};
}

absl::Status GemmDispatcher::RunBf16Gemm(const GemmArgs& args, CublasLtGemm::Output output,
                                         HeuristicChoice choice) {
  Matrix weights = args.weights;
  weights.num_outputs = RoundUp(weights.num_outputs, kRowAlignment);
  if (weights.format.dtype == DType::kBf16)
    return cublas_.RunGemm(args.input, weights, output, choice);
  for (int first_output = 0; first_output < weights.num_outputs; first_output += kSliceOutputs) {
    const Matrix slice = SliceOutputs(weights, first_output, kSliceOutputs);
    RETURN_IF_ERROR(
        CheckCuda(DequantizeToBf16(stream_, slice, slice_buffer_.data), "dequantizing weights"));
    RETURN_IF_ERROR(cublas_.RunGemm(
        args.input, {slice_buffer_.data, slice.num_outputs, slice.num_inputs}, output, choice));
    output.data = static_cast<std::byte*>(output.data) +
                  slice.num_outputs * (output.type == CUDA_R_32F ? sizeof(float) : sizeof(Bf16));
  }
  return absl::OkStatus();
}

}  // namespace caravan::cuda
