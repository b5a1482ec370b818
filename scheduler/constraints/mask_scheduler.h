#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "scheduler/constraints/worker_pool.h"
#include "scheduler/options.h"
#include "scheduler/request.h"

namespace caravan {

// Takes jobs, to run them on other threads.
using JobPoster = std::function<void(std::vector<GrammarJob>)>;

// Starts the jobs of the sequences' matchers, and decides how long a step waits for them.
//
// A step's masks are computed during its forward pass. A step never waits for a slow grammar: the
// sample of a sequence whose mask is late is discarded and computed again later, and that sequence
// is then scheduled only when its mask is ready, for its next few tokens. Used only on the
// engine thread.
class MaskScheduler {
 public:
  // A sequence of a step, and the draft tokens that follow its chunk.
  struct SampledSequence {
    Sequence* sequence;
    std::span<const TokenId> draft_tokens;
  };

  // If `post_jobs` is null, jobs run on the calling thread. `options` must outlive this object.
  MaskScheduler(const SchedulerOptions& options, JobPoster post_jobs);

  // The duration of a recent step. The time that a step waits for masks grows with it.
  void set_step_latency(absl::Duration latency) { step_latency_ = latency; }

  // Call before a step is scheduled. Sets is_waiting_for_mask of each of `running`. If
  // `needs_forced_tokens`, it brings their matchers up to date.
  void PrepareSequences(std::span<Sequence* const> running, bool needs_forced_tokens);

  // Starts the masks of a step's constrained sequences, whose earlier tokens must all be recorded.
  void StartMasks(std::span<const SampledSequence> sequences);

  // Waits for the jobs that StartMasks started, or for the timeout.
  void WaitForMasks();

  // Call when nothing can be scheduled. Waits until any job ends, or for a short timeout.
  void WaitForAnyJob();

 private:
  struct JobCounter;

  void AddJob(Sequence& sequence, bool is_awaited);
  void PostJobs();

  const SchedulerOptions& options_;
  const JobPoster post_jobs_;
  const std::shared_ptr<JobCounter> counter_;
  absl::Duration step_latency_;
  std::vector<GrammarJob> new_jobs_;
  int num_awaited_jobs_ = 0;    // Since the last WaitForMasks.
  int64_t num_ended_jobs_ = 0;  // At the last PrepareSequences.
};

}  // namespace caravan
