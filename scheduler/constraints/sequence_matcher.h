#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "scheduler/constraints/compiled_grammar.h"
#include "scheduler/request_params.h"

namespace caravan {

// One sequence's position in its grammar. The engine thread records tokens and reads the results of
// jobs, which run on another thread, one at a time. Only RunJob may be called on that thread.
class SequenceMatcher {
 public:
  static constexpr int kMaxForcedTokens = 16;

  SequenceMatcher(std::shared_ptr<const CompiledGrammar> grammar, const RequestParams& params);

  const GrammarSource& source() const { return *source_; }

  void RecordToken(TokenId token);

  // True from PrepareJob until the end of RunJob.
  bool is_busy() const { return is_busy_.load(std::memory_order_acquire); }

  // True if the last job has ended, has succeeded, and has matched every recorded token.
  bool is_up_to_date() const { return !is_busy() && status_.ok() && recorded_tokens_.empty(); }

  // The error of a job that has ended, if there was one.
  absl::Status GetError() const { return is_busy() ? absl::OkStatus() : status_; }

  // Prepares a job that matches the recorded tokens and finds the forced tokens after them. If
  // `needs_masks`, it also computes the mask of the next token, and of the token after each of
  // `draft_tokens`. Requires !is_busy().
  void PrepareJob(bool needs_masks, std::span<const TokenId> draft_tokens = {});
  void RunJob(YieldFunction yield);

  // True if GetMask is valid up to `num_draft_tokens`.
  bool HasMasks(int num_draft_tokens) const;

  // The mask after the first `num_draft_tokens` of the last job's draft. Null if the grammar
  // rejects one of those tokens.
  const TokenMask* GetMask(int num_draft_tokens) const;

  // A tokenization of the text that the grammar forces next. Empty unless is_up_to_date().
  std::span<const TokenId> GetForcedTokens() const;

 private:
  // Returns false if the grammar rejects a recorded token.
  bool AdvanceMatcher();
  void ComputeMasks();

  const std::shared_ptr<const CompiledGrammar> grammar_;
  const std::shared_ptr<const GrammarSource> source_;
  std::vector<TokenId> recorded_tokens_;  // Since the last PrepareJob.
  bool has_output_ = false;

  // While this is true, only the job may access the members below.
  std::atomic<bool> is_busy_ = false;
  std::vector<TokenId> job_tokens_;
  std::vector<TokenId> draft_tokens_;
  bool needs_masks_ = false;
  ResourceMeter meter_;
  std::optional<GrammarMatcher> matcher_;
  absl::Status status_;
  std::string forced_bytes_;
  std::vector<TokenId> forced_tokens_;
  std::vector<TokenMask> masks_;  // The first num_masks_ are valid.
  int num_masks_ = 0;
};

}  // namespace caravan
