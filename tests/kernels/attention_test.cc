#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/numbers.h"
#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

constexpr int kLayer = 1;
constexpr int kVocabSize = 211;
constexpr TokenId kNonFiniteToken = kVocabSize - 1;  // MakeSequence excludes this token.

struct AttentionConfig {
  int num_heads;
  int num_kv_heads;
  int head_size;
  int tokens_per_block;
  KvCacheConfig kv;
  LayerAttention layer;
  int num_rope_pairs = head_size / 2;
};

ModelShape MakeAttentionShape(AttentionConfig config) {
  ModelShape shape = MakeTestShape();
  shape.limits.max_seq_len = 1 << 16;
  shape.num_heads = config.num_heads;
  shape.num_kv_heads = config.num_kv_heads;
  shape.head_size = config.head_size;
  shape.kv = config.kv;
  shape.kv.tokens_per_block = config.tokens_per_block;
  shape.layers[kLayer] = config.layer;
  shape.rope.frequencies.resize(config.num_rope_pairs);
  for (int i = 0; i < config.num_rope_pairs; ++i) {
    shape.rope.frequencies[i] = std::pow(10000.0F, -1.0F * i / config.num_rope_pairs);
  }
  return shape;
}

struct TestSequence {
  std::vector<TokenId> tokens;
  std::vector<BlockId> block_table;
  std::vector<std::vector<float>> outputs;  // One for each computed token.
};

void FillNonFiniteTokenWithNan(HostMatrix& qkv_table) {
  std::fill_n(&qkv_table.at(kNonFiniteToken, 0), qkv_table.num_columns, NAN);
}

// Runs one attention layer. A token's queries, keys and values are its row of an embedding table.
class AttentionHarness {
 public:
  AttentionHarness(
      const DeviceVariant& variant, AttentionConfig config,
      absl::FunctionRef<void(HostMatrix&)> modify_qkv_table = FillNonFiniteTokenWithNan)
      : shape_(MakeAttentionShape(config)),
        output_size_(config.num_heads * config.head_size),
        uses_int16_(variant.uses_int16_gemm),
        device_(variant, shape_),
        qkv_table_(HostMatrix::MakeRandom(
            kVocabSize, output_size_ + 2 * config.num_kv_heads * config.head_size, 1, 2)),
        free_blocks_(kNumTestBlocks) {
    modify_qkv_table(qkv_table_);
    device_qkv_table_ = device_.LoadMatrix(qkv_table_);
    identity_ = device_.LoadMatrix(HostMatrix::MakeIdentity(output_size_));
    qkv_ = device_.AllocateFp32Tensor(qkv_table_.num_columns);
    attention_output_ = device_.AllocateGemmInput(output_size_);
    float_output_ = device_.AllocateFp32Tensor(output_size_);
    std::iota(free_blocks_.begin(), free_blocks_.end(), 0);
    std::ranges::sort(free_blocks_, {}, Mix64);
  }

  TestSequence MakeSequence(int num_tokens, uint64_t seed) {
    TestSequence sequence;
    for (int i = 0; i < num_tokens; ++i) {
      sequence.tokens.push_back(Mix64(seed << 16 | i) % kNonFiniteToken);
    }
    for (int i = 0; i < CeilDiv(num_tokens, shape_.kv.tokens_per_block); ++i) {
      sequence.block_table.push_back(free_blocks_.back());
      free_blocks_.pop_back();
    }
    return sequence;
  }

  // Runs one batch. Each chunk is a sequence and the maximum number of its tokens to compute.
  void RunStep(const std::vector<std::pair<TestSequence*, int>>& chunks,
               const std::vector<BlockCopy>& copies = {}) {
    Batch batch = {.copies = copies};
    std::vector<TestSequence*> sequence_by_token;
    for (const auto& [sequence, max_tokens] : chunks) {
      const int first_position = std::ssize(sequence->outputs);
      const int num_tokens = std::min<int>(max_tokens, sequence->tokens.size() - first_position);
      if (num_tokens == 0) continue;
      batch.sequences.push_back({static_cast<int>(sequence_by_token.size()), num_tokens,
                                 first_position, static_cast<int>(batch.block_tables.size())});
      const auto block_table = batch.block_tables.insert(
          batch.block_tables.end(), sequence->block_table.begin(), sequence->block_table.end());
      std::fill_n(
          block_table,
          GetWindowStart(first_position, shape_.kv.window_size) / shape_.kv.tokens_per_block,
          kNoBlock);
      for (int position = first_position; position < first_position + num_tokens; ++position) {
        const auto [block_index, offset] = std::div(position, shape_.kv.tokens_per_block);
        batch.tokens.push_back(sequence->tokens[position]);
        batch.positions.push_back(position);
        batch.slot_mapping.push_back(
            sequence->block_table[block_index] * shape_.kv.tokens_per_block + offset);
        sequence_by_token.push_back(sequence);
      }
    }
    device_.RunStep(batch, [&](StepContext& step) {
      device_->EmbedTokens(step, device_qkv_table_, 0, /*scale=*/1, qkv_.Slice(step.num_tokens));
      device_->ApplyRopeAndCache(step, qkv_.Slice(step.num_tokens), kLayer);
      device_->ComputeAttention(step, qkv_.Slice(step.num_tokens), kLayer,
                                AttentionQueries::kAllTokens,
                                attention_output_.Slice(step.num_tokens));
      device_->ApplyLinear(step, attention_output_.Slice(step.num_tokens), identity_,
                           float_output_.Slice(step.num_tokens));
    });
    const HostMatrix output =
        device_.ReadTensor(float_output_.Slice(std::ssize(sequence_by_token)));
    for (int row = 0; row < output.num_rows; ++row) {
      const auto row_begin = output.values.begin() + row * output_size_;
      sequence_by_token[row]->outputs.emplace_back(row_begin, row_begin + output_size_);
    }
  }

  void RunToCompletion(TestSequence& sequence, int chunk_size) {
    while (sequence.outputs.size() < sequence.tokens.size()) RunStep({{&sequence, chunk_size}});
  }

  void ExpectMatchesReference(const TestSequence& sequence) const {
    for (int head = 0; head < shape_.num_heads; ++head) {
      const int kv_head = head / (shape_.num_heads / shape_.num_kv_heads);
      std::vector<std::vector<double>> keys;
      for (int position = 0; position < sequence.outputs.size(); ++position) {
        keys.push_back(ComputeReferenceRope(sequence, position, shape_.num_heads + kv_head));
        ASSERT_NO_FATAL_FAILURE(ExpectQueryMatchesReference(sequence, keys, head, kv_head));
      }
    }
  }

 private:
  static int GetWindowStart(int position, int window_size) {
    return std::max(0, position + 1 - window_size);
  }

  std::vector<double> ComputeReferenceRope(const TestSequence& sequence, int position,
                                           int head) const {
    const int num_pairs = shape_.CountRopePairs(kLayer);
    std::vector<double> rotated_head(shape_.head_size);
    for (int i = 0; i < shape_.head_size; ++i) {
      rotated_head[i] = qkv_table_.at(sequence.tokens[position], head * shape_.head_size + i);
    }
    for (int i = 0; i < num_pairs; ++i) {
      const double angle = static_cast<float>(position) * shape_.rope.frequencies[i];
      const double x = rotated_head[i];
      const double y = rotated_head[num_pairs + i];
      rotated_head[i] = x * std::cos(angle) - y * std::sin(angle);
      rotated_head[num_pairs + i] = y * std::cos(angle) + x * std::sin(angle);
    }
    return rotated_head;
  }

  // Checks the query at position `keys.size() - 1`. Queries, keys and softmax weights may
  // be rounded to bf16. Those errors are independent, so their variances add. The tolerance is
  // three times the root sum of squares of the maximum errors, which exceeds five standard
  // deviations.
  void ExpectQueryMatchesReference(const TestSequence& sequence,
                                   const std::vector<std::vector<double>>& keys, int head,
                                   int kv_head) const {
    const int head_size = shape_.head_size;
    const int position = std::ssize(keys) - 1;
    const std::vector<double> query = ComputeReferenceRope(sequence, position, head);
    std::vector<double> weighted_sums(head_size);
    std::vector<double> variances(head_size);
    // Elements are below 3 in magnitude, so the quantization error is at most 1.5 / max_quantized.
    // quantization_variance is the square of that error, in units of kBf16Error.
    const double max_quantized = shape_.kv.dtype == DType::kInt8 ? 127
                                 : uses_int16_                   ? 4095
                                                                 : INFINITY;
    const double quantization_variance = std::pow(1.5 / max_quantized / kBf16Error, 2);
    double exp_sum = 0;
    double exp_sum_variance = 0;
    for (int kv_position = GetWindowStart(position, shape_.GetWindowSize(kLayer));
         kv_position <= position; ++kv_position) {
      const std::vector<double>& key = keys[kv_position];
      double score = 0;
      double sum_of_squares = 0;
      for (int i = 0; i < head_size; ++i) {
        score += query[i] * key[i];
        sum_of_squares += query[i] * query[i] * (key[i] * key[i] + quantization_variance);
      }
      const double weight = std::exp(score / std::sqrt(head_size));
      const double variance = weight * weight * (2 * sum_of_squares / head_size + 1);
      exp_sum += weight;
      exp_sum_variance += variance;
      const int value_offset = (shape_.num_heads + shape_.num_kv_heads + kv_head) * head_size;
      for (int i = 0; i < head_size; ++i) {
        const double value = qkv_table_.at(sequence.tokens[kv_position], value_offset + i);
        weighted_sums[i] += weight * value;
        variances[i] += variance * value * value + weight * weight * quantization_variance;
      }
    }
    for (int i = 0; i < head_size; ++i) {
      const double expected = weighted_sums[i] / exp_sum;
      const double standard_deviation =
          std::sqrt(variances[i] + exp_sum_variance * expected * expected) / exp_sum;
      ASSERT_NEAR(sequence.outputs[position][head * head_size + i], expected,
                  kBf16Error * (3 * standard_deviation + std::abs(expected)))
          << "position " << position << ", head " << head << ", element " << i;
    }
  }

  const ModelShape shape_;
  const int output_size_;
  const bool uses_int16_;
  DeviceHarness device_;
  HostMatrix qkv_table_;
  std::vector<BlockId> free_blocks_;
  Matrix device_qkv_table_{};
  Matrix identity_{};
  Fp32Tensor qkv_{};
  GemmInput attention_output_{};
  Fp32Tensor float_output_{};
};

using AttentionTest = DeviceTest;

TEST_P(AttentionTest, RaggedBatchesWithNonContiguousBlocksMatchReference) {
  for (const AttentionConfig config : {AttentionConfig{2, 2, 64, 16},
                                       {6, 2, 64, 32},
                                       {4, 1, 128, 48},
                                       {8, 1, 64, 16},
                                       {20, 1, 64, 64}}) {
    SCOPED_TRACE(config.num_heads);
    AttentionHarness harness(GetParam(), config);
    TestSequence long_prefill = harness.MakeSequence(config.num_heads < 8 ? 530 : 70, 1);
    TestSequence decode_sequence = harness.MakeSequence(40, 2);
    TestSequence variable_chunk_sequence = harness.MakeSequence(100, 3);
    for (int step = 0; step < 8; ++step) {
      harness.RunStep({{&decode_sequence, step == 0 ? 29 : 1},
                       {&long_prefill, 73},
                       {&variable_chunk_sequence, 2 + 5 * step}});
    }
    for (const TestSequence* sequence :
         {&long_prefill, &decode_sequence, &variable_chunk_sequence}) {
      harness.ExpectMatchesReference(*sequence);
    }
  }
}

TEST_P(AttentionTest, DecodeMatchesReferenceForLongContexts) {
  AttentionHarness harness(GetParam(), {2, 1, 128, 32});
  TestSequence sequence = harness.MakeSequence(780, 1);
  for (const int chunk_size : {160, 94, 1, 1, 1, 160, 94, 1, 1, 160, 94, 1, 1, 1}) {
    harness.RunStep({{&sequence, chunk_size}});
  }
  harness.ExpectMatchesReference(sequence);
}

TEST_P(AttentionTest, OutputIsBitwiseIdenticalAcrossChunkAndBlockSizes) {
  AttentionHarness baseline_harness(GetParam(), {3, 1, 64, 32});
  TestSequence expected = baseline_harness.MakeSequence(300, 1);
  baseline_harness.RunToCompletion(expected, 160);
  for (const int chunk_size : {1, 7, 50}) {
    AttentionHarness chunked_harness(GetParam(), {3, 1, 64, 16});
    TestSequence actual = chunked_harness.MakeSequence(300, 1);
    chunked_harness.RunToCompletion(actual, chunk_size);
    EXPECT_TRUE(actual.outputs == expected.outputs) << "chunk_size " << chunk_size;
  }
}

LABELED_TEST_P(AttentionTest, LongContextIsBitwiseIdenticalAcrossChunkSizes,
               kComputeSanitizerLabel) {
  AttentionHarness harness(GetParam(), {4, 2, 128, 32});
  TestSequence large_chunk_sequence = harness.MakeSequence(600, 1);
  harness.RunToCompletion(large_chunk_sequence, 150);
  TestSequence small_chunk_sequence = large_chunk_sequence;
  small_chunk_sequence.outputs.resize(500);
  for (const int chunk_size : {11, 1, 1, 1, 30})
    harness.RunStep({{&small_chunk_sequence, chunk_size}});
  harness.RunToCompletion(small_chunk_sequence, 9);
  EXPECT_TRUE(small_chunk_sequence.outputs == large_chunk_sequence.outputs);
}

// Prefills each prompt separately, and then runs four decode steps with all sequences in one batch.
void ExpectBatchedDecodeMatchesReference(AttentionHarness harness,
                                         const std::vector<int>& prompt_lengths) {
  std::vector<TestSequence> sequences(prompt_lengths.size());
  std::vector<std::pair<TestSequence*, int>> decode_chunks;
  for (size_t i = 0; i < prompt_lengths.size(); ++i) {
    sequences[i] = harness.MakeSequence(prompt_lengths[i] + 4, i);
    for (int offset = 0; offset < prompt_lengths[i]; offset += 160) {
      harness.RunStep({{&sequences[i], std::min(160, prompt_lengths[i] - offset)}});
    }
    decode_chunks.emplace_back(&sequences[i], 1);
  }
  for (int step = 0; step < 4; ++step) harness.RunStep(decode_chunks);
  for (const TestSequence& sequence : sequences) harness.ExpectMatchesReference(sequence);
}

LABELED_TEST_P(AttentionTest, BatchedDecodeCrossesTileAndChunkBoundaries, kComputeSanitizerLabel) {
  ExpectBatchedDecodeMatchesReference({GetParam(), {3, 1, 64, 16}}, {0, 14, 62, 126, 254, 510});
}

TEST_P(AttentionTest, DecodeWithSkewedContextLengthsMatchesReference) {
  ExpectBatchedDecodeMatchesReference({GetParam(), {2, 2, 64, 16}}, {290, 780, 300});
}

// The context repeats ten computed blocks, and ends just past a point at which a GPU's segments
// grow.
TEST_P(AttentionTest, VeryLongContextIsBitwiseIdenticalAcrossChunkSizes) {
  constexpr int kContextTokens = 32768 + 1008;
  AttentionHarness harness(GetParam(), {4, 1, 64, 16});
  TestSequence repeated_sequence = harness.MakeSequence(160, 1);
  harness.RunToCompletion(repeated_sequence, 160);
  TestSequence expected = harness.MakeSequence(20, 2);
  expected.tokens.insert(expected.tokens.begin(), kContextTokens, 0);
  expected.outputs.resize(kContextTokens);
  for (int i = 0; i < kContextTokens / 16; ++i) {
    expected.block_table.insert(expected.block_table.begin(),
                                repeated_sequence.block_table[i % 10]);
  }
  TestSequence actual = expected;
  harness.RunToCompletion(expected, 20);
  for (const int num_tokens : {1, 14, 4, 1}) harness.RunStep({{&actual, num_tokens}});
  EXPECT_TRUE(actual.outputs == expected.outputs);
}

TEST_P(AttentionTest, ManyKvHeadsMatchReference) {
  AttentionHarness harness(GetParam(), {14, 7, 128, 16});
  TestSequence sequence = harness.MakeSequence(35, 1);
  harness.RunToCompletion(sequence, 33);
  harness.ExpectMatchesReference(sequence);
}

TEST_P(AttentionTest, SequenceReadsSharedBlocksWrittenInSameBatch) {
  AttentionHarness harness(GetParam(), {2, 1, 64, 16});
  TestSequence first_sequence = harness.MakeSequence(40, 1);
  TestSequence second_sequence = harness.MakeSequence(40, 1);
  std::copy_n(first_sequence.block_table.begin(), 2, second_sequence.block_table.begin());
  second_sequence.outputs.resize(32);
  harness.RunStep({{&first_sequence, 40}, {&second_sequence, 8}});
  EXPECT_EQ(second_sequence.outputs.back(), first_sequence.outputs.back());
}

LABELED_TEST_P(AttentionTest, SharedPrefixAttentionIsBatchInvariant, kComputeSanitizerLabel) {
  AttentionHarness harness(GetParam(), {6, 2, 64, 32});
  TestSequence prefix = harness.MakeSequence(544, 1);
  harness.RunToCompletion(prefix, 160);
  std::vector<TestSequence> forks;
  for (const int prefix_length : {544, 512, 544, 288, 224, 544}) {
    const TestSequence suffix = harness.MakeSequence(20, 2 + forks.size());
    TestSequence& fork = forks.emplace_back(prefix);
    fork.tokens.resize(prefix_length);
    fork.outputs.resize(prefix_length);
    fork.block_table.resize(prefix_length / 32);
    fork.block_table.push_back(suffix.block_table[0]);
    fork.tokens.insert(fork.tokens.end(), suffix.tokens.begin(), suffix.tokens.end());
  }
  std::vector<TestSequence> unbatched_forks = forks;
  for (TestSequence& fork : unbatched_forks) harness.RunToCompletion(fork, 20);
  for (int step = 0; step < 20; ++step) {
    std::vector<std::pair<TestSequence*, int>> chunks;
    chunks.reserve(forks.size());
    for (TestSequence& fork : forks) chunks.emplace_back(&fork, 1 + chunks.size() % 3);
    harness.RunStep(chunks);
  }
  for (size_t i = 0; i < forks.size(); ++i) {
    EXPECT_TRUE(forks[i].outputs == unbatched_forks[i].outputs) << "sequence " << i;
  }
}

LABELED_TEST_P(AttentionTest, CopyOnWriteForkMatchesReference, kComputeSanitizerLabel) {
  AttentionHarness harness(GetParam(), {2, 2, 64, 16});
  TestSequence parent = harness.MakeSequence(30, 1);
  harness.RunToCompletion(parent, 30);
  TestSequence fork = harness.MakeSequence(30, 2);
  std::copy_n(parent.tokens.begin(), 21, fork.tokens.begin());
  fork.outputs.assign(parent.outputs.begin(), parent.outputs.begin() + 21);
  fork.block_table[0] = parent.block_table[0];
  harness.RunStep({{&fork, 2}},
                  {{.source = parent.block_table[1], .destination = fork.block_table[1]}});
  harness.RunToCompletion(fork, 3);
  harness.ExpectMatchesReference(fork);
}

TEST_P(AttentionTest, NanKvPropagatesOnlyToQueriesThatAttendToItsToken) {
  for (const DType dtype : {DType::kBf16, DType::kInt8}) {
    AttentionHarness harness(GetParam(), {2, 1, 64, 16, {.dtype = dtype}});
    TestSequence non_finite_sequence = harness.MakeSequence(30, 1);
    non_finite_sequence.tokens[21] = kNonFiniteToken;
    harness.RunToCompletion(non_finite_sequence, 30);
    for (int position = 21; position < 30; ++position) {
      EXPECT_TRUE(std::isnan(non_finite_sequence.outputs[position][0])) << "position " << position;
    }
    non_finite_sequence.outputs.resize(21);
    harness.ExpectMatchesReference(non_finite_sequence);

    // The stale NaN must not affect a sequence that reuses the blocks.
    TestSequence next_sequence = harness.MakeSequence(20, 2);
    next_sequence.block_table = non_finite_sequence.block_table;
    harness.RunToCompletion(next_sequence, 3);
    harness.ExpectMatchesReference(next_sequence);
  }
}

TEST_P(AttentionTest, SlidingWindowAndInt8KvMatchReferenceForAnyChunkSize) {
  for (const KvCacheConfig kv : {KvCacheConfig{.window_size = 1},
                                 {.window_size = 37},
                                 {.window_size = 260},
                                 {.dtype = DType::kInt8},
                                 {.dtype = DType::kInt8, .window_size = 16}}) {
    SCOPED_TRACE(kv.window_size);
    const int head_size = kv.window_size % 2 == 0 ? 128 : 64;
    AttentionHarness baseline_harness(GetParam(), {4, 2, head_size, 32, kv});
    TestSequence expected = baseline_harness.MakeSequence(kv.window_size == 260 ? 550 : 300, 1);
    baseline_harness.RunToCompletion(expected, 160);
    baseline_harness.ExpectMatchesReference(expected);

    AttentionHarness chunked_harness(GetParam(), {4, 2, head_size, 16, kv});
    TestSequence actual = chunked_harness.MakeSequence(std::ssize(expected.tokens), 1);
    for (int step = 0; actual.outputs.size() < actual.tokens.size(); ++step) {
      chunked_harness.RunStep({{&actual, step % 2 == 0 ? 1 : 22}});
    }
    EXPECT_TRUE(actual.outputs == expected.outputs);
  }
}

TEST_P(AttentionTest, EveryHeadSizeMatchesReferenceForAnyChunkSize) {
  for (int head_size = kHeadSizeMultiple; head_size <= kMaxHeadSize;
       head_size += kHeadSizeMultiple) {
    for (const DType dtype : {DType::kBf16, DType::kInt8}) {
      SCOPED_TRACE(testing::Message()
                   << "head_size " << head_size << ", int8 " << (dtype == DType::kInt8));
      AttentionHarness harness(GetParam(), {3, 1, head_size, 16, {.dtype = dtype}});
      TestSequence expected = harness.MakeSequence(head_size % 80 == 16 ? 270 : 70, 1);
      harness.RunToCompletion(expected, 160);
      harness.ExpectMatchesReference(expected);
      TestSequence actual = expected;
      actual.outputs.resize(expected.outputs.size() - 10);
      for (const int chunk_size : {1, 2, 7}) harness.RunStep({{&actual, chunk_size}});
      EXPECT_TRUE(actual.outputs == expected.outputs);
    }
  }
}

TEST_P(AttentionTest, PartialAndDisabledRopeMatchReference) {
  for (const AttentionConfig config : {AttentionConfig{2, 1, 128, 16, {}, {}, 48},
                                       {2, 1, 80, 16, {}, {}, 30},
                                       {2, 1, 64, 16, {.dtype = DType::kInt8}, {}, 1},
                                       {2, 1, 64, 16, {}, {.has_rope = false}}}) {
    SCOPED_TRACE(config.num_rope_pairs);
    AttentionHarness harness(GetParam(), config);
    TestSequence sequence = harness.MakeSequence(40, 1);
    harness.RunToCompletion(sequence, 39);
    harness.ExpectMatchesReference(sequence);
  }
}

// The plan covers the whole context, with a shared prefix that the window may exclude entirely.
TEST_P(AttentionTest, LayerWindowIsBitwiseIdenticalToCacheWindow) {
  for (const int window_size : {5, 100, 300}) {
    SCOPED_TRACE(window_size);
    std::vector<std::vector<std::vector<float>>> outputs;
    for (const AttentionConfig config :
         {AttentionConfig{4, 2, 64, 32, {.window_size = window_size}},
          {4, 2, 64, 32, {}, {.window_size = window_size}}}) {
      AttentionHarness harness(GetParam(), config);
      TestSequence sequence = harness.MakeSequence(580, 1);
      for (const int chunk_size : {160, 160, 160, 64}) harness.RunStep({{&sequence, chunk_size}});
      std::vector<TestSequence> forks(4, sequence);
      std::vector<std::pair<TestSequence*, int>> chunks;
      for (TestSequence& fork : forks) {
        std::ranges::copy(harness.MakeSequence(64, 2).block_table, &fork.block_table[544 / 32]);
        chunks.emplace_back(&fork, 4 - chunks.size());
      }
      for (int step = 0; step < 9; ++step) harness.RunStep(chunks);
      harness.ExpectMatchesReference(forks.front());
      outputs.push_back(forks.front().outputs);
    }
    EXPECT_TRUE(outputs[0] == outputs[1]);
  }
}

TEST_P(AttentionTest, BlockCopiesSwapThroughHostWithinOneBatch) {
  for (const DType dtype : {DType::kBf16, DType::kInt8}) {
    AttentionHarness harness(GetParam(), {2, 2, 64, 16, {.dtype = dtype, .num_host_blocks = 2}});
    TestSequence first_sequence = harness.MakeSequence(15, 1);
    TestSequence second_sequence = harness.MakeSequence(15, 2);
    harness.RunStep({{&first_sequence, 9}, {&second_sequence, 9}});
    const BlockId device_block = first_sequence.block_table[0];
    constexpr BlockId kHostBlock = kNumTestBlocks;
    const std::vector<BlockCopy> swap_copies = {{device_block, kHostBlock},
                                                {second_sequence.block_table[0], kHostBlock + 1},
                                                {kHostBlock + 1, device_block}};
    second_sequence.block_table[0] = device_block;
    harness.RunStep({{&second_sequence, 3}}, swap_copies);
    harness.RunStep({{&first_sequence, 6}},
                    {{device_block, kHostBlock + 1}, {kHostBlock, device_block}});
    harness.RunStep({{&second_sequence, 3}},
                    {{device_block, kHostBlock}, {kHostBlock + 1, device_block}});
    harness.ExpectMatchesReference(first_sequence);
    harness.ExpectMatchesReference(second_sequence);
  }
}

TEST_P(AttentionTest, UniformAttentionOverConstantValuesMatchesReference) {
  AttentionHarness harness(GetParam(), {1, 1, 64, 16}, [](HostMatrix& qkv_table) {
    for (size_t i = 0; i < qkv_table.values.size(); ++i) {
      qkv_table.values[i] = i / 64 % 3 == 0 ? 0 : -2;
    }
  });
  TestSequence sequence = harness.MakeSequence(260, 1);
  harness.RunToCompletion(sequence, 160);
  harness.ExpectMatchesReference(sequence);
}

TEST_P(AttentionTest, InfiniteValueDoesNotAffectEarlierQueries) {
  AttentionHarness harness(GetParam(), {2, 1, 64, 16}, [](HostMatrix& qkv_table) {
    qkv_table.at(kNonFiniteToken, qkv_table.num_columns - 1) = INFINITY;
  });
  TestSequence non_finite_sequence = harness.MakeSequence(30, 1);
  non_finite_sequence.tokens[21] = kNonFiniteToken;
  harness.RunToCompletion(non_finite_sequence, 30);
  non_finite_sequence.outputs.resize(21);
  harness.ExpectMatchesReference(non_finite_sequence);
}

TEST_ON_EVERY_DEVICE(AttentionTest);

}  // namespace
}  // namespace caravan
