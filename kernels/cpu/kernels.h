#pragma once

// The vectorized kernels, each of which runs on one thread. The result for a token is bitwise
// independent of the other tokens in its task.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "kernels/batch.h"
#include "kernels/cpu/adapters/adapter_task.h"
#include "kernels/cpu/attention/kv_layout.h"
#include "kernels/cpu/attention/plan.h"
#include "kernels/cpu/gemm/block_layout.h"
#include "kernels/cpu/gemm/layout.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

inline constexpr int kMaxLinearTaskRows = 24;
inline constexpr int kMaxLogitRows = 72;  // See DeviceProperties.

// How a GEMM's rows are divided among tasks.
struct RowBlocking {
  int max_rows;      // At most kMaxLinearTaskRows, and a multiple of `row_multiple`.
  int row_multiple;  // A task starts at a multiple of this.
};

// The GEMM of a range of input rows with one panel of the weights.
struct LinearTask {
  // In the type that the weights are multiplied by. If that is ActivationBlock, the rows are
  // followed by their residuals.
  GemmInput input;
  Matrix weights;
  Epilogue epilogue;
  GatedBias bias;  // Only for kSwiGlu.
  // Unless null, each input row's deltas, or null for a row without any. They cover whole panels.
  // For kSwiGlu, the first half is the gate projection's and the second half the up projection's.
  const float* const* row_deltas;
  void* output;  // GemmInput for kSwiGlu, and otherwise floats.
  int output_stride;
  int panel_index;
  int first_row;
  int num_rows;
  std::span<const std::byte> prefetch_range;  // Prefetched incrementally during the GEMM.
};

struct AttentionArgs {
  Fp32Tensor qkv;
  int num_heads;
  int window_size;
  int num_rope_pairs;
  float score_scale;  // See ModelShape::GetLog2ScoreScale.
  KvLayer kv;
};

// A KV chunk is processed for at most this many queries at a time, so their scores stay in L1.
inline constexpr int kMaxSliceQueries = 12;
inline constexpr int kScoreStride = kKvChunkTokens + kMicroPanelColumns;

// Scratch sizes are in floats, for one worker.
constexpr size_t GetAttentionScratchSize(int queries_per_kv_head, int head_size) {
  return size_t{kKvTileTokens} * queries_per_kv_head *
             (2 * PadToPanels(head_size) + kMicroPanelColumns + 1) +
         2 * kMaxSliceQueries * kScoreStride + kKvChunkTokens * head_size;
}

constexpr size_t GetSamplingScratchSize(int vocab_size) {
  return size_t{4} * (PadToPanels(vocab_size) + kPanelColumns);
}

// Has one implementation for each Highway target. Stateless, and therefore thread-safe.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual std::string name() const = 0;
  // The element size of GemmInput.
  virtual int operand_bytes() const = 0;
  // If true, a GemmInput contains floats, which QuantizeToInt16 must convert before RunLinearTask,
  // and int16 replaces bf16 in the weights and the KV cache.
  virtual bool uses_int16_gemm() const = 0;

  // If true, int8 weights are faster with int8 activations, or as fast on the portable target.
  virtual bool has_int8_dot_product() const = 0;

  DType SelectStorageDType(DType requested_dtype) const {
    return requested_dtype == DType::kBf16 && uses_int16_gemm() ? DType::kInt16 : requested_dtype;
  }

  // Writes `column` of an int16 matrix, and its scale. `values` is zero-padded to whole panels.
  virtual void QuantizeWeightColumn(const float* values, int column,
                                    const Matrix& packed_matrix) const = 0;

  virtual void ApplyRmsNorm(const float* input, const float* weight, float epsilon,
                            GemmInput output, int output_row) const = 0;
  virtual void QuantizeToInt16(const float* input, int num_values, int16_t* output) const = 0;
  // `output` and `residual` each have layout.num_blocks elements.
  virtual void QuantizeToInt8(GemmInput input, int row, const BlockLayout& layout,
                              ActivationBlock* output, ActivationBlock* residual) const = 0;
  virtual RowBlocking GetRowBlocking(const WeightFormat& format) const = 0;
  virtual void RunLinearTask(const LinearTask& task) const = 0;
  virtual void RunAdapterTask(const AdapterTask& task, float* scratch) const = 0;

  // `rope_table` has a row for each token; see RopeView::WriteTableEntry.
  virtual void ApplyRopeAndCache(const AttentionArgs& args, const QueryTile& query_tile,
                                 const float* rope_table) const = 0;
  // `kv_tile_indices` points to element task.kv_tile_offset of AttentionPlan::kv_tile_indices().
  virtual void RunAttentionTask(const AttentionArgs& args, const AttentionTask& task,
                                const int64_t* kv_tile_indices, float* scratch,
                                GemmInput output) const = 0;

  // Overwrites the padding of `logits`. `request` is one of the samples of `batch`.
  virtual void SampleToken(float* logits, int vocab_size, const SamplingRequest& request,
                           const Batch& batch, float* scratch, SampleResult& result) const = 0;

  // Returns the number of bytes read.
  virtual int64_t RunBandwidthBenchmark(std::span<const uint32_t> buffer) const = 0;
  // Each returns the number of arithmetic operations executed, with the instructions that multiply
  // 16-bit and int4 weights.
  virtual int64_t RunPeakFlopsBenchmark() const = 0;
  virtual int64_t RunPeakInt8Benchmark() const = 0;
};

// Optional instructions of a Highway target. Each level includes the previous one.
enum class Extension { kNone, kDotProduct, kBf16 };

// Returns the kernels of the best Highway target that this CPU supports.
const Kernels& GetBestKernels(Extension max_extension = Extension::kBf16);

}  // namespace caravan::cpu
