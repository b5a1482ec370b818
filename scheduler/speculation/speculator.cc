#include "scheduler/speculation/speculator.h"

#include <algorithm>
#include <array>
#include <memory>
#include <ranges>
#include <utility>

#include "base/status.h"
#include "scheduler/constraints/sequence_matcher.h"

namespace caravan {
namespace {

// If a token this likely has no gain, the step is compute-bound and no n-gram index is built.
constexpr double kHighAcceptance = 0.9;
// Each likely n-gram or forced draft makes up for the lost overlap of this many sequences.
constexpr int kSequencesPerLikelyDraft = 16;
constexpr int kMinLongDraftTokens = 4;
constexpr double kLikelyAcceptance = 0.4;

DraftState& GetOrCreateDraftState(Sequence& sequence) {
  if (sequence.draft_state == nullptr) sequence.draft_state = std::make_unique<DraftState>();
  return *sequence.draft_state;
}

std::span<const TokenId> GetForcedTokens(const Sequence& sequence) {
  const SequenceMatcher* const matcher = sequence.logits_processor.matcher().get();
  return matcher == nullptr ? std::span<const TokenId>() : matcher->GetForcedTokens();
}

bool CanDraft(const Sequence* sequence) {
  return sequence->is_decoding() && !sequence->precomputes_mask();
}

// True if there is a draft model, and the next draft token of `sequence` is within its context.
bool CanRunModel(const SchedulerOptions& options, const Sequence& sequence) {
  return options.draft_model && sequence.draft_end_position() < options.draft_model->max_seq_len;
}

}  // namespace

Speculator::Speculator(const SchedulerOptions& options, KvCache& cache, bool overlaps_steps,
                       const std::function<absl::Time()>& clock)
    : options_(options),
      cache_(cache),
      overlaps_steps_(overlaps_steps),
      clock_(clock),
      policy_(options) {
  if (options.draft_model) model_proposer_.emplace(options, cache);
}

// --- Estimates

bool Speculator::IsMemoryBound(int num_sequences) const {
  return HasTokenBudget(num_sequences, 0) &&
         policy_.ComputeGain(kHighAcceptance, num_sequences, num_sequences) > 0;
}

bool Speculator::IsModelProfitable(const Sequence& sequence, int num_sequences) const {
  return CanRunModel(options_, sequence) &&
         policy_.IsModelProfitable(sequence, model_proposer_->CountUncomputedTokens(sequence),
                                   PredictAcceptance(sequence, {}), num_sequences);
}

Sequence* Speculator::FindProbedSequence(std::span<Sequence* const> sequences) const {
  const auto sequence = std::ranges::find_if(sequences, [&](const Sequence* candidate) {
    return CanDraft(candidate) && CanRunModel(options_, *candidate) &&
           policy_.CanProbeModel(*candidate, model_proposer_->CountUncomputedTokens(*candidate),
                                 std::ssize(sequences));
  });
  return sequence == sequences.end() ? nullptr : *sequence;
}

double Speculator::PredictAcceptance(const Sequence& sequence, AcceptanceFeature feature) const {
  return acceptance_model_.PredictAcceptance(feature, sequence.draft_state->acceptance_biases);
}

bool Speculator::ShouldWaitForTokens(std::span<Sequence* const> running) const {
  const int num_sequences = std::ranges::count_if(running, &Sequence::is_decoding);
  if (num_sequences == 0 || !IsMemoryBound(num_sequences)) return false;
  int num_likely_drafts = 0;
  for (Sequence* sequence : running | std::views::filter(CanDraft)) {
    const auto proposal =
        GetOrCreateDraftState(*sequence).ngram_proposer.ProposeToken(sequence->tokens);
    if (IsModelProfitable(*sequence, num_sequences)) return true;
    num_likely_drafts +=
        GetForcedTokens(*sequence).size() >= kMinLongDraftTokens ||
        (proposal && PredictAcceptance(*sequence, AcceptanceFeature::FromMatchLength(
                                                      proposal->match_length)) > kLikelyAcceptance);
  }
  return num_likely_drafts * kSequencesPerLikelyDraft >= num_sequences ||
         FindProbedSequence(running) != nullptr;
}

// --- Drafting

absl::Status Speculator::ProposeDrafts(std::span<Sequence* const> sequences, DraftBuilder& builder,
                                       Step& step) {
  num_decode_sequences_ = std::ssize(sequences);
  if (sequences.empty() || !CanDraftForcedTokens(num_decode_sequences_)) return absl::OkStatus();
  const bool is_memory_bound = IsMemoryBound(num_decode_sequences_);
  std::vector<Candidate> candidates;
  for (Sequence* sequence : sequences | std::views::filter(CanDraft)) {
    const std::span<const TokenId> forced_tokens = GetForcedTokens(*sequence);
    if (forced_tokens.empty() && !is_memory_bound) continue;
    DraftState& state = GetOrCreateDraftState(*sequence);
    state.draft = {.first_position = sequence->length()};
    AcceptanceModel::DecayBiases(state.acceptance_biases);
    const bool has_all_forced_tokens = std::ranges::all_of(forced_tokens, [&](TokenId token) {
      return CanDraftForcedTokens(num_decode_sequences_ + builder.num_draft_tokens()) &&
             builder.AppendToken(*sequence, token);
    });
    if (has_all_forced_tokens && is_memory_bound) {
      candidates.push_back({sequence, IsModelProfitable(*sequence, num_decode_sequences_)});
    }
  }

  expected_tokens_ = builder.num_draft_tokens();
  Sequence* probed_sequence = is_memory_bound ? FindProbedSequence(sequences) : nullptr;
  while (!candidates.empty() && HasTokenBudget(num_decode_sequences_, builder.num_draft_tokens())) {
    RETURN_IF_ERROR(RunRound(candidates, std::exchange(probed_sequence, nullptr), builder, step));
  }
  policy_.RecordDrafts(num_decode_sequences_, builder.num_draft_tokens(), expected_tokens_);
  return absl::OkStatus();
}

// Removes the candidates whose drafts do not grow.
absl::Status Speculator::RunRound(std::vector<Candidate>& candidates, Sequence* probed_sequence,
                                  DraftBuilder& builder, Step& step) {
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return !builder.CanAppendToken(*candidate.sequence);
  });
  std::ranges::stable_sort(candidates, std::greater(), [](const Candidate& candidate) {
    return candidate.sequence->draft_state->draft.acceptance_probability;
  });
  PredictFromNgrams(candidates);

  std::vector<Sequence*> model_sequences = SelectModelSequences(candidates, builder);
  if (model_sequences.empty() &&
      std::ranges::contains(candidates, probed_sequence, &Candidate::sequence)) {
    model_sequences = {probed_sequence};
  }
  ASSIGN_OR_RETURN(const std::vector<TokenLogprob> proposals, RunModel(model_sequences, step));

  std::vector<Candidate> growing_candidates;
  size_t proposal_index = 0;
  for (const Candidate& candidate : candidates) {
    Sequence& sequence = *candidate.sequence;
    std::optional<TokenPrediction> best = candidate.ngram_prediction;
    if (proposal_index < proposals.size() && model_sequences[proposal_index] == &sequence) {
      const auto [token, logprob] = proposals[proposal_index++];
      if (token == kNoToken) continue;
      const TokenPrediction prediction = {sequence.draft_end_position(), token,
                                          AcceptanceFeature::FromLogprob(logprob)};
      sequence.draft_state->draft.predictions.append_range(
          std::array{prediction, TokenPrediction{prediction.position, token}});
      if (!best || PredictAcceptance(sequence, prediction.feature) >
                       PredictAcceptance(sequence, best->feature)) {
        best = prediction;
      }
    }
    if (best && AppendIfProfitable(sequence, *best, builder)) {
      growing_candidates.push_back(candidate);
    }
  }
  candidates = std::move(growing_candidates);
  return absl::OkStatus();
}

void Speculator::PredictFromNgrams(std::span<Candidate> candidates) const {
  for (Candidate& candidate : candidates) {
    const Sequence& sequence = *candidate.sequence;
    DraftState& state = *sequence.draft_state;
    candidate.ngram_prediction.reset();
    const auto proposal = state.ngram_proposer.ProposeToken(sequence.tokens, state.draft.tokens);
    if (!proposal) continue;
    candidate.ngram_prediction = state.draft.predictions.emplace_back(
        sequence.draft_end_position(), proposal->token,
        AcceptanceFeature::FromMatchLength(proposal->match_length));
  }
}

// Returns, in order, the candidates for which the draft model has a higher gain than the n-gram.
std::vector<Sequence*> Speculator::SelectModelSequences(std::span<const Candidate> candidates,
                                                        const DraftBuilder& builder) const {
  std::vector<Sequence*> sequences;
  double total_advantage = 0;
  int num_new_tokens = 0;
  for (const auto& [sequence, may_use_model, ngram_prediction] : candidates) {
    if (!HasTokenBudget(num_decode_sequences_, builder.num_draft_tokens() + num_new_tokens)) break;
    const auto compute_gain = [&](AcceptanceFeature feature) {
      return policy_.ComputeGain(sequence->draft_state->draft.acceptance_probability *
                                     PredictAcceptance(*sequence, feature),
                                 num_decode_sequences_, builder.num_step_tokens() + num_new_tokens);
    };
    const double ngram_gain =
        ngram_prediction ? std::max(0.0, compute_gain(ngram_prediction->feature)) : 0;
    const double advantage = compute_gain({}) - ngram_gain;
    const int count = std::ssize(sequences);
    const bool uses_model =
        may_use_model && CanRunModel(options_, *sequence) &&
        advantage > policy_.GetModelCost(count + 2) - policy_.GetModelCost(count + 1);
    num_new_tokens += uses_model || ngram_gain > 0;
    if (!uses_model) continue;
    sequences.push_back(sequence);
    total_advantage += advantage;
  }
  if (total_advantage <= policy_.GetModelCost(std::ssize(sequences))) sequences.clear();
  return sequences;
}

absl::StatusOr<std::vector<TokenLogprob>> Speculator::RunModel(std::span<Sequence* const> sequences,
                                                               Step& step) {
  if (sequences.empty()) return std::vector<TokenLogprob>();
  // An allocation may have evicted a block, which must be copied before it is overwritten.
  cache_.TakeCopies(step.batch.copies);
  model_proposer_->RecordCopies(std::span(step.batch.copies).subspan(num_recorded_copies_));
  num_recorded_copies_ = std::ssize(step.batch.copies);

  const absl::Time start_time = clock_();
  ASSIGN_OR_RETURN(std::vector<TokenLogprob> proposals, model_proposer_->ProposeTokens(sequences));
  const absl::Duration latency = clock_() - start_time;
  model_latency_ += latency;
  policy_.RecordModelStep(model_proposer_->num_step_tokens(), proposals.front().token != kNoToken,
                          latency);
  return proposals;
}

bool Speculator::AppendIfProfitable(Sequence& sequence, const TokenPrediction& prediction,
                                    DraftBuilder& builder) {
  Draft& draft = sequence.draft_state->draft;
  const double probability =
      draft.acceptance_probability * PredictAcceptance(sequence, prediction.feature);
  const bool is_from_model = prediction.feature.predictor != Predictor::kNgramMatch;
  if (!HasTokenBudget(num_decode_sequences_, builder.num_draft_tokens()) ||
      policy_.ComputeGain(probability, num_decode_sequences_, builder.num_step_tokens()) <= 0 ||
      !builder.AppendToken(sequence, prediction.token, is_from_model)) {
    return false;
  }
  draft.acceptance_probability = probability;
  expected_tokens_ += probability;
  return true;
}

// --- Results

void Speculator::RecordBatch(const Batch& batch) {
  if (!model_proposer_) return;
  model_proposer_->RecordCopies(
      std::span(batch.copies).subspan(std::exchange(num_recorded_copies_, 0)));
  model_proposer_->RecordTargetBatch(batch);
}

void Speculator::RecordStepLatency(const StepStats& stats, absl::Duration latency) {
  latency -= std::exchange(model_latency_, {});
  if (options_.max_speculative_batch_tokens == 0) return;
  if (stats.num_decode_sequences == 0 || stats.num_prefill_sequences > 0) return;
  policy_.RecordTargetStep(stats.num_decode_sequences, stats.num_draft_tokens, latency);
}

void Speculator::RecordToken(Sequence& sequence, TokenId token) {
  if (sequence.draft_state == nullptr) return;
  Draft& draft = sequence.draft_state->draft;
  const int position = std::ssize(sequence.tokens);
  for (const TokenPrediction& prediction : draft.predictions) {
    if (prediction.position != position) continue;
    acceptance_model_.RecordOutcome(prediction.feature, prediction.token == token,
                                    sequence.draft_state->acceptance_biases);
  }
  const size_t index = position - draft.first_position;
  if (index >= draft.tokens.size() || draft.tokens[index] != token) draft = {};
}

}  // namespace caravan
