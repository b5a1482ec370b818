#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "scheduler/scheduler.h"
#include "server/engine/output_processor.h"
#include "tests/scheduler/fake_runner.h"
#include "tests/support/testing.h"

namespace caravan {

// The part of a response that must not depend on scheduling.
struct GenerationResult {
  struct Output {
    std::vector<TokenId> tokens;
    std::vector<float> logprobs;
    std::string text;
    FinishReason finish_reason = FinishReason::kNone;

    bool operator==(const Output&) const = default;
  };

  std::vector<Output> outputs;  // [num_sequences]
  std::vector<float> prompt_logprobs;

  bool operator==(const GenerationResult&) const = default;
  friend void PrintTo(const GenerationResult& result, std::ostream* out);
};

// The accumulated outputs of one request.
struct RecordedResponse {
  // Fails the test if `output` follows the end of the request or of one of its sequences.
  void Append(const RequestOutput& output);

  RequestId id = 0;
  GenerationResult result;
  Usage usage;
  std::optional<WaitReason> wait_reason;
  int num_pauses = 0;
  std::optional<absl::Status> final_status;
};

// Drives a Scheduler and an OutputProcessor on one thread, and checks the scheduler's invariants
// after every iteration.
class SchedulerHarness {
 public:
  SchedulerHarness(const SchedulerOptions& options, Runner& runner,
                   const Tokenizer* tokenizer = nullptr,
                   const VocabularyIndex& vocabulary = FakeRunner::GetVocabulary());

  Scheduler* operator->() { return &scheduler_; }

  // Sets params.logits_state, and compiles params.grammar_source. The response lives as long as the
  // harness.
  const RecordedResponse& AddRequest(RequestParams params);
  void CancelRequest(RequestId id);
  absl::Status RunIteration();

  // Also expects every block to be free at the end.
  void RunUntilIdle();

  // AddRequest, then RunUntilIdle.
  const RecordedResponse& RunRequest(const RequestParams& params);

  // Lowers MAX_UTILIZATION's estimate of the unnamed tenant's output length, so that longer outputs
  // exceed their reservations.
  void SeedOutputLengthEstimate() { RunRequest({.prompt = {0}, .num_sequences = 40}); }

  // The scheduler's clock changes only through this method.
  void AdvanceClock(absl::Duration duration) { now_ += duration; }

  // Simulates a slow output thread: the scheduler runs `num_iterations` further iterations before
  // it receives the feedback on an iteration's output.
  void set_feedback_delay(int num_iterations) { feedback_delay_iterations_ = num_iterations; }

  // Simulates slow matchers: a job for which `should_run` returns false is deferred. `should_run`
  // is called again after each iteration.
  void set_grammar_job_filter(std::function<bool()> should_run) {
    should_run_job_ = std::move(should_run);
  }

  // RunIteration calls `callback` after the scheduler's iteration.
  void set_iteration_callback(std::function<void()> callback) {
    iteration_callback_ = std::move(callback);
  }

 private:
  void RunOrDeferJobs(std::vector<GrammarJob> jobs);

  std::function<bool()> should_run_job_ = [] { return true; };
  std::function<void()> iteration_callback_ = [] {};
  std::vector<GrammarJob> deferred_jobs_;
  absl::Time now_ = absl::UnixEpoch();
  Scheduler scheduler_;
  OutputProcessor output_processor_;
  const Tokenizer* const tokenizer_;
  const VocabularyIndex& vocabulary_;
  std::deque<RecordedResponse> responses_;
  std::deque<OutputFeedback> pending_feedback_;
  int feedback_delay_iterations_ = 0;
};

// Returns the constraint `regex` for FakeRunner's vocabulary.
std::shared_ptr<const GrammarSource> TranslateFakeRegex(const std::string& regex);

// Returns tokens below `vocab_size`. For one `seed`, a shorter result is a prefix of a longer one.
std::vector<TokenId> MakeRandomTokens(int num_tokens, uint64_t seed, int vocab_size);

// Returns FakeRunner's result for a request that runs alone, in one chunk, without block reuse.
GenerationResult ComputeSoloResult(const RequestParams& params,
                                   const Tokenizer* tokenizer = nullptr,
                                   const RopeLengthRule& rope_length_rule = {});

}  // namespace caravan
