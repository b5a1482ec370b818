#include <array>
#include <atomic>
#include <future>
#include <map>

#include "server/engine/engine.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

RequestParams MakeConstrainedParams(const std::string& regex, int max_tokens = 40) {
  RequestParams params = MakeParams(/*num_prompt_tokens=*/3, max_tokens, /*seed=*/1);
  params.stop_tokens = {FakeRunner::kEosToken};
  params.grammar_source = TranslateFakeRegex(regex);
  return params;
}

// FakeRunner::kEosToken is the letter l.
std::string DecodeOutput(const RecordedResponse& response, int sequence_index = 0) {
  return FakeRunner::DecodeTokens(response.result.outputs.at(sequence_index).tokens);
}

TEST(ConstrainedDecodingTest, EverySequenceMatchesAndOverlapsItsSteps) {
  SchedulerFixture fixture(MakeOptions(32), /*max_steps_in_flight=*/2);
  RequestParams params = MakeConstrainedParams("[a-d]{2,5}ee[f-h]");
  params.num_sequences = 8;
  params.sampling = {.temperature = 1, .presence_penalty = 1};
  const RecordedResponse& response = fixture.scheduler.RunRequest(params);
  EXPECT_EQ(response.result, ComputeSoloResult(params));
  for (int i = 0; i < params.num_sequences; ++i) {
    EXPECT_THAT(DecodeOutput(response, i), testing::MatchesRegex("[a-d]{2,5}ee[f-h]l"));
  }
  EXPECT_THAT(fixture.runner.call_log(), testing::HasSubstr("FWSFWS"));
}

TEST(ConstrainedDecodingTest, ForcedTokensAreDraftedAboveTheSpeculativeBatchSize) {
  SchedulerOptions options = MakeOptions(32);
  options.max_speculative_batch_tokens = 1;
  SchedulerFixture fixture(options);
  RequestParams params = MakeConstrainedParams("[ab]jihgfedc");
  params.num_logprobs = 0;
  EXPECT_EQ(fixture.scheduler.RunRequest(params).result, ComputeSoloResult(params));
  const SchedulerTotals totals = fixture.GetStats().totals;
  EXPECT_EQ(totals.num_steps, 2);
  EXPECT_EQ(totals.num_draft_tokens, 8);
  EXPECT_EQ(totals.num_accepted_tokens, 8);
}

TEST(ConstrainedDecodingTest, MinTokensAndIgnoreEosApplyUntilTheGrammarEnds) {
  SchedulerFixture fixture(MakeOptions(32));
  RequestParams params = MakeConstrainedParams("k{1,6}");
  EXPECT_LT(DecodeOutput(fixture.scheduler.RunRequest(params)).size(), 4);
  params.min_tokens = 4;
  EXPECT_THAT(DecodeOutput(fixture.scheduler.RunRequest(params)), testing::MatchesRegex("k{4,6}l"));
  params.min_tokens = 20;
  EXPECT_EQ(DecodeOutput(fixture.scheduler.RunRequest(params)), "kkkkkkl");
  params.min_tokens = 0;
  params.stop_tokens.clear();
  const RecordedResponse& response = fixture.scheduler.RunRequest(params);
  EXPECT_EQ(DecodeOutput(response), "kkkkkkl");
  EXPECT_EQ(response.result.outputs[0].finish_reason, FinishReason::kStop);
}

TEST(ConstrainedDecodingTest, BadWordsAndStopTokensAreBannedWithinTheGrammar) {
  SchedulerFixture fixture(MakeOptions(32));
  RequestParams params = MakeConstrainedParams("[abc]{10}");
  params.bad_words = {"a"};
  params.stop_tokens.push_back(1);
  EXPECT_THAT(DecodeOutput(fixture.scheduler.RunRequest(params)),
              testing::MatchesRegex("c{10}[bl]"));
}

TEST(ConstrainedDecodingTest, ALateMaskDelaysOnlyItsOwnSequence) {
  for (const int max_steps_in_flight : {1, 2}) {
    SchedulerFixture fixture(MakeOptions(32), max_steps_in_flight);
    bool defers_jobs = true;
    fixture.scheduler.set_grammar_job_filter([&] { return !defers_jobs; });
    const RequestParams params = MakeConstrainedParams("[a-h]{20}");
    const RecordedResponse& constrained_response = fixture.scheduler.AddRequest(params);
    const RecordedResponse& unconstrained_response =
        fixture.scheduler.AddRequest(MakeParams(3, 10, 2));
    for (int i = 0; i < 10; ++i) fixture.RunIteration();
    EXPECT_TRUE(unconstrained_response.final_status.has_value());
    EXPECT_EQ(DecodeOutput(constrained_response).size(), 1);

    defers_jobs = false;
    fixture.scheduler.RunUntilIdle();
    EXPECT_EQ(constrained_response.result, ComputeSoloResult(params));
    EXPECT_EQ(fixture.GetStats().totals.num_recomputed_tokens, 1);
  }
}

TEST(ConstrainedDecodingTest, AMatcherFailureEndsOnlyItsOwnRequest) {
  SchedulerFixture fixture(MakeOptions(32), /*max_steps_in_flight=*/2);
  RequestParams params = MakeConstrainedParams("[a-h]{20}");
  const RecordedResponse& other_response = fixture.scheduler.AddRequest(params);
  params.create_memory_charge = [] -> ChargeResizer {
    return [](int64_t) { return absl::ResourceExhaustedError("over the quota"); };
  };
  EXPECT_ERROR(*fixture.scheduler.RunRequest(params).final_status, kResourceExhausted,
               "over the quota");
  EXPECT_EQ(other_response.result, ComputeSoloResult(MakeConstrainedParams("[a-h]{20}")));
}

// A memory account that fails above max_bytes.
struct TestAccount {
  ChargeFactory GetChargeFactory() {
    return [this] -> ChargeResizer {
      const auto release_charge = [this](const int64_t* charge) {
        num_bytes -= *charge;
        delete charge;
      };
      return
          [this, charge = std::shared_ptr<int64_t>(new int64_t(0), release_charge)](int64_t size) {
            if (num_bytes + size - *charge > max_bytes)
              return absl::ResourceExhaustedError("over the quota");
            num_bytes += size - std::exchange(*charge, size);
            return absl::OkStatus();
          };
    };
  }

  int64_t max_bytes = 1 << 30;
  std::atomic<int64_t> num_bytes = 0;
};

// Runs the cache's jobs and tasks on demand, on the test's thread.
class GrammarCacheTest : public testing::Test {
 protected:
  RequestParams MakeTenantParams(const std::string& tenant, const std::string& regex) {
    RequestParams params = MakeConstrainedParams(regex);
    params.tenant = tenant;
    params.create_memory_charge = accounts_[tenant].GetChargeFactory();
    return params;
  }

  std::shared_ptr<void> RequestGrammar(const RequestParams& params) {
    return cache_.RequestGrammar(params, [this](const GrammarCache::Result& grammar) {
      statuses_.push_back(grammar.status());
    });
  }

  void RunJobs() {
    for (GrammarJob& job : std::exchange(jobs_, {})) job.run(ContinueWithoutYielding);
  }

  std::map<std::string, TestAccount> accounts_;
  std::vector<GrammarJob> jobs_;
  std::vector<absl::Status> statuses_;
  GrammarCache cache_{
      [this](std::vector<GrammarJob> jobs) { jobs_.push_back(std::move(jobs.front())); },
      [](std::move_only_function<void()> task) { task(); }};
};

TEST_F(GrammarCacheTest, ATenantCompilesOnceAndSharesNothingWithOthers) {
  const RequestParams params = MakeTenantParams("a", "abc");
  const std::array subscriptions = {RequestGrammar(params), RequestGrammar(params)};
  EXPECT_EQ(jobs_.size(), 1);
  RunJobs();
  EXPECT_THAT(statuses_, testing::ElementsAre(absl::OkStatus(), absl::OkStatus()));
  EXPECT_EQ(cache_.FindGrammar(MakeTenantParams("b", "abc")), nullptr);
  EXPECT_EQ(cache_.FindGrammar(MakeTenantParams("a", "abd")), nullptr);
  ASSERT_NE(cache_.FindGrammar(MakeTenantParams("a", "abc")), nullptr);
  EXPECT_EQ(accounts_["a"].num_bytes, cache_.FindGrammar(params)->num_bytes());

  cache_.EvictExpiredGrammars(cache_.GetNextExpiryTime() - absl::Seconds(1));
  EXPECT_GT(accounts_["a"].num_bytes, 0);
  cache_.EvictExpiredGrammars(cache_.GetNextExpiryTime());
  EXPECT_EQ(accounts_["a"].num_bytes, 0);
}

TEST_F(GrammarCacheTest, ACompilationWithoutRequestsIsCancelled) {
  const RequestParams params = MakeTenantParams("a", "abc");
  RequestGrammar(params).reset();
  const std::shared_ptr<void> subscription = RequestGrammar(params);
  RequestGrammar(MakeTenantParams("a", "abd")).reset();
  RunJobs();
  EXPECT_THAT(statuses_, testing::ElementsAre(absl::OkStatus()));
  EXPECT_NE(cache_.FindGrammar(params), nullptr);
  EXPECT_EQ(cache_.FindGrammar(MakeTenantParams("a", "abd")), nullptr);
}

TEST_F(GrammarCacheTest, EvictsTheLeastRecentlyUsedGrammarsBeforeTheyFillTheAccount) {
  accounts_["a"].max_bytes = 400 << 10;
  const RequestParams reused_params = MakeTenantParams("a", "a{1}");
  for (int count = 1; count <= 60; ++count) {
    const auto subscription = RequestGrammar(MakeTenantParams("a", absl::StrCat("a{", count, "}")));
    RunJobs();
    ASSERT_OK(statuses_.back());
    ASSERT_NE(cache_.FindGrammar(reused_params), nullptr);
    EXPECT_LE(accounts_["a"].num_bytes, accounts_["a"].max_bytes / 4);
  }
  EXPECT_EQ(cache_.FindGrammar(MakeTenantParams("a", "a{2}")), nullptr);
}

// Collects one request's outputs from an Engine.
struct EngineResponse {
  RequestId SubmitRequest(Engine& engine, const RequestParams& params) {
    const auto on_output = [this](const RequestOutput& output) {
      response.Append(output);
      if (output.final_status) final_status.set_value(*output.final_status);
    };
    return engine.SubmitRequest(params, on_output).value();
  }

  RecordedResponse response;
  std::promise<absl::Status> final_status;
};

TEST(ConstrainedEngineTest, CompilesOffTheEngineThreadAndReleasesEveryCharge) {
  const SchedulerOptions options = MakeOptions(32);
  TestAccount account;
  TestAccount full_account = {.max_bytes = 0};
  std::promise<void> resume_compilations;
  std::array<EngineResponse, 12> responses;
  EngineResponse cancelled_response;
  EngineResponse rejected_response;
  FakeRunner runner(options, /*max_steps_in_flight=*/2);
  Engine engine(options, runner, nullptr, {});

  RequestParams params = MakeConstrainedParams("([a-d]{2,5}ee[f-h])+");
  params.sampling.temperature = 1;
  std::vector<GenerationResult> expected_results;
  for (EngineResponse& response : responses) {
    ++params.sampling.seed;
    params.create_memory_charge = nullptr;
    expected_results.push_back(ComputeSoloResult(params));
    params.create_memory_charge = account.GetChargeFactory();
    response.SubmitRequest(engine, params);
  }
  params.tenant = "full";
  params.create_memory_charge = full_account.GetChargeFactory();
  rejected_response.SubmitRequest(engine, params);
  EXPECT_ERROR(rejected_response.final_status.get_future().get(), kResourceExhausted,
               "constraint cannot be compiled: over the quota");
  for (int i = 0; i < responses.size(); ++i) {
    EXPECT_OK(responses[i].final_status.get_future().get());
    EXPECT_EQ(responses[i].response.result, expected_results[i]);
  }

  params.tenant = "blocked";
  params.create_memory_charge = [resumed = resume_compilations.get_future().share()] {
    resumed.wait();
    return ChargeResizer();
  };
  engine.CancelRequest(cancelled_response.SubmitRequest(engine, params));
  EXPECT_TRUE(absl::IsCancelled(cancelled_response.final_status.get_future().get()));
  resume_compilations.set_value();
  EXPECT_GT(account.num_bytes, 0);
  engine.Stop();
  EXPECT_EQ(account.num_bytes, 0);
}

}  // namespace
}  // namespace caravan
