#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "scheduler/logits_state.h"
#include "scheduler/request_params.h"

namespace caravan {

class CompiledGrammar;
class SequenceMatcher;
struct TokenMask;

// Appends to a batch's adjustments and token bitmasks. An array that several samples share is
// appended once, and must not change or be freed during the writer's lifetime.
class AdjustmentWriter {
 public:
  explicit AdjustmentWriter(Batch& batch) : batch_(batch) {}

  Batch& batch() { return batch_; }

  AdjustmentRange AppendAdjustments(std::span<const LogitAdjustment> adjustments);
  AdjustmentRange AppendSharedAdjustments(std::span<const LogitAdjustment> adjustments);

  // Both methods return the offset of `bitmask` in Batch::token_bitmasks.
  int AppendBitmask(std::span<const BitmaskWord> bitmask);
  int AppendSharedBitmask(std::span<const BitmaskWord> bitmask);

 private:
  Batch& batch_;
  absl::flat_hash_map<const void*, int> offset_by_shared_array_;
};

// One sequence's penalties, bad-word matches and grammar. With the request's LogitsState, they
// determine the adjustments of the sequence's samples.
class LogitsProcessor {
 public:
  // CountHeapBytes() is at most EstimateInitialHeapBytes, plus EstimateHeapBytesPerOutputToken for
  // each distinct output token.
  static int64_t EstimateInitialHeapBytes(const RequestParams& params);
  static int64_t EstimateHeapBytesPerOutputToken(const RequestParams& params);

  // `params` must outlive the processor.
  explicit LogitsProcessor(const RequestParams& params);

  // Does nothing if `grammar` is null. Call before any token is recorded.
  void SetGrammar(std::shared_ptr<const CompiledGrammar> grammar);

  // Null if the output is unconstrained.
  const std::shared_ptr<SequenceMatcher>& matcher() const { return matcher_; }

  // False if AdjustSample need not be called.
  bool is_enabled() const { return state_ != nullptr || matcher_ != nullptr; }

  // True if the adjustments for a position depend on the token at the previous position.
  bool needs_last_token() const {
    return has_penalties_ || bad_word_matcher_.has_value() || matcher_ != nullptr;
  }

  void RecordOutputToken(TokenId token);

  // Sets the adjustments of sample `sample_index` of the writer's batch, which samples the output
  // token at `output_index`. If needs_last_token(), each earlier output token must be recorded or
  // be a draft token in that batch, and matcher() must have the mask.
  void AdjustSample(int sample_index, int output_index, AdjustmentWriter& writer) const;

  // Like AdjustSample for the token after the recorded ones and `draft_tokens`, but without the
  // grammar, whose masks are computed after drafting.
  void AdjustDraftModelSample(SamplingRequest& sample, std::span<const TokenId> draft_tokens,
                              AdjustmentWriter& writer) const;

  int64_t CountHeapBytes() const;

 private:
  // If `must_end`, min_tokens and the bad words do not apply. Requires state_.
  SampleAdjustments AppendRequestAdjustments(int output_index,
                                             std::span<const TokenId> draft_tokens, bool must_end,
                                             AdjustmentWriter& writer) const;

  AdjustmentRange AppendPenalties(std::span<const TokenId> draft_tokens,
                                  AdjustmentWriter& writer) const;
  // Counts an occurrence of `token`, whose adjustment is at `index` or is appended there.
  void PenalizeToken(TokenId token, size_t index, std::vector<LogitAdjustment>& adjustments) const;

  // Returns the offset of the bitmask of the tokens that complete no bad word.
  int AppendAllowedTokens(std::span<const TokenId> draft_tokens, AdjustmentWriter& writer) const;

  // Returns the offset of the intersection of `mask` and the bitmask at `allowed_offset`, if any.
  int AppendGrammarTokens(const TokenMask& mask, int allowed_offset,
                          AdjustmentWriter& writer) const;

  const RequestParams& params_;
  const SamplingParams& sampling_;
  const LogitsState* const state_;
  const bool has_penalties_;
  int num_output_tokens_ = 0;
  std::vector<LogitAdjustment> output_adjustments_;  // One for each distinct output token.
  absl::flat_hash_map<TokenId, int> adjustment_index_by_token_;
  std::optional<BadWordMatcher> bad_word_matcher_;  // Unset if no word can span two tokens.
  std::shared_ptr<SequenceMatcher> matcher_;
};

}  // namespace caravan
