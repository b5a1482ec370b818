#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/clock.h"
#include "kvcache/kv_cache.h"
#include "model/runner.h"
#include "scheduler/admission_queue.h"
#include "scheduler/batch_builder.h"
#include "scheduler/block_loader.h"
#include "scheduler/constraints/mask_scheduler.h"
#include "scheduler/fair_share.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/reservation_policy.h"
#include "scheduler/scheduler_output.h"
#include "scheduler/speculation/speculator.h"
#include "scheduler/stats.h"
#include "scheduler/step.h"
#include "scheduler/tenant_queues.h"

namespace caravan {

// Continuous batching with chunked prefill. It operates on token ids and never on text. Not
// thread-safe.
class Scheduler {
 public:
  using Clock = std::function<absl::Time()>;

  // `runner` must outlive the scheduler. `post_grammar_jobs` is for MaskScheduler.
  Scheduler(const SchedulerOptions& options, Runner& runner, Clock clock = GetMonotonicTime,
            JobPoster post_grammar_jobs = nullptr);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  bool is_idle() const { return requests_.empty() && num_steps_in_flight() == 0; }
  // If false, RunIteration has no work until GetNextDeadline(), until a tier calls
  // BlockDirectory::WakeEngine, or until another method changes the requests.
  bool needs_iteration() const;
  absl::Time GetNextDeadline() const;
  KvCache& cache() { return cache_; }

  // Like KvCache::EvictCachedBlocks, and the external tiers can no longer read the blocks.
  int EvictCachedBlocks(std::optional<absl::string_view> tenant = std::nullopt);

  void AddRequest(std::unique_ptr<Request> request);

  // Frees the request and reports `status` in the output. Does nothing if it has already ended.
  void AbortRequest(RequestId id, const absl::Status& status);
  void AbortAllRequests(const absl::Status& status);

  // Completes one step, unless there is no work or every sequence waits for its grammar's mask or
  // its blocks. If the runner overlaps steps, the next step is submitted before this one's results
  // are read. After an error, RunIteration must not be called again.
  absl::Status RunIteration();

  // Returns the request events since the previous call.
  SchedulerOutput TakeOutput() { return std::exchange(output_, {}); }

  // Ends the sequences and requests that `feedback` lists, unless they have already ended.
  void ApplyFeedback(const OutputFeedback& feedback);

  // Returns the last iteration's stats, with the current state of the queues and the cache.
  IterationStats GetStats() const;

  // Returns the sequences of the selected active requests, in arrival order.
  std::vector<SequenceState> GetSequenceStates(const SequenceStateQuery& query = {}) const;

  // Checks every invariant of the scheduler and the cache. Slow.
  absl::Status CheckInvariants() const;

 private:
  int num_steps_in_flight() const { return num_submitted_steps_ - totals_.num_steps; }
  Step& oldest_step() { return steps_[totals_.num_steps % 2]; }

  absl::Status SubmitNextStep();
  absl::Status SubmitSampling(Step& step);
  absl::Status CompleteOldestStep();
  bool MustSyncForSpeculation();

  void StartGrammarMasks(const Step& step);
  void CollectGrammarMasks(Step& step);

  bool TryBeginLoad(const AdmissionQueue::Admission& admission, absl::Time now);
  void RequeueLoadedSequences(absl::Time now);
  void RequeueLoadingSequence(Sequence& sequence);
  bool TryCancelLoadInsteadOfPause(const Sequence& victim);
  absl::Status CompleteEpochWithoutStep();

  absl::Status ScheduleStep(Step& step);
  void PrepareRunningSequences();
  void RestartSequencesForRope();
  RunningAllocation AllocateOrPauseRunning(BatchBuilder& builder);
  void AdmitSequences(BatchBuilder& builder, std::span<Sequence* const> deferred_prefills,
                      absl::Time now);
  bool ScheduleDeferredPrefills(BatchBuilder& builder, std::span<Sequence* const> prefills,
                                absl::Time now);
  absl::Status ProposeDrafts(const RunningAllocation& allocation, const TokenBudget& budget,
                             Step& step);
  void AddToBatch(BatchBuilder& builder, const Chunk& chunk);

  void UpdateFromOutput(const Step& step, std::span<const SampleResult> results);
  bool AcceptDraftToken(Sequence& sequence, const SampleTarget& target);
  void FreeRejectedDraftBlocks(const Step& step);
  void RecordToken(Sequence& sequence, const SampleResult& sample, absl::Time now);

  // Returns null if the sequence has finished or its request has ended.
  Sequence* FindActiveSequence(RequestId id, int sequence_index);
  void PauseSequence(Sequence& sequence);
  void FinishSequence(Sequence& sequence);  // May destroy the request.
  void RemoveRequest(RequestId id);         // Does nothing if `id` is not in requests_.
  void ReleaseComputedTokens(Sequence& sequence);
  void SetStage(Sequence& sequence, Stage stage);

  const SchedulerOptions options_;
  Runner& runner_;
  const Clock clock_;
  KvCache cache_;
  TenantQueues tenant_queues_;
  std::vector<Sequence*> loading_;  // Those that have their own load, oldest first.
  const ReservationPolicy reservation_policy_;
  const FairSharePolicy fair_share_;
  AdmissionQueue admission_queue_;
  BlockLoader block_loader_;
  Speculator speculator_;
  MaskScheduler mask_scheduler_;

  absl::flat_hash_map<RequestId, std::unique_ptr<Request>> requests_;
  std::vector<Sequence*> running_;  // In admission order.

  std::array<Step, 2> steps_;  // Step n, counted from 0, is steps_[n % 2].
  int64_t num_submitted_steps_ = 0;

  SchedulerOutput output_;
  SchedulerTotals totals_;
  IterationStats last_iteration_;  // Without the state of the queues and the cache.
};

}  // namespace caravan
