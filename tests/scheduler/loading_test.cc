#include <climits>
#include <memory>
#include <optional>

#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

class LoadingTest : public testing::Test {
 protected:
  static constexpr int kNumPromptBlocks = 6;

  // Leaves the prompt of params_ in both tiers, and no block in memory. Chunks of less than a block
  // leave the estimate of 1.6 s per block unchanged.
  void StartScheduler() {
    options_.external_tiers = {.tiers = {disk_, peer_},
                               .load_timeout = absl::Seconds(1),
                               .initial_token_latency = absl::Milliseconds(100)};
    fixture_.emplace(options_);
    scheduler().RunRequest(params_);
    disk_->WriteQueuedBlocks(num_disk_blocks_);
    peer_->WriteQueuedBlocks(INT_MAX);
    scheduler()->EvictCachedBlocks();
  }

  SchedulerHarness& scheduler() { return fixture_->scheduler; }

  int CountLoadingSequences() {
    return fixture_->GetStats()
        .num_waiting_by_reason[std::to_underlying(WaitReason::kBlocksLoading)];
  }

  void DeliverBlocks(FakeTier& tier, int num_blocks) {
    tier.AdvanceLoads([&] { return num_blocks; });
    fixture_->RunIteration();
  }

  void ExpectSoloResult(const RecordedResponse& response, int num_cached_blocks) {
    scheduler().RunUntilIdle();
    EXPECT_EQ(response.result, ComputeSoloResult(params_));
    EXPECT_EQ(response.usage.num_cached_tokens, 16 * num_cached_blocks);
  }

  SchedulerOptions options_ = {.max_batch_size = 4,
                               .max_num_tokens = 15,
                               .cache = {.num_device_blocks = 40, .tokens_per_block = 16}};
  RequestParams params_ = MakeParams(16 * kNumPromptBlocks + 3, /*max_tokens=*/4, /*seed=*/1);
  int num_disk_blocks_ = INT_MAX;
  const std::shared_ptr<FakeTier> disk_ = std::make_shared<FakeTier>();
  const std::shared_ptr<FakeTier> peer_ = std::make_shared<FakeTier>("peer");
  std::optional<SchedulerFixture> fixture_;
};

TEST_F(LoadingTest, LoadingSequenceIsReportedAndOccupiesNoBatchSlot) {
  options_.max_batch_size = 1;
  StartScheduler();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  const RecordedResponse& later_response = scheduler().AddRequest(MakeParams(5, 3, 2));
  for (int i = 0; i < 4; ++i) fixture_->RunIteration();
  EXPECT_TRUE(later_response.final_status.has_value());
  EXPECT_FALSE(scheduler()->needs_iteration());
  EXPECT_EQ(fixture_->GetStats().num_waiting_sequences, 1);
  EXPECT_EQ(CountLoadingSequences(), 1);
  const SequenceState state = scheduler()->GetSequenceStates().front();
  EXPECT_EQ(state.stage, Stage::kLoading);
  EXPECT_EQ(state.wait_reason, WaitReason::kBlocksLoading);

  DeliverBlocks(*disk_, kNumPromptBlocks);
  ExpectSoloResult(response, kNumPromptBlocks);
  EXPECT_EQ(response.wait_reason, WaitReason::kBlocksLoading);
}

TEST_F(LoadingTest, FailedLoadKeepsTheBlocksThatArrived) {
  StartScheduler();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  fixture_->RunIteration();
  DeliverBlocks(*disk_, 2);
  DeliverBlocks(*disk_, FakeTier::kFailLoad);
  ExpectSoloResult(response, 2);
  EXPECT_EQ(fixture_->GetStats().external_tiers.disk_loads.num_failed_loads, 1);
}

TEST_F(LoadingTest, LoadEndsOnceItLagsBehindRecomputationAndItsTierIsThenSkipped) {
  StartScheduler();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  fixture_->RunIteration();
  DeliverBlocks(*disk_, 2);
  const absl::Duration deadline = absl::Milliseconds(1000 + 2 * 1600);
  EXPECT_EQ(scheduler()->GetNextDeadline(), absl::UnixEpoch() + deadline);
  scheduler().AdvanceClock(deadline - absl::Milliseconds(1));
  fixture_->RunIteration();
  EXPECT_EQ(CountLoadingSequences(), 1);
  scheduler().AdvanceClock(absl::Milliseconds(1));
  fixture_->RunIteration();
  DeliverBlocks(*disk_, kNumPromptBlocks);  // They must not be written.
  ExpectSoloResult(response, 2);
  EXPECT_EQ(fixture_->GetStats().external_tiers.disk_loads.num_timed_out_loads, 1);

  scheduler()->EvictCachedBlocks();
  ExpectSoloResult(scheduler().AddRequest(params_), 0);
  scheduler()->EvictCachedBlocks();
  scheduler().AdvanceClock(BlockLoader::kSlowTierBackoff);
  scheduler().AddRequest(params_);
  fixture_->RunIteration();
  EXPECT_EQ(disk_->num_started_loads, 2);
}

TEST_F(LoadingTest, RequestsWithOnePrefixShareALoadAndSurviveItsCancellation) {
  StartScheduler();
  const RequestId leader_id = scheduler().AddRequest(params_).id;
  const RecordedResponse& first_response = scheduler().AddRequest(params_);
  const RecordedResponse& second_response = scheduler().AddRequest(params_);
  fixture_->RunIteration();
  EXPECT_EQ(CountLoadingSequences(), 3);
  EXPECT_EQ(disk_->num_started_loads, 1);
  DeliverBlocks(*disk_, 2);
  scheduler().CancelRequest(leader_id);
  fixture_->RunIteration();
  DeliverBlocks(*disk_, kNumPromptBlocks);
  ExpectSoloResult(first_response, kNumPromptBlocks);
  EXPECT_EQ(second_response.result, first_response.result);
  EXPECT_EQ(fixture_->GetStats().external_tiers.disk_loads.num_loaded_blocks, kNumPromptBlocks);
}

TEST_F(LoadingTest, NamedPeerProvidesTheBlocksThatTheDiskLacks) {
  num_disk_blocks_ = 2;
  StartScheduler();
  params_.kv_peer = "peer";
  const RecordedResponse& response = scheduler().AddRequest(params_);
  fixture_->RunIteration();
  DeliverBlocks(*disk_, kNumPromptBlocks);
  DeliverBlocks(*peer_, kNumPromptBlocks);
  ExpectSoloResult(response, kNumPromptBlocks);
  EXPECT_EQ(fixture_->GetStats().external_tiers.peer_loads.num_loaded_blocks, kNumPromptBlocks - 2);
}

TEST_F(LoadingTest, AnotherTenantOrSaltLoadsNothing) {
  StartScheduler();
  params_.tenant = "other";
  ExpectSoloResult(scheduler().AddRequest(params_), 0);
  params_.tenant = "";
  params_.cache_salt = "other";
  ExpectSoloResult(scheduler().AddRequest(params_), 0);
  EXPECT_EQ(disk_->num_started_loads + peer_->num_started_loads, 0);
}

TEST_F(LoadingTest, LoadKeepsItsReservationFromLaterRequests) {
  options_.policy = SchedulerPolicy::kGuaranteedNoEvict;
  options_.cache.num_device_blocks = kNumPromptBlocks + 1;
  StartScheduler();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  scheduler().AddRequest(MakeParams(5, 3, 2));
  fixture_->RunIteration();
  EXPECT_EQ(fixture_->GetStats().num_running_sequences, 0);
  EXPECT_EQ(fixture_->GetStats().num_reserved_blocks, 1);
  DeliverBlocks(*disk_, kNumPromptBlocks);
  ExpectSoloResult(response, kNumPromptBlocks);
}

TEST_F(LoadingTest, LoadedSequencePrecedesAnotherTenantThatWouldEvictItsBlocks) {
  options_.cache.num_device_blocks = kNumPromptBlocks + 3;
  StartScheduler();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  RequestParams other_params = MakeParams(16 * kNumPromptBlocks, 1, 2);
  other_params.tenant = "other";
  scheduler().AddRequest(other_params);
  fixture_->RunIteration();
  DeliverBlocks(*disk_, kNumPromptBlocks);
  ExpectSoloResult(response, kNumPromptBlocks);
  EXPECT_EQ(disk_->num_started_loads, 1);
}

TEST_F(LoadingTest, BlocksThatAreEvictedBeforeTheAdmissionAreLoadedAgain) {
  options_.max_batch_size = 1;
  StartScheduler();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  const RequestId running_id = scheduler().AddRequest(MakeParams(5, 100, 2)).id;
  fixture_->RunIteration();
  DeliverBlocks(*disk_, kNumPromptBlocks);
  EXPECT_EQ(scheduler()->EvictCachedBlocks(), kNumPromptBlocks);
  scheduler().CancelRequest(running_id);
  fixture_->RunIteration();
  DeliverBlocks(*disk_, kNumPromptBlocks);
  ExpectSoloResult(response, kNumPromptBlocks);
}

TEST_F(LoadingTest, HitOnDiskDoesNotWaitForALongPrefillOfItsTenant) {
  StartScheduler();
  const RecordedResponse& long_response = scheduler().AddRequest(MakeParams(400, 1, 2));
  fixture_->RunIteration();
  const RecordedResponse& response = scheduler().AddRequest(params_);
  for (int i = 0; i < 12; ++i) DeliverBlocks(*disk_, kNumPromptBlocks);
  EXPECT_TRUE(response.final_status.has_value());
  EXPECT_FALSE(long_response.final_status.has_value());
  ExpectSoloResult(response, kNumPromptBlocks);
}

}  // namespace
}  // namespace caravan
