#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "kvcache/kv_cache.h"
#include "scheduler/load_state.h"
#include "scheduler/logits_processor.h"
#include "scheduler/options.h"
#include "scheduler/request_params.h"
#include "scheduler/scheduler_output.h"
#include "scheduler/speculation/draft_state.h"
#include "scheduler/stats.h"

namespace caravan {

class Request;
struct Tenant;

// The result of the last attempt to admit a queued sequence.
struct AdmissionAttempt {
  // Tenant::admission_stamp at the attempt. num_required_blocks is reused until that field changes,
  // because only the tenant's admissions can add blocks that the sequence shares.
  int64_t admission_stamp = -1;
  int num_required_blocks = 0;
  int skip_count = 0;  // The number of same-tenant sequences admitted ahead of this sequence.
};

// The prompt and one output: the unit of scheduling. Steps advance num_computed_tokens toward
// length(), and the step that reaches it samples the next token.
struct Sequence {
  // `tokens` has capacity for at most max(kMinOutputCapacity, 2 * num_output_tokens()) output
  // tokens.
  static constexpr int kMinOutputCapacity = 256;
  static constexpr int kNumPrecomputedMasks = 8;

  Sequence(Request& request, int index);

  // Includes tokens in flight: those sampled by a step whose results are not yet recorded.
  int length() const { return static_cast<int>(tokens.size()) + num_tokens_in_flight; }
  int num_uncomputed_tokens() const { return length() - num_computed_tokens; }
  int num_output_tokens() const;

  // The position after the current draft. Requires draft_state.
  int draft_end_position() const { return length() + std::ssize(draft_state->draft.tokens); }

  // False if the token in flight is the last that max_tokens allows.
  bool is_schedulable() const;

  // True if only the newest output token is uncomputed. Otherwise the sequence is in prefill, of
  // its prompt or, after a pause, of its prompt and output.
  bool is_decoding() const;

  // True if the sequence decodes only when its grammar's mask is ready. See MaskScheduler.
  bool precomputes_mask() const { return std::ssize(tokens) < precomputed_mask_end; }
  void RequirePrecomputedMasks() {
    precomputed_mask_end = std::ssize(tokens) + kNumPrecomputedMasks;
  }

  // The length that selects the RoPE frequencies of the next chunk. See RopeLengthRule.
  int rope_length() const;
  bool needs_extended_rope() const;

  // Returns the first `num_tokens` tokens, without any that are in flight, keyed for the next
  // chunk's frequencies.
  Prefix GetPrefix(int num_tokens) const;
  // Returns the first num_computed_tokens tokens, keyed for has_extended_rope_kv.
  Prefix GetComputedPrefix() const;

  // A position whose logits are needed must be computed even if it is cached.
  int GetMaxReusableTokenCount() const;
  // Makes `match` the computed tokens of a sequence that has none.
  void AcquirePrefix(PrefixMatch match, KvCache& cache);

  // Returns the parameters, without adjustments, that sample the token at `position` from the
  // logits of a batch's token `token_index`.
  SamplingRequest MakeSamplingRequest(int token_index, int position) const;

  // Records the value of the oldest token in flight, and returns whether it ends the sequence.
  FinishReason AppendToken(TokenId token);

  // Discards the output after its first `num_kept_tokens` tokens. The sequence must not be
  // scheduled again.
  void TruncateOutput(int num_kept_tokens);

  Request& request;
  const int index;
  Stage stage = Stage::kUnstarted;

  std::vector<TokenId> tokens;
  int num_tokens_in_flight = 0;
  int last_sample_index = 0;  // The index in its batch's samples of the newest token in flight.

  BlockTable block_table;
  int num_computed_tokens = 0;  // Includes the tokens of the steps in flight.
  int max_computed_tokens = 0;  // The maximum of num_computed_tokens, which a pause resets.
  // True if steps before the one being built computed the whole prompt.
  bool has_computed_prompt = false;
  bool has_extended_rope_kv = false;  // needs_extended_rope() when its blocks were computed.

  int num_progress_steps = 0;  // The steps since its admission that raised max_computed_tokens.
  int pause_count = 0;
  int64_t admission_index = 0;     // Increases with each admission of any sequence.
  int64_t last_omitted_step = -1;  // See SelectStepSequences.
  AdmissionAttempt admission_attempt;

  LoadHistory load_history;
  std::unique_ptr<LoadState> load_state;  // Null unless it is loading.

  int precomputed_mask_end = 0;  // A position.
  bool is_waiting_for_mask = false;

  std::unique_ptr<DraftState> draft_state;  // Null unless it is running and has been drafted.
  LogitsProcessor logits_processor;
};

// The scheduler's state for one request.
class Request {
 public:
  // `memory_charge` is released after the request's state is freed.
  Request(RequestId id, RequestParams params, std::shared_ptr<const void> memory_charge = nullptr);
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  RequestId id() const { return id_; }
  const RequestParams& params() const { return params_; }
  int prompt_length() const { return static_cast<int>(params_.prompt.size()); }
  int max_length() const { return prompt_length() + params_.max_tokens; }
  const RopeLengthRule& rope_length_rule() const { return rope_length_rule_; }

  // Call before the request is scheduled.
  void SetRopeLengthRule(const RopeLengthRule& rule);

  // If params() has a grammar_source, call before the request is scheduled.
  void SetGrammar(std::shared_ptr<const CompiledGrammar> grammar);

  // Combines the tenant, cache_salt and, if they are extended, the set of RoPE frequencies.
  absl::string_view GetSalt(bool has_extended_rope) const {
    return {salt_.data(), has_extended_rope ? salt_.size() : num_base_salt_bytes_};
  }

  // Each sequence copies the prompt, so only the first exists until CreateAllSequences is called.
  std::span<Sequence> sequences() { return sequences_; }
  std::span<const Sequence> sequences() const { return sequences_; }
  void CreateAllSequences();

  // Returns the first position whose logits are still needed for prompt log-probabilities, if any.
  std::optional<int> GetNextPromptLogprobPosition() const {
    if (params_.num_prompt_logprobs == kNoLogprobs) return std::nullopt;
    if (prompt_logprob_position_ == prompt_length() - 1) return std::nullopt;
    return prompt_logprob_position_;
  }
  void AdvancePromptLogprobPosition() { ++prompt_logprob_position_; }

  Tenant* tenant = nullptr;  // Set while the request is in the scheduler.
  int num_finished_sequences = 0;
  int num_cached_tokens = 0;  // At the first admission.
  RequestTiming timing;
  WaitStepCounts wait_step_offsets = {};  // See WaitReasonTracker.

 private:
  const std::shared_ptr<const void> memory_charge_;
  const RequestId id_;
  const RequestParams params_;
  RopeLengthRule rope_length_rule_;
  std::shared_ptr<const CompiledGrammar> grammar_;
  std::string salt_;
  const size_t num_base_salt_bytes_;
  std::vector<Sequence> sequences_;
  int prompt_logprob_position_ = 0;
};

inline int Sequence::num_output_tokens() const {
  return static_cast<int>(tokens.size()) - request.prompt_length();
}

inline bool Sequence::is_schedulable() const { return length() < request.max_length(); }

inline int Sequence::rope_length() const {
  return request.rope_length_rule().recompute_on_crossing ? length() : request.prompt_length();
}

inline bool Sequence::needs_extended_rope() const {
  return rope_length() > request.rope_length_rule().original_length;
}

inline bool Sequence::is_decoding() const {
  return num_uncomputed_tokens() == 1 && num_computed_tokens >= request.prompt_length();
}

}  // namespace caravan
