#include "scheduler/constraints/sequence_matcher.h"

#include <utility>

#include "base/status.h"

namespace caravan {

SequenceMatcher::SequenceMatcher(std::shared_ptr<const CompiledGrammar> grammar,
                                 const RequestParams& params)
    : grammar_(std::move(grammar)),
      source_(params.grammar_source),
      meter_(grammar_->limits().max_matcher_bytes,
             params.create_memory_charge ? params.create_memory_charge() : nullptr) {}

void SequenceMatcher::RecordToken(TokenId token) {
  recorded_tokens_.push_back(token);
  has_output_ = true;
}

void SequenceMatcher::PrepareJob(bool needs_masks, std::span<const TokenId> draft_tokens) {
  job_tokens_.assign_range(recorded_tokens_);
  recorded_tokens_.clear();
  draft_tokens_.assign_range(draft_tokens);
  needs_masks_ = needs_masks;
  is_busy_.store(true, std::memory_order_release);
}

void SequenceMatcher::RunJob(YieldFunction yield) {
  bool has_matched = false;
  const auto run_job = [&] {
    has_matched = AdvanceMatcher();
    if (has_matched && needs_masks_) ComputeMasks();
  };
  if (status_.ok()) {
    status_ = meter_.RunFunction(run_job, grammar_->limits().max_step_cpu_time, yield);
    if (status_.ok() && !has_matched) {
      status_ = absl::InternalError("the grammar rejects a sampled token");
    }
    if (!status_.ok()) {
      status_ = WithContext(absl::StrCat(source_->field, " cannot match the output"), status_);
    }
  }
  is_busy_.store(false, std::memory_order_release);
}

bool SequenceMatcher::AdvanceMatcher() {
  if (!matcher_) matcher_.emplace(*grammar_);
  if (job_tokens_.empty()) return true;
  const GrammarVocabulary& vocabulary = grammar_->vocabulary();
  for (const TokenId token : job_tokens_) {
    if (!matcher_->AcceptToken(token)) return false;
    forced_bytes_.erase(0, vocabulary.GetTokenBytes(token).size());
  }
  if (forced_bytes_.empty()) forced_bytes_ = matcher_->FindForcedBytes();
  forced_tokens_ = vocabulary.SplitIntoTokens(forced_bytes_, kMaxForcedTokens);
  num_masks_ = 0;
  return true;
}

void SequenceMatcher::ComputeMasks() {
  if (masks_.size() <= draft_tokens_.size()) masks_.resize(draft_tokens_.size() + 1);
  if (num_masks_ == 0) matcher_->FillMask(masks_.front());
  num_masks_ = 1;
  for (const TokenId token : draft_tokens_) {
    if (!matcher_->AcceptToken(token)) break;
    matcher_->FillMask(masks_[num_masks_++]);
  }
  matcher_->RollBackTokens(num_masks_ - 1);
}

bool SequenceMatcher::HasMasks(int num_draft_tokens) const {
  if (!has_output_) return true;
  return is_up_to_date() && num_masks_ > 0 && num_draft_tokens <= std::ssize(draft_tokens_);
}

const TokenMask* SequenceMatcher::GetMask(int num_draft_tokens) const {
  if (!has_output_) return &grammar_->initial_mask();
  return num_draft_tokens < num_masks_ ? &masks_[num_draft_tokens] : nullptr;
}

std::span<const TokenId> SequenceMatcher::GetForcedTokens() const {
  return is_up_to_date() ? forced_tokens_ : std::span<const TokenId>();
}

}  // namespace caravan
