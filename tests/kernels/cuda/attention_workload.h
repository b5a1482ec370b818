#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "base/numbers.h"
#include "tests/kernels/cuda/first_gpu.h"
#include "tests/kernels/device_harness.h"

namespace caravan {

// Each sequence has `context_length` tokens in scattered blocks. All sequences share the blocks of
// the first `prefix_length` tokens, a multiple of the block size. The last `num_query_tokens`
// tokens are the queries.
struct AttentionCase {
  int num_heads;
  int num_kv_heads;
  int head_size;
  int num_sequences;
  int num_query_tokens;
  int context_length;
  int prefix_length = 0;
};

// One attention layer on the first GPU, whose KV cache is filled with random values.
class AttentionWorkload {
 public:
  static constexpr int kTokensPerBlock = 32;

  explicit AttentionWorkload(const AttentionCase& attention_case)
      : case_(attention_case),
        // More than two tokens for each sequence, so that FillCache captures no CUDA graph.
        num_fill_tokens_(std::max(case_.num_query_tokens, kTokensPerBlock)),
        blocks_per_sequence_(CeilDiv(case_.context_length, kTokensPerBlock)),
        num_prefix_blocks_(case_.prefix_length / kTokensPerBlock),
        blocks_(num_prefix_blocks_ +
                case_.num_sequences * (blocks_per_sequence_ - num_prefix_blocks_)),
        device_({.create = [] { return OpenFirstGpu(); }}, MakeShape(), DType::kBf16,
                std::ssize(blocks_)),
        qkv_(device_.AllocateFp32Tensor((case_.num_heads + 2 * case_.num_kv_heads) *
                                        case_.head_size)),
        output_(device_.AllocateGemmInput(case_.num_heads * case_.head_size)),
        qkv_table_(device_.LoadMatrix(HostMatrix::MakeRandom(kVocabSize, qkv_.num_columns, 1))) {
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::ranges::shuffle(blocks_, std::mt19937(blocks_.size()));
    FillCache(1, 0, case_.prefix_length);
    FillCache(case_.num_sequences, case_.prefix_length, case_.context_length);
  }

  DeviceHarness& device() { return device_; }
  int num_blocks() const { return std::ssize(blocks_); }

  Batch MakeAttentionBatch() const {
    return MakeBatch(case_.num_sequences, case_.context_length - case_.num_query_tokens,
                     case_.context_length);
  }

  // Uses the queries from the last step of FillCache.
  void RunAttention(const Batch& batch, int num_launches) {
    device_.RunStep(batch, [&](StepContext& step) {
      for (int i = 0; i < num_launches; ++i) {
        device_->ComputeAttention(step, qkv_.Slice(step.num_tokens), 0,
                                  AttentionQueries::kAllTokens, output_.Slice(step.num_tokens));
      }
    });
  }

 private:
  static constexpr int kVocabSize = 256;

  ModelShape MakeShape() const {
    const int max_num_tokens = case_.num_sequences * num_fill_tokens_;
    return {.layers = std::vector<LayerAttention>(1),
            .num_heads = case_.num_heads,
            .num_kv_heads = case_.num_kv_heads,
            .head_size = case_.head_size,
            .vocab_size = kVocabSize,
            .rope = {.frequencies = std::vector<float>(case_.head_size / 2, 1)},
            .kv = {.tokens_per_block = kTokensPerBlock},
            .limits = {max_num_tokens, case_.num_sequences, 1, case_.context_length}};
  }

  void FillCache(int num_sequences, int begin_position, int end_position) {
    for (int chunk_begin = begin_position; chunk_begin < end_position;
         chunk_begin += num_fill_tokens_) {
      const int chunk_end = std::min(chunk_begin + num_fill_tokens_, end_position);
      device_.RunStep(MakeBatch(num_sequences, chunk_end - num_fill_tokens_, chunk_end),
                      [&](StepContext& step) {
                        device_->EmbedTokens(step, qkv_table_, 0, /*scale=*/1,
                                             qkv_.Slice(step.num_tokens));
                        device_->ApplyRopeAndCache(step, qkv_.Slice(step.num_tokens), 0);
                      });
    }
  }

  Batch MakeBatch(int num_sequences, int begin_position, int end_position) const {
    Batch batch;
    for (int sequence = 0; sequence < num_sequences; ++sequence) {
      const int table_offset = std::ssize(batch.block_tables);
      batch.sequences.push_back({sequence * (end_position - begin_position),
                                 end_position - begin_position, begin_position, table_offset});
      const int num_unshared_blocks = blocks_per_sequence_ - num_prefix_blocks_;
      for (int i = 0; i < blocks_per_sequence_; ++i) {
        batch.block_tables.push_back(
            blocks_[i < num_prefix_blocks_ ? i : i + sequence * num_unshared_blocks]);
      }
      for (int position = begin_position; position < end_position; ++position) {
        const auto [block_index, offset] = std::div(position, kTokensPerBlock);
        batch.slot_mapping.push_back(
            batch.block_tables[table_offset + block_index] * kTokensPerBlock + offset);
        batch.positions.push_back(position);
        batch.tokens.push_back(Mix64(batch.slot_mapping.back()) % kVocabSize);
      }
    }
    return batch;
  }

  const AttentionCase case_;
  const int num_fill_tokens_;
  const int blocks_per_sequence_;
  const int num_prefix_blocks_;
  std::vector<BlockId> blocks_;
  DeviceHarness device_;
  const Fp32Tensor qkv_;
  const GemmInput output_;
  const Matrix qkv_table_;
};

}  // namespace caravan
