// StreamIterationStats and GetServerState, as an operator uses them.

#include <array>
#include <deque>
#include <map>
#include <tuple>

#include "cli/monitor/stats_monitor.h"
#include "server/engine/stats_history.h"
#include "tests/integration/control_client.h"

namespace caravan {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class StatsReader {
 public:
  explicit StatsReader(const TestServer& server, uint32_t num_earlier_iterations = 0) {
    v1::StreamIterationStatsRequest request;
    request.set_earlier_iterations(num_earlier_iterations);
    stream_ = CreateControlStub(server)->StreamIterationStats(&context_, request);
  }

  v1::IterationStats ReadNext() {
    v1::IterationStats stats;
    if (!stream_->Read(&stats)) throw std::runtime_error(stream_->Finish().error_message());
    return stats;
  }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReader<v1::IterationStats>> stream_;
};

TEST(IterationStatsTest, CountersStartAtZeroAndMatchTheRequests) {
  TestServer server(MakeCpuOptions());
  StatsReader reader(server);
  const v1::IterationStats initial_stats = reader.ReadNext();
  EXPECT_EQ(initial_stats.iteration(), 0);
  EXPECT_EQ(initial_stats.totals().DebugString(), "");
  EXPECT_EQ(initial_stats.kv_cache().ShortDebugString(),
            "tokens_per_block: 16 device { max_blocks: 256 free_blocks: 256 } host { } "
            "disk { } disk_loads { } peer_loads { }");
  EXPECT_GT(initial_stats.memory().cpu_bytes(), 1 << 20);

  ASSERT_OK(server.Generate(MakeBlockAlignedRequest(0, 3, /*max_tokens=*/2)));
  ASSERT_OK(server.Generate(MakeBlockAlignedRequest(1, 3, /*max_tokens=*/1)));
  std::vector<std::tuple<int, int, int, int, int>> steps;
  v1::IterationStats stats;
  while (stats.totals().completed_requests() < 2) {
    stats = reader.ReadNext();
    steps.emplace_back(stats.new_requests(), stats.context_tokens(), stats.generating_sequences(),
                       stats.kv_cache().device().used_blocks(), stats.completed_requests());
  }
  EXPECT_THAT(steps, ElementsAre(std::tuple(1, 48, 0, 3, 0), std::tuple(0, 0, 1, 0, 1),
                                 std::tuple(1, 32, 0, 0, 1)));
  EXPECT_EQ(stats.totals().generated_tokens(), 3);
  EXPECT_EQ(stats.kv_cache().allocated_blocks(), 7);
  EXPECT_EQ(stats.kv_cache().queried_tokens(), 96);
  EXPECT_EQ(stats.kv_cache().hit_tokens(), 16);
  EXPECT_DOUBLE_EQ(stats.kv_cache().hit_rate(), 16.0 / 96);
}

// `num_steps` must be a multiple of 200.
void RunSteps(TestServer& server, int num_steps) {
  for (int i = 0; i < num_steps / 200; ++i) {
    ASSERT_OK(server.Generate(MakeBlockAlignedRequest(0, 1, /*max_tokens=*/200)));
  }
}

LABELED_TEST(IterationStatsTest, HistoryIsBoundedAndEachReaderGetsEveryRecord, kSingleShardLabel) {
  TestServer server(MakeCpuOptions());
  RunSteps(server, 2000);
  [[maybe_unused]] const int64_t initial_resident_bytes =
      GetServerState(server).stats().memory().cpu_bytes();
  RunSteps(server, 100'000);
  const v1::IterationStats latest_stats = GetServerState(server).stats();
  EXPECT_EQ(latest_stats.totals().steps(), 102'000);
#ifndef __SANITIZE_ADDRESS__  // ASan keeps freed memory resident.
  EXPECT_LT(latest_stats.memory().cpu_bytes() - initial_resident_bytes,
            100'000 * sizeof(IterationStats) / 4);
#endif

  std::array readers = {StatsReader(server), StatsReader(server)};
  for (StatsReader& reader : readers)
    EXPECT_EQ(reader.ReadNext().iteration(), latest_stats.iteration());
  ASSERT_OK(server.Generate(MakeBlockAlignedRequest(0, 1, 100)));
  for (StatsReader& reader : readers) {
    for (int i = 1; i <= 100; ++i)
      ASSERT_EQ(reader.ReadNext().iteration(), latest_stats.iteration() + i);
  }
  const v1::IterationStats oldest_stats = StatsReader(server, UINT32_MAX).ReadNext();
  EXPECT_EQ(oldest_stats.iteration(),
            latest_stats.iteration() + 100 - (StatsHistory::kCapacity - 1));
  EXPECT_EQ(oldest_stats.skipped_iterations(), 0);
}

TEST(IterationStatsTest, SlowReaderGetsTheSkippedIterationCount) {
  TestServer server(MakeCpuOptions());
  StatsReader reader(server);
  ASSERT_EQ(reader.ReadNext().iteration(), 0);
  RunSteps(server, 6000);
  int64_t num_received = 0;
  int64_t num_skipped = 0;
  for (v1::IterationStats stats; stats.iteration() < 6000; ++num_received) {
    stats = reader.ReadNext();
    num_skipped += stats.skipped_iterations();
  }
  EXPECT_GT(num_skipped, 0);
  EXPECT_EQ(num_received + num_skipped, 6000);
}

TEST(ServerStateTest, ReportsReservedBlocksAsTheWaitReasonAndBottleneck) {
  EngineOptions options = MakeCpuOptions();
  options.scheduler_policy = SchedulerPolicy::kGuaranteedNoEvict;
  options.max_batch_size = 64;
  options.num_kv_cache_blocks = 8 * 100 + 20;
  TestServer server(options);
  server.BlockSteps();
  std::deque<StreamingCall> requests;
  for (int i = 0; i < 64; ++i) {
    v1::GenerateRequest request = ParseTextRequest("max_tokens: 1590 ignore_eos: true");
    request.set_prompt(absl::StrCat("secret ", i));
    requests.emplace_back(server, request);
  }
  server.StepUntil([](const IterationStats& stats) {
    return stats.num_active_requests == 64 && stats.totals.num_steps >= 400;
  });

  const v1::GetServerStateResponse state =
      CallWhileStepping(server, [&] { return GetServerState(server); });
  EXPECT_EQ(state.settings().scheduler_policy(), v1::SCHEDULER_POLICY_GUARANTEED_NO_EVICT);
  EXPECT_EQ(state.settings().kv_cache_blocks(), 820);
  EXPECT_THAT(state.DebugString(), Not(HasSubstr("secret")));
  std::map<std::tuple<v1::Stage, v1::WaitReason, bool>, int> request_counts;
  for (const v1::RequestState& request : state.requests()) {
    const v1::OutputState& output = request.outputs(0);
    ++request_counts[{output.stage(), output.wait_reason(), request.has_first_token_time()}];
  }
  EXPECT_EQ((request_counts[{v1::STAGE_GENERATING, v1::WAIT_REASON_UNSPECIFIED, true}]), 8);
  EXPECT_EQ((request_counts[{v1::STAGE_WAITING, v1::WAIT_REASON_BLOCKS_RESERVED, false}]), 56);

  // Evict the first step from the history, since that step had no queue and blocked the longest.
  server.StepUntil(
      [](const IterationStats& stats) { return stats.iteration > StatsHistory::kCapacity; });
  testing::internal::CaptureStdout();
  EXPECT_OK(RunStatsMonitor({.address = server.addresses().control, .once = true}));
  EXPECT_THAT(
      testing::internal::GetCapturedStdout(),
      AllOf(HasSubstr("8 of 64 sequences running"), HasSubstr("56 for blocks that are reserved"),
            HasSubstr("\nBottleneck: reserved KV blocks."),
            HasSubstr("--scheduler-policy MAX_UTILIZATION")));
}

TEST(ServerStateTest, PaginatesRequestsBelowTheDefaultMessageSizeLimit) {
  constexpr int kNumRequests = 3000;
  EngineOptions options = MakeCpuOptions();
  options.max_batch_size = 1;
  TestServer server(options);
  server.BlockSteps();
  std::deque<StreamingCall> requests;
  for (int i = 0; i < kNumRequests; ++i) {
    requests.emplace_back(server,
                          ParseTextRequest("prompt: 'a' n: 7 max_tokens: 2000 ignore_eos: true"));
  }
  server.StepUntil(
      [](const IterationStats& stats) { return stats.num_active_requests == kNumRequests; });

  const auto first_page = CallWhileStepping(server, [&] { return GetServerState(server); });
  ASSERT_TRUE(first_page.has_next_request_id());
  const auto second_page = CallWhileStepping(
      server, [&] { return GetServerState(server, first_page.next_request_id()); });
  EXPECT_FALSE(second_page.has_next_request_id());
  EXPECT_EQ(first_page.requests_size() + second_page.requests_size(), kNumRequests);
  ASSERT_EQ(second_page.requests(0).outputs_size(), 7);
  EXPECT_EQ(second_page.requests(0).outputs(0).wait_reason(), v1::WAIT_REASON_BATCH_FULL);
  EXPECT_EQ(second_page.requests(0).outputs(6).stage(), v1::STAGE_UNSTARTED);
}

TEST(ServerStateTest, PageSizeIncludesTheRequestIds) {
  constexpr int kNumRequests = 4200;
  EngineOptions options = MakeCpuOptions();
  options.max_batch_size = 1;
  TestServer server(options);
  server.BlockSteps();
  v1::GenerateRequest request = ParseTextRequest("prompt: 'a' n: 2 ignore_eos: true");
  request.set_request_id(std::string(1024, 'r'));
  std::deque<StreamingCall> requests;
  for (int i = 0; i < kNumRequests; ++i) requests.emplace_back(server, request);
  server.StepUntil(
      [](const IterationStats& stats) { return stats.num_active_requests == kNumRequests; });

  const auto page = CallWhileStepping(server, [&] { return GetServerState(server); });
  EXPECT_TRUE(page.has_next_request_id());
  EXPECT_EQ(page.requests().at(0).external_request_id(), request.request_id());
}

}  // namespace
}  // namespace caravan
