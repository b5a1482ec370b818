#include "scheduler/constraints/mask_scheduler.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/clock.h"
#include "base/timed_wait.h"
#include "scheduler/constraints/sequence_matcher.h"

namespace caravan {
namespace {

// A step waits for at most the sum of these timeouts, and a fraction of the step's latency. A
// typical job takes a tenth of kMaskTimeoutPerJob.
constexpr absl::Duration kBaseMaskTimeout = absl::Milliseconds(2);
constexpr absl::Duration kMaskTimeoutPerJob = absl::Microseconds(250);
constexpr double kMaskTimeoutLatencyFraction = 0.125;

}  // namespace

// Shared with the jobs, which may outlive the scheduler.
struct MaskScheduler::JobCounter {
  std::mutex mutex;  // Guards the members below.
  std::condition_variable job_ended;
  int64_t num_ended_jobs = 0;
  int64_t wait_index = 0;  // Increases with each WaitForMasks.
  int num_remaining_awaited_jobs = 0;
};

MaskScheduler::MaskScheduler(const SchedulerOptions& options, JobPoster post_jobs)
    : options_(options),
      post_jobs_(std::move(post_jobs)),
      counter_(std::make_shared<JobCounter>()) {}

void MaskScheduler::PrepareSequences(std::span<Sequence* const> running, bool needs_forced_tokens) {
  {
    const std::scoped_lock lock(counter_->mutex);
    num_ended_jobs_ = counter_->num_ended_jobs;
  }
  for (Sequence* sequence : running) {
    SequenceMatcher* const matcher = sequence->logits_processor.matcher().get();
    if (matcher == nullptr || matcher->is_busy() || sequence->num_tokens_in_flight > 0) continue;
    const bool precomputes_mask = sequence->precomputes_mask();
    if (precomputes_mask ? matcher->HasMasks(0)
                         : !needs_forced_tokens || matcher->is_up_to_date()) {
      continue;
    }
    if (!matcher->GetError().ok()) continue;
    matcher->PrepareJob(/*needs_masks=*/precomputes_mask);
    AddJob(*sequence, /*is_awaited=*/!precomputes_mask);
  }
  PostJobs();
  WaitForMasks();
  for (Sequence* sequence : running) {
    const SequenceMatcher* const matcher = sequence->logits_processor.matcher().get();
    if (matcher == nullptr) continue;
    if (matcher->is_busy() && !sequence->precomputes_mask()) sequence->RequirePrecomputedMasks();
    // A step reports a matcher's error.
    sequence->is_waiting_for_mask = sequence->precomputes_mask() && matcher->GetError().ok() &&
                                    (sequence->num_tokens_in_flight > 0 || !matcher->HasMasks(0));
  }
}

void MaskScheduler::StartMasks(std::span<const SampledSequence> sequences) {
  for (const auto& [sequence, draft_tokens] : sequences) {
    SequenceMatcher& matcher = *sequence->logits_processor.matcher();
    if (matcher.is_busy() || (draft_tokens.empty() && matcher.HasMasks(0))) continue;
    matcher.PrepareJob(/*needs_masks=*/true, draft_tokens);
    AddJob(*sequence, /*is_awaited=*/true);
  }
  PostJobs();
}

void MaskScheduler::AddJob(Sequence& sequence, bool is_awaited) {
  num_awaited_jobs_ += is_awaited;
  // Only this thread changes wait_index.
  auto run = [weak_matcher = std::weak_ptr(sequence.logits_processor.matcher()), counter = counter_,
              wait_index = is_awaited ? counter_->wait_index : -1](YieldFunction yield) {
    if (const std::shared_ptr<SequenceMatcher> matcher = weak_matcher.lock())
      matcher->RunJob(yield);
    const std::scoped_lock lock(counter->mutex);
    ++counter->num_ended_jobs;
    if (wait_index == counter->wait_index) --counter->num_remaining_awaited_jobs;
    if (counter->num_remaining_awaited_jobs == 0) counter->job_ended.notify_one();
  };
  new_jobs_.push_back({"mask:" + sequence.request.params().tenant, std::move(run)});
}

void MaskScheduler::PostJobs() {
  if (new_jobs_.empty()) return;
  std::vector<GrammarJob> jobs = std::exchange(new_jobs_, {});
  {
    const std::scoped_lock lock(counter_->mutex);
    counter_->num_remaining_awaited_jobs = num_awaited_jobs_;
  }
  if (post_jobs_) return post_jobs_(std::move(jobs));
  for (GrammarJob& job : jobs) job.run(ContinueWithoutYielding);
}

void MaskScheduler::WaitForMasks() {
  if (num_awaited_jobs_ == 0) return;
  const absl::Duration timeout = kBaseMaskTimeout +
                                 kMaskTimeoutPerJob * std::exchange(num_awaited_jobs_, 0) +
                                 kMaskTimeoutLatencyFraction * step_latency_;
  std::unique_lock lock(counter_->mutex);
  WaitUntilDeadline(counter_->job_ended, lock,
                    GetMonotonicTime() + std::min(timeout, options_.max_mask_wait),
                    [this] { return counter_->num_remaining_awaited_jobs == 0; });
  counter_->num_remaining_awaited_jobs = 0;
  ++counter_->wait_index;
}

void MaskScheduler::WaitForAnyJob() {
  std::unique_lock lock(counter_->mutex);
  WaitUntilDeadline(counter_->job_ended, lock,
                    GetMonotonicTime() + std::min(kBaseMaskTimeout, options_.max_mask_wait),
                    [this] { return counter_->num_ended_jobs != num_ended_jobs_; });
}

}  // namespace caravan
