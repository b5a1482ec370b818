#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "scheduler/speculation/acceptance_model.h"
#include "scheduler/speculation/draft_builder.h"
#include "scheduler/speculation/draft_policy.h"
#include "scheduler/speculation/model_proposer.h"
#include "scheduler/step.h"

namespace caravan {

// Speculative decoding: chooses each step's draft tokens. A draft starts with the tokens that its
// grammar forces. It then grows by one token per round, from the proposer with the highest expected
// gain, until neither has a gain.
class Speculator {
 public:
  // The references must outlive the speculator.
  Speculator(const SchedulerOptions& options, KvCache& cache, bool overlaps_steps,
             const std::function<absl::Time()>& clock);

  // Nearly all forced tokens are accepted, so they are drafted at any batch size unless that
  // prevents the overlap of steps.
  bool CanDraftForcedTokens(int num_sequences) const {
    return options_.max_speculative_batch_tokens > (overlaps_steps_ ? num_sequences : 0);
  }

  // Drafting needs the last sampled token. Returns true if waiting for it is expected to save more
  // time than overlapping the next step.
  bool ShouldWaitForTokens(std::span<Sequence* const> running) const;

  // Sets the draft of each of `sequences`, which decode in `step` and are not yet in its batch. No
  // step may be in flight.
  absl::Status ProposeDrafts(std::span<Sequence* const> sequences, DraftBuilder& builder,
                             Step& step);

  // Call for every step, when its batch has its tokens and copies.
  void RecordBatch(const Batch& batch);

  // Call for blocks that were filled outside a batch.
  void RecordLoadedBlocks(std::span<const BlockId> blocks) {
    if (model_proposer_) model_proposer_->InvalidateBlocks(blocks);
  }

  // Call for every step, with the time from its scheduling to its results.
  void RecordStepLatency(const StepStats& stats, absl::Duration latency);

  // Call for every sampled token, before it is appended to `sequence`.
  void RecordToken(Sequence& sequence, TokenId token);

 private:
  // A draft that may grow in the current round.
  struct Candidate {
    Sequence* sequence;
    bool may_use_model = false;
    std::optional<TokenPrediction> ngram_prediction;
  };

  bool HasTokenBudget(int num_sequences, int num_draft_tokens) const {
    return num_sequences + num_draft_tokens < options_.max_speculative_batch_tokens;
  }
  bool IsMemoryBound(int num_sequences) const;
  bool IsModelProfitable(const Sequence& sequence, int num_sequences) const;
  Sequence* FindProbedSequence(std::span<Sequence* const> sequences) const;
  double PredictAcceptance(const Sequence& sequence, AcceptanceFeature feature) const;

  void PredictFromNgrams(std::span<Candidate> candidates) const;
  std::vector<Sequence*> SelectModelSequences(std::span<const Candidate> candidates,
                                              const DraftBuilder& builder) const;
  absl::StatusOr<std::vector<TokenLogprob>> RunModel(std::span<Sequence* const> sequences,
                                                     Step& step);
  absl::Status RunRound(std::vector<Candidate>& candidates, Sequence* probed_sequence,
                        DraftBuilder& builder, Step& step);
  bool AppendIfProfitable(Sequence& sequence, const TokenPrediction& prediction,
                          DraftBuilder& builder);

  const SchedulerOptions& options_;
  KvCache& cache_;
  const bool overlaps_steps_;
  const std::function<absl::Time()>& clock_;
  AcceptanceModel acceptance_model_;
  DraftPolicy policy_;
  std::optional<ModelProposer> model_proposer_;

  // Of the step that is being built, or was built last.
  int num_decode_sequences_ = 0;
  int num_recorded_copies_ = 0;
  double expected_tokens_ = 0;
  absl::Duration model_latency_;
};

}  // namespace caravan
