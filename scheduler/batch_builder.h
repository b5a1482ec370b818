#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kvcache/kv_cache.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/step.h"
#include "scheduler/token_budget.h"

namespace caravan {

// The tokens of one sequence that a step computes.
struct Chunk {
  Sequence* sequence;
  int num_tokens;
};

// How a step's budget and blocks are divided among the running sequences.
struct RunningAllocation {
  std::vector<Chunk> chunks;  // Decodes first; none is empty.
  // Prefills that have no chunk yet, so that arrivals can precede them.
  std::vector<Sequence*> deferred_prefills;
  // If set, this sequence found no free block and the allocation is incomplete.
  Sequence* failed_sequence = nullptr;
};

// Builds one step, and owns all state that lasts only while it is being built.
class BatchBuilder {
 public:
  // Clears `step`. The arguments must outlive the builder.
  BatchBuilder(const SchedulerOptions& options, KvCache& cache, Step& step);

  const TokenBudget& budget() const { return budget_; }

  // Resets the budget, and allocates slots for one token of each decoding sequence and for a chunk
  // of each of `prefills`. Adds nothing to the batch, so the caller may pause a sequence and retry.
  RunningAllocation AllocateRunning(std::span<Sequence* const> running,
                                    std::span<Sequence* const> prefills);

  // Takes a chunk of `sequence` from the budget and allocates its slots. Returns nullopt if too few
  // blocks are free.
  std::optional<Chunk> AllocateSlots(Sequence& sequence);

  // Adds the chunk's tokens and counts them as computed. If the chunk reaches the sequence's
  // length, a token is sampled and is then in flight. The prompt's last token samples the first
  // token of every sequence of the request.
  void AddChunk(const Chunk& chunk);

  // Extends the chunk just added for `sequence` by its draft, whose slots are allocated. Each draft
  // token samples the token that follows it, assuming that every draft token up to it is accepted.
  void AddDraft(const Sequence& sequence);

 private:
  void AddInputToken(const Sequence& sequence, int position, TokenId token);
  void AddPromptLogprobSamples(Request& request);
  void AddNextTokenSample(Sequence& sequence);
  // Samples from the logits of the last input token.
  void AddSample(const Sequence& sequence, SampleTarget::Kind kind, int position,
                 TokenId draft_token);
  void RecordChunkStats(const Chunk& chunk);

  const SchedulerOptions& options_;
  KvCache& cache_;
  Step& step_;
  Batch& batch_;  // step_.batch
  TokenBudget budget_;
};

}  // namespace caravan
