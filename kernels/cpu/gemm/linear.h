#pragma once

#include <cstdint>
#include <vector>

#include "kernels/batch.h"
#include "kernels/cpu/gemm/block_layout.h"
#include "kernels/cpu/runtime/compute_context.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

class AdapterRunner;

struct LinearArgs {
  GemmInput input;
  Matrix weights;
  Epilogue epilogue;
  void* output;  // GemmInput for kSwiGlu, and otherwise floats.
  int output_stride;
  GatedBias bias;                     // Only for kSwiGlu.
  AdapterRunner* adapters = nullptr;  // Null if no row has an adapter.
  AdapterSite site;
};

// Runs linear layers: partitions each GEMM into tasks, and schedules the prefetching of
// the weights. Not thread-safe.
class LinearRunner {
 public:
  // Must be called for each matrix, in the order in which a forward pass uses them. The order
  // affects only prefetching.
  void RegisterWeights(const Matrix& weights) { matrices_.push_back(weights); }

  void RunGemm(ComputeContext context, const LinearArgs& args);

  // Bounds the size that RunGemm's buffers reach with the registered matrices.
  int64_t GetMaxBufferBytes(const Kernels& kernels, int max_num_rows) const;

 private:
  // Converts `input` to the order and the type that the weights are multiplied by. Each result is
  // valid until the next call.
  GemmInput PrepareInput(ComputeContext context, GemmInput input, const WeightFormat& format);
  GemmInput GatherInputs(ComputeContext context, GemmInput input, const WeightFormat& format);
  GemmInput QuantizeToInt16(ComputeContext context, GemmInput input);
  GemmInput QuantizeToInt8(ComputeContext context, GemmInput input, const BlockLayout& layout);

  // Returns the matrix registered after `weights`, and wraps around after the last matrix.
  const Matrix& FindNextWeights(const Matrix& weights);

  std::vector<Matrix> matrices_;
  size_t next_matrix_index_ = 0;
  std::vector<float> gathered_input_;
  std::vector<int16_t> int16_input_;
  std::vector<ActivationBlock> int8_input_;
};

}  // namespace caravan::cpu
