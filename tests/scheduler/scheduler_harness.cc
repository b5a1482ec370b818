#include "tests/scheduler/scheduler_harness.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/numbers.h"
#include "base/status.h"
#include "scheduler/constraints/compiled_grammar.h"
#include "tests/scheduler/fake_runner.h"

namespace caravan {
namespace {

// The harness runs jobs on its own thread, so no job can finish during max_mask_wait.
SchedulerOptions DisableMaskWait(SchedulerOptions options) {
  options.max_mask_wait = absl::ZeroDuration();
  return options;
}

// `source` must be for FakeRunner's vocabulary.
std::shared_ptr<const CompiledGrammar> GetCompiledGrammar(const GrammarSource& source) {
  static const auto vocabulary = std::make_shared<GrammarVocabulary>(FakeRunner::GetVocabulary());
  static std::map<std::string, std::shared_ptr<const CompiledGrammar>> grammars;
  std::shared_ptr<const CompiledGrammar>& grammar = grammars[source.digest];
  if (grammar == nullptr) {
    grammar =
        CompiledGrammar::Compile(source, vocabulary, {}, nullptr, ContinueWithoutYielding).value();
  }
  return grammar;
}

}  // namespace

std::shared_ptr<const GrammarSource> TranslateFakeRegex(const std::string& regex) {
  return TranslateConstraint({Constraint::Kind::kRegex, regex}, FakeRunner::GetVocabulary(),
                             std::array{FakeRunner::kEosToken})
      .value();
}

void PrintTo(const GenerationResult& result, std::ostream* out) {
  for (const GenerationResult::Output& output : result.outputs) {
    *out << testing::PrintToString(output.tokens) << testing::PrintToString(output.logprobs)
         << testing::PrintToString(output.text);
  }
  *out << testing::PrintToString(result.prompt_logprobs);
}

void RecordedResponse::Append(const RequestOutput& output) {
  EXPECT_FALSE(final_status.has_value());
  for (const SampleResult& sample : output.prompt_logprobs) {
    result.prompt_logprobs.push_back(sample.chosen.logprob);
  }
  for (const GeneratedToken& token : output.tokens) {
    result.outputs.resize(std::max<size_t>(result.outputs.size(), token.sequence_index + 1));
    GenerationResult::Output& sequence = result.outputs[token.sequence_index];
    EXPECT_EQ(sequence.finish_reason, FinishReason::kNone);
    sequence.tokens.push_back(token.sample.chosen.token);
    sequence.logprobs.push_back(token.sample.chosen.logprob);
    sequence.text += token.text;
    sequence.finish_reason = token.finish_reason;
  }
  usage = output.usage;
  wait_reason = output.wait_reason;
  num_pauses = output.num_pauses;
  final_status = output.final_status;
}

SchedulerHarness::SchedulerHarness(const SchedulerOptions& options, Runner& runner,
                                   const Tokenizer* tokenizer, const VocabularyIndex& vocabulary)
    : scheduler_(
          DisableMaskWait(options), runner, [this] { return now_; },
          std::bind_front(&SchedulerHarness::RunOrDeferJobs, this)),
      tokenizer_(tokenizer),
      vocabulary_(vocabulary) {}

void SchedulerHarness::RunOrDeferJobs(std::vector<GrammarJob> jobs) {
  for (GrammarJob& job : jobs) {
    if (should_run_job_()) {
      job.run(ContinueWithoutYielding);
    } else {
      deferred_jobs_.push_back(std::move(job));
    }
  }
}

const RecordedResponse& SchedulerHarness::AddRequest(RequestParams params) {
  params.logits_state = LogitsState::Create(params, vocabulary_);
  RecordedResponse& response = responses_.emplace_back();
  response.id = std::ssize(responses_);
  auto request = std::make_unique<Request>(response.id, std::move(params));
  if (const auto& source = request->params().grammar_source) {
    request->SetGrammar(GetCompiledGrammar(*source));
  }
  output_processor_.AddRequest(std::make_unique<RequestOutputBuilder>(
      *request, tokenizer_, [&response](const RequestOutput& output) { response.Append(output); }));
  scheduler_.AddRequest(std::move(request));
  return response;
}

void SchedulerHarness::CancelRequest(RequestId id) {
  scheduler_.AbortRequest(id, absl::CancelledError());
  EXPECT_TRUE(output_processor_.ProcessOutput(scheduler_.TakeOutput()).empty());
  output_processor_.DeliverOutputs();
}

absl::Status SchedulerHarness::RunIteration() {
  RETURN_IF_ERROR(scheduler_.RunIteration());
  iteration_callback_();
  RunOrDeferJobs(std::exchange(deferred_jobs_, {}));
  pending_feedback_.push_back(output_processor_.ProcessOutput(scheduler_.TakeOutput()));
  output_processor_.DeliverOutputs();
  while (pending_feedback_.size() > (scheduler_.is_idle() ? 0 : feedback_delay_iterations_)) {
    scheduler_.ApplyFeedback(pending_feedback_.front());
    pending_feedback_.pop_front();
  }
  return scheduler_.CheckInvariants();
}

void SchedulerHarness::RunUntilIdle() {
  for (int i = 0; !scheduler_.is_idle() || !pending_feedback_.empty(); ++i) {
    ASSERT_LT(i, 100'000) << "the scheduler makes no progress";
    ASSERT_OK(RunIteration());
  }
  EXPECT_EQ(scheduler_.GetStats().cache.num_used_blocks(), 0);
}

const RecordedResponse& SchedulerHarness::RunRequest(const RequestParams& params) {
  const RecordedResponse& response = AddRequest(params);
  RunUntilIdle();
  return response;
}

std::vector<TokenId> MakeRandomTokens(int num_tokens, uint64_t seed, int vocab_size) {
  std::vector<TokenId> tokens(num_tokens);
  for (int i = 0; i < num_tokens; ++i) tokens[i] = Mix64(Mix64(seed) + i) % vocab_size;
  return tokens;
}

GenerationResult ComputeSoloResult(const RequestParams& params, const Tokenizer* tokenizer,
                                   const RopeLengthRule& rope_length_rule) {
  const int max_length = std::ssize(params.prompt) + params.max_tokens;
  const SchedulerOptions options = {
      .max_batch_size = 1,
      .max_num_tokens = max_length,
      .rope_length_rule = rope_length_rule,
      .cache = {
          .num_device_blocks = 1, .tokens_per_block = max_length, .enable_block_reuse = false}};
  FakeRunner runner(options);
  return SchedulerHarness(options, runner, tokenizer).RunRequest(params).result;
}

}  // namespace caravan
