#include <algorithm>

#include "base/numbers.h"
#include "scheduler/speculation/step_cost_model.h"
#include "tests/scheduler/fake_draft_model.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

// A target and a draft model on a simulated machine, whose steps are memory-bound up to
// kRidgeTokens.
class SpeculationTest : public testing::Test {
 protected:
  static constexpr double kRidgeTokens = 6;

  struct Simulation {
    Simulation(SchedulerOptions base_options, double accuracy, int max_steps_in_flight = 1)
        : options(AddDraftModel(std::move(base_options))),
          fixture(options, max_steps_in_flight),
          draft_model(options, fixture.runner) {
      draft_model.accuracy = accuracy;
      draft_model.step_callback = [this](const Batch& batch) { AddStep(batch, draft_model_cost); };
      fixture.runner.set_wait_callback([this](const Batch& batch) { AddStep(batch, 1); });
    }

    SchedulerOptions AddDraftModel(SchedulerOptions base_options) {
      if (base_options.max_speculative_batch_tokens > 0) {
        base_options.draft_model = FakeDraftModel::MakeOptions(&draft_model);
      }
      return base_options;
    }

    void AddStep(const Batch& batch, double scale) {
      const double step_cost = scale * std::max(1.0, batch.tokens.size() / kRidgeTokens);
      cost += step_cost;
      fixture.scheduler.AdvanceClock(absl::Milliseconds(step_cost));
    }

    // Returns the cost of `num_waves` groups of concurrent requests, and checks their results.
    double RunWaves(int num_waves, int num_clients) {
      const double initial_cost = cost;
      for (int wave = 0; wave < num_waves; ++wave) {
        std::vector<std::pair<RequestParams, const RecordedResponse*>> requests;
        for (int i = 0; i < num_clients; ++i) {
          // The penalty makes the output aperiodic, so n-grams predict it poorly.
          RequestParams params = MakeParams(10, 100, ++seed);
          params.sampling = {.temperature = 1, .seed = seed, .frequency_penalty = 1};
          requests.emplace_back(params, &fixture.scheduler.AddRequest(params));
        }
        fixture.scheduler.RunUntilIdle();
        for (const auto& [params, response] : requests) {
          EXPECT_EQ(response->result, ComputeSoloResult(params));
        }
      }
      return cost - initial_cost;
    }

    SchedulerOptions options;
    SchedulerFixture fixture;
    FakeDraftModel draft_model;
    double draft_model_cost = 0.06;
    double cost = 0;
    uint64_t seed = 0;
  };

  static double MeasureBaselineCost(int num_waves, int num_clients) {
    SchedulerOptions options = MakeSpeculativeOptions();
    options.max_speculative_batch_tokens = 0;
    return Simulation(options, 0).RunWaves(num_waves, num_clients);
  }

  static SchedulerOptions MakeSpeculativeOptions(int num_blocks = 400) {
    SchedulerOptions options = MakeOptions(num_blocks);
    options.max_batch_size = 32;
    options.max_speculative_batch_tokens = 128;
    options.memory_bound_tokens = kRidgeTokens;
    return options;
  }
};

TEST_F(SpeculationTest, AnAccurateDraftModelMoreThanHalvesTheCostOfOneStream) {
  for (const int max_steps_in_flight : {1, 2}) {
    Simulation simulation(MakeSpeculativeOptions(), 0.8, max_steps_in_flight);
    EXPECT_LT(simulation.RunWaves(4, 1), MeasureBaselineCost(4, 1) / 2.2);
    const SchedulerTotals totals = simulation.fixture.GetStats().totals;
    EXPECT_GT(totals.num_model_accepted_tokens, 150);
    EXPECT_GT(totals.num_model_draft_tokens, totals.num_model_accepted_tokens);
    EXPECT_GE(totals.num_draft_tokens, totals.num_model_draft_tokens);
  }
}

TEST_F(SpeculationTest, AUselessDraftModelIsOnlyProbedAndIsUsedAgainWhenItImproves) {
  Simulation simulation(MakeSpeculativeOptions(), 0);
  simulation.RunWaves(2, 1);
  const double baseline_cost = MeasureBaselineCost(8, 1);
  const int64_t num_initial_steps = simulation.draft_model.num_steps;
  EXPECT_LT(simulation.RunWaves(8, 1), 1.02 * baseline_cost);
  EXPECT_GT(simulation.draft_model.num_steps, num_initial_steps);

  simulation.draft_model.accuracy = 0.8;
  simulation.RunWaves(4, 1);
  EXPECT_LT(simulation.RunWaves(8, 1), baseline_cost / 2);
}

TEST_F(SpeculationTest, ADraftModelThatWasMeasuredAsSlowIsUsedAgain) {
  Simulation simulation(MakeSpeculativeOptions(), 0.8);
  simulation.draft_model_cost = 1;
  EXPECT_LT(simulation.RunWaves(4, 1), 1.05 * MeasureBaselineCost(4, 1));
  simulation.draft_model_cost = 0.06;
  simulation.RunWaves(12, 1);
  EXPECT_LT(simulation.RunWaves(4, 1), MeasureBaselineCost(4, 1) / 2);
}

TEST_F(SpeculationTest, NoBatchSizeIsSlowerWithADraftModel) {
  for (const int num_clients : {2, 4, 6, 8, 16, 32}) {
    Simulation simulation(MakeSpeculativeOptions(), 0.8);
    EXPECT_LT(simulation.RunWaves(3, num_clients), 1.03 * MeasureBaselineCost(3, num_clients))
        << num_clients << " clients";
    if (num_clients == 32) {
      EXPECT_EQ(simulation.draft_model.num_steps, 0);
    }
  }
}

TEST_F(SpeculationTest, DraftsCrossBlockBoundariesWhileARequestWaits) {
  SchedulerOptions options = MakeSpeculativeOptions();
  options.max_batch_size = 1;
  options.cache.tokens_per_block = 2;
  Simulation simulation(options, 1);
  simulation.fixture.scheduler.AddRequest(MakeParams(10, 100, 1));
  simulation.fixture.scheduler.AddRequest(MakeParams(10, 100, 2));
  simulation.fixture.RunIteration();
  EXPECT_THAT(simulation.fixture.RunIteration(), testing::ElementsAre(testing::Gt(3)));
  EXPECT_EQ(simulation.fixture.GetStats().num_waiting_sequences, 1);
}

TEST_F(SpeculationTest, TheDraftModelComputesAPrefixOnceAndOnlyAfterTheFirstToken) {
  SchedulerOptions options = MakeSpeculativeOptions(/*num_blocks=*/14);
  options.cache.num_host_blocks = 40;
  Simulation simulation(options, 1);
  SchedulerHarness& scheduler = simulation.fixture.scheduler;
  const auto count_draft_model_tokens = [&](const RequestParams& params) {
    const int64_t num_initial_tokens = simulation.draft_model.num_computed_tokens;
    scheduler.RunRequest(params);
    return simulation.draft_model.num_computed_tokens - num_initial_tokens;
  };
  EXPECT_EQ(count_draft_model_tokens(MakeParams(150, 1, 1)), 0);
  EXPECT_GE(count_draft_model_tokens(MakeParams(150, 60, 1)), 150);
  EXPECT_LT(count_draft_model_tokens(MakeParams(150, 60, 1)), 90);

  // The second prompt moves the first one's blocks to the host.
  EXPECT_GE(count_draft_model_tokens(MakeParams(150, 60, 2)), 150);
  EXPECT_LT(count_draft_model_tokens(MakeParams(150, 60, 1)), 90);
  EXPECT_GT(simulation.fixture.GetStats().cache.num_onboarded_blocks, 4);
}

TEST_F(SpeculationTest, AShortOutputDoesNotPayForTheDraftModelsPrefill) {
  Simulation simulation(MakeSpeculativeOptions(), 1);
  simulation.fixture.scheduler.RunRequest(MakeParams(2000, 8, 1));
  EXPECT_EQ(simulation.draft_model.num_steps, 0);
}

TEST_F(SpeculationTest, AFailureOfTheDraftModelIsADeviceFailure) {
  SchedulerOptions options = MakeSpeculativeOptions();
  options.draft_model = FakeDraftModel::MakeOptions(nullptr);
  options.draft_model->run_step = [](const Batch&) { return absl::InternalError("fault"); };
  SchedulerFixture fixture(options);
  fixture.scheduler.AddRequest(MakeParams(10, 100, 1));
  fixture.RunIteration();
  EXPECT_EQ(fixture.scheduler.RunIteration(), absl::InternalError("fault"));
}

TEST(StepCostModelTest, LearnsMarginalCostsDespiteADriftInLatency) {
  StepCostModel model(/*memory_bound_tokens=*/16, /*max_tokens=*/32);
  const auto compute_cost = [](int num_tokens) { return std::max(1.0, num_tokens / 3.0); };
  for (int step = 0; step < 600; ++step) {
    const int num_tokens = 1 + Mix64(step) % 6;
    model.RecordStep(num_tokens, 1, absl::Milliseconds(compute_cost(num_tokens) * (300 + step)));
  }
  for (int num_tokens = 1; num_tokens <= 6; ++num_tokens) {
    EXPECT_NEAR(model.GetCost(num_tokens), compute_cost(num_tokens), 0.12) << num_tokens;
  }
  EXPECT_NEAR(model.seconds_per_cost().value(), 0.9, 0.06);
}

}  // namespace
}  // namespace caravan
