#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/options.h"
#include "scheduler/request.h"

namespace caravan {

// Proposes draft tokens by running the draft model.
//
// The draft model's KV pool has the target's block ids, so it needs no cache manager. Its contents
// are computed lazily: each block has a count of leading slots that are valid for the draft model,
// and a sequence catches up from its first invalid slot when it next needs a proposal.
class ModelProposer {
 public:
  // `options` and `cache` must outlive the proposer, and options.draft_model must be set.
  ModelProposer(const SchedulerOptions& options, const KvCache& cache);

  // Returns the number of tokens that the draft model must compute before its next proposal.
  int CountUncomputedTokens(const Sequence& sequence) const;

  // Applies the target's block copies to the draft model's pool, before its next step.
  void RecordCopies(std::span<const BlockCopy> copies);

  void InvalidateBlocks(std::span<const BlockId> blocks) {
    for (const BlockId block : blocks) blocks_[block].num_valid_slots = 0;
  }

  // Ends a step: invalidates the slots of the target's `batch` that the draft model has not
  // computed in this step. The batch's copies must have been recorded.
  void RecordTargetBatch(const Batch& batch);

  // Runs one step of the draft model, on at most max_num_tokens tokens. Returns the token after the
  // draft of each of `sequences`, with its log-probability, or kNoToken if the sequence has not
  // caught up. It is sampled with the same parameters and uniform sample as the target will use.
  absl::StatusOr<std::vector<TokenLogprob>> ProposeTokens(std::span<Sequence* const> sequences);

  // The token count of the last ProposeTokens.
  int num_step_tokens() const { return static_cast<int>(batch_.tokens.size()); }

 private:
  struct BlockState {
    int num_valid_slots = 0;
    int64_t write_step = -1;  // The last step in which the draft model wrote to the block.
  };

  int FindFirstInvalidPosition(const Sequence& sequence) const;
  int FindNextValidBlockPosition(const Sequence& sequence, int start_position) const;
  // Returns true if the chunk reaches the end of the draft.
  bool AddChunk(Sequence& sequence);
  void RemoveAdjustmentsOutsideVocabulary();

  const SchedulerOptions& options_;
  const DraftModel& model_;
  const KvCache& cache_;
  const int tokens_per_block_;
  std::vector<BlockState> blocks_;  // Of both tiers.
  std::vector<BlockCopy> pending_copies_;
  int64_t step_index_ = 0;
  Batch batch_;
};

}  // namespace caravan
