#include "scheduler/logits_processor.h"

#include <algorithm>
#include <limits>

#include "scheduler/constraints/sequence_matcher.h"

namespace caravan {
namespace {

// An absl::flat_hash_map slot and its control byte.
constexpr int kIndexSlotBytes = sizeof(std::pair<TokenId, int>) + 1;

}  // namespace

AdjustmentRange AdjustmentWriter::AppendAdjustments(std::span<const LogitAdjustment> adjustments) {
  const int offset = std::ssize(batch_.adjustments);
  batch_.adjustments.append_range(adjustments);
  return {offset, static_cast<int>(adjustments.size())};
}

AdjustmentRange AdjustmentWriter::AppendSharedAdjustments(
    std::span<const LogitAdjustment> adjustments) {
  if (adjustments.empty()) return {};
  const auto [entry, is_new] = offset_by_shared_array_.try_emplace(adjustments.data());
  if (is_new) entry->second = AppendAdjustments(adjustments).offset;
  return {entry->second, static_cast<int>(adjustments.size())};
}

int AdjustmentWriter::AppendBitmask(std::span<const BitmaskWord> bitmask) {
  const int offset = std::ssize(batch_.token_bitmasks);
  batch_.token_bitmasks.append_range(bitmask);
  return offset;
}

int AdjustmentWriter::AppendSharedBitmask(std::span<const BitmaskWord> bitmask) {
  if (bitmask.empty()) return kNoBitmask;
  const auto [entry, is_new] = offset_by_shared_array_.try_emplace(bitmask.data());
  if (is_new) entry->second = AppendBitmask(bitmask);
  return entry->second;
}

int64_t LogitsProcessor::EstimateInitialHeapBytes(const RequestParams& params) {
  // A matcher charges its own state, and the constant covers its token lists and its charge.
  const int64_t matcher_bytes = params.grammar_source ? sizeof(SequenceMatcher) + 1024 : 0;
  return matcher_bytes +
         (params.bad_words.empty() ? 0 : BadWordMatcher::EstimateHeapBytes(params.bad_words));
}

// A vector is at least half full, and a hash table at least 7/16.
int64_t LogitsProcessor::EstimateHeapBytesPerOutputToken(const RequestParams& params) {
  if (!params.sampling.HasPenalties()) return 0;
  return 2 * sizeof(LogitAdjustment) + CeilDiv(16 * kIndexSlotBytes, 7);
}

LogitsProcessor::LogitsProcessor(const RequestParams& params)
    : params_(params),
      sampling_(params.sampling),
      state_(params.logits_state.get()),
      has_penalties_(state_ != nullptr && sampling_.HasPenalties()) {
  if (state_ == nullptr) return;
  const std::optional<BadWordAutomaton>& automaton = state_->bad_word_automaton();
  if (automaton && automaton->has_completions()) bad_word_matcher_ = state_->bad_word_matcher();
}

void LogitsProcessor::SetGrammar(std::shared_ptr<const CompiledGrammar> grammar) {
  if (grammar != nullptr) matcher_ = std::make_shared<SequenceMatcher>(std::move(grammar), params_);
}

void LogitsProcessor::RecordOutputToken(TokenId token) {
  ++num_output_tokens_;
  if (matcher_) matcher_->RecordToken(token);
  if (bad_word_matcher_) bad_word_matcher_->AppendToken(token);
  if (!has_penalties_) return;
  const auto entry =
      adjustment_index_by_token_.try_emplace(token, output_adjustments_.size()).first;
  PenalizeToken(token, entry->second, output_adjustments_);
}

void LogitsProcessor::PenalizeToken(TokenId token, size_t index,
                                    std::vector<LogitAdjustment>& adjustments) const {
  const bool is_new = index == adjustments.size();
  if (is_new) adjustments.push_back({token, sampling_.repetition_penalty, state_->FindBias(token)});
  float& bias = adjustments[index].bias;
  bias -= sampling_.frequency_penalty;
  if (is_new) bias -= sampling_.presence_penalty;
}

void LogitsProcessor::AdjustSample(int sample_index, int output_index,
                                   AdjustmentWriter& writer) const {
  SamplingRequest& sample = writer.batch().samples[sample_index];
  const TokenMask* const mask =
      matcher_ ? matcher_->GetMask(output_index - num_output_tokens_) : nullptr;
  // The end of the grammar overrides min_tokens and bad words, which could ban every EOS token.
  const bool must_end = mask != nullptr && mask->match_state == MatchState::kFinal;
  if (state_ != nullptr) {
    // Otherwise the unrecorded tokens may be in flight, and no adjustment depends on their values.
    const int num_draft_tokens = needs_last_token() ? output_index - num_output_tokens_ : 0;
    sample.adjustments = AppendRequestAdjustments(
        output_index,
        std::span(writer.batch().tokens).first(sample.token_index + 1).last(num_draft_tokens),
        must_end, writer);
  }
  if (mask == nullptr) return;
  int& allowed_offset = sample.adjustments.allowed_bitmask_offset;
  allowed_offset = AppendGrammarTokens(*mask, allowed_offset, writer);
}

void LogitsProcessor::AdjustDraftModelSample(SamplingRequest& sample,
                                             std::span<const TokenId> draft_tokens,
                                             AdjustmentWriter& writer) const {
  if (state_ == nullptr) return;
  sample.adjustments = AppendRequestAdjustments(num_output_tokens_ + std::ssize(draft_tokens),
                                                draft_tokens, /*must_end=*/false, writer);
}

SampleAdjustments LogitsProcessor::AppendRequestAdjustments(int output_index,
                                                            std::span<const TokenId> draft_tokens,
                                                            bool must_end,
                                                            AdjustmentWriter& writer) const {
  return {
      .penalty_bitmask_offset = writer.AppendSharedBitmask(state_->penalty_bitmask()),
      .penalty = sampling_.repetition_penalty,
      .request_range = writer.AppendSharedAdjustments(
          state_->GetAdjustments(must_end ? std::numeric_limits<int>::max() : output_index)),
      .sequence_range = AppendPenalties(draft_tokens, writer),
      .allowed_bitmask_offset = must_end ? kNoBitmask : AppendAllowedTokens(draft_tokens, writer)};
}

AdjustmentRange LogitsProcessor::AppendPenalties(std::span<const TokenId> draft_tokens,
                                                 AdjustmentWriter& writer) const {
  if (!has_penalties_) return {};
  std::vector<LogitAdjustment>& adjustments = writer.batch().adjustments;
  const auto [offset, num_recorded] = writer.AppendAdjustments(output_adjustments_);
  for (const TokenId token : draft_tokens) {
    const auto entry = adjustment_index_by_token_.find(token);
    const size_t index =
        entry != adjustment_index_by_token_.end()
            ? offset + entry->second
            : std::ranges::find(adjustments.begin() + offset + num_recorded, adjustments.end(),
                                token, &LogitAdjustment::token) -
                  adjustments.begin();
    PenalizeToken(token, index, adjustments);
  }
  return {offset, static_cast<int>(adjustments.size()) - offset};
}

int LogitsProcessor::AppendGrammarTokens(const TokenMask& mask, int allowed_offset,
                                         AdjustmentWriter& writer) const {
  const int offset = writer.AppendBitmask(mask.bitmask);
  BitmaskWord* const bitmasks = writer.batch().token_bitmasks.data();
  BitmaskWord* const bitmask = bitmasks + offset;
  const auto update_token = mask.match_state == MatchState::kIncomplete ? EraseToken : InsertToken;
  for (const TokenId token : params_.stop_tokens) update_token(bitmask, token);
  if (mask.match_state == MatchState::kFinal) {
    for (const TokenId token : matcher_->source().eos_tokens) InsertToken(bitmask, token);
  }
  if (allowed_offset == kNoBitmask) return offset;
  for (int i = 0; i < mask.bitmask.size(); ++i) bitmask[i] &= bitmasks[allowed_offset + i];
  return offset;
}

int LogitsProcessor::AppendAllowedTokens(std::span<const TokenId> draft_tokens,
                                         AdjustmentWriter& writer) const {
  const std::optional<BadWordAutomaton>& automaton = state_->bad_word_automaton();
  if (!automaton) return kNoBitmask;
  const std::span<const BitmaskWord> allowed_tokens = automaton->allowed_tokens();
  if (!bad_word_matcher_) return writer.AppendSharedBitmask(allowed_tokens);

  BadWordMatcher matcher = *bad_word_matcher_;
  for (const TokenId token : draft_tokens) matcher.AppendToken(token);
  if (!matcher.HasCompletions()) return writer.AppendSharedBitmask(allowed_tokens);

  const int offset = writer.AppendBitmask(allowed_tokens);
  matcher.EraseCompletions(std::span(writer.batch().token_bitmasks).subspan(offset));
  return offset;
}

int64_t LogitsProcessor::CountHeapBytes() const {
  return output_adjustments_.capacity() * sizeof(LogitAdjustment) +
         adjustment_index_by_token_.capacity() * kIndexSlotBytes +
         bad_word_matcher_.transform(&BadWordMatcher::CountHeapBytes).value_or(0);
}

}  // namespace caravan
