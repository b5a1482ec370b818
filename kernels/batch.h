#pragma once

#include <array>
#include <vector>

#include "base/adapter_identity.h"
#include "base/ids.h"
#include "kernels/token_bitmask.h"

namespace caravan {

inline constexpr TokenId kNoToken = -1;
inline constexpr int kNoLogprobs = -1;
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kNoBitmask = -1;

// Consecutive tokens of a batch that are consecutive tokens of one sequence.
struct BatchSequence {
  int first_token_index;
  int num_tokens;
  int first_position;
  int block_table_offset;  // In Batch::block_tables.
  // A token's RoPE frequencies are those of a sequence of max(rope_length, position + 1) tokens.
  int rope_length = 0;
  AdapterSlot adapter = kNoAdapter;  // Ignored by a model whose shape has no adapters.
};

struct LogitAdjustment {
  constexpr float ApplyToLogit(float logit) const {
    return (logit > 0 ? logit / penalty : logit * penalty) + bias;
  }

  TokenId token;
  float penalty = 1;
  float bias = 0;
};

// A range of Batch::adjustments, in which no token repeats.
struct AdjustmentRange {
  int offset = 0;
  int num_adjustments = 0;
};

// How one sample's logits are adjusted. Each stage starts from the unadjusted logit, so the last
// stage that has a token determines its value. Samples may share ranges and bitmasks.
struct SampleAdjustments {
  constexpr bool empty() const {
    return penalty_bitmask_offset == kNoBitmask && request_range.num_adjustments == 0 &&
           sequence_range.num_adjustments == 0 && allowed_bitmask_offset == kNoBitmask;
  }

  // Stage 1: the tokens of this bitmask in Batch::token_bitmasks get `penalty` and no bias.
  int penalty_bitmask_offset = kNoBitmask;
  float penalty = 1;
  AdjustmentRange request_range;   // Stage 2.
  AdjustmentRange sequence_range;  // Stage 3.
  // Stage 4: the tokens that are not in this bitmask are banned.
  int allowed_bitmask_offset = kNoBitmask;
};

// The sampling parameters for one token's logits.
struct SamplingRequest {
  int token_index = 0;
  TokenId forced_token = kNoToken;  // If set, nothing is sampled: this token is only scored.
  int top_logprobs = kNoLogprobs;   // If 0 or more, log-probabilities are computed.
  SampleAdjustments adjustments;
  float temperature = 0;  // 0 is greedy: the lowest id among the highest logits.
  int top_k = 0;          // 0 disables top-k.
  float top_p = 1;
  float min_p = 0;
  float uniform_sample = 0;  // In [0, 1): the point in the kept tokens' CDF, in the order of ids.
};

// The input of one step. Within a layer, every token's key and value is written before any token
// attends, so a sequence may read blocks that another sequence fills in the same batch.
struct Batch {
  // [tokens] A negative entry is a token still in flight: the result of sample `~entry` of the
  // previous batch. Such entries occur only if max_steps_in_flight > 1.
  std::vector<TokenId> tokens;
  std::vector<int> positions;     // [tokens]
  std::vector<int> slot_mapping;  // [tokens] Each token's KV slot.
  std::vector<BatchSequence> sequences;
  std::vector<BlockId> block_tables;
  std::vector<BlockCopy> copies;  // Executed in order, before the forward pass.
  std::vector<SamplingRequest> samples;
  std::vector<LogitAdjustment> adjustments;
  std::vector<BitmaskWord> token_bitmasks;  // GetBitmaskWordCount(vocab_size) words per bitmask.

  // Keeps each vector's capacity.
  void Clear() {
    tokens.clear();
    positions.clear();
    slot_mapping.clear();
    sequences.clear();
    block_tables.clear();
    copies.clear();
    samples.clear();
    adjustments.clear();
    token_bitmasks.clear();
  }
};

struct TokenLogprob {
  TokenId token = kNoToken;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

// Log-probabilities are those of the unadjusted logits at temperature 1.
struct SampleResult {
  TokenLogprob chosen;  // kNoToken if a logit was not finite, or the adjustments ban every token.
  std::array<TokenLogprob, kMaxTopLogprobs> top;  // Descending; ties by id.
};

}  // namespace caravan
