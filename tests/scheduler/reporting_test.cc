// The scheduler's request statistics: cache hits, wait reasons, sequence states and memory.

#include <malloc.h>

#include "scheduler/request_memory.h"
#include "tests/scheduler/scheduler_fixture.h"

#ifdef __SANITIZE_ADDRESS__
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" size_t __sanitizer_get_current_allocated_bytes();
#endif

namespace caravan {
namespace {

int64_t GetAllocatedBytes() {
#ifdef __SANITIZE_ADDRESS__
  return __sanitizer_get_current_allocated_bytes();
#else
  const struct mallinfo2 info = mallinfo2();
  return info.uordblks + info.hblkhd;
#endif
}

TEST(HitRateTest, ResumedSequencesAreNotHits) {
  SchedulerFixture fixture(MakeOptions(16));
  fixture.scheduler.SeedOutputLengthEstimate();
  std::vector<const RecordedResponse*> responses;
  for (int i = 0; i < 8; ++i) {
    RequestParams params = MakeParams(10, 86, i);
    params.prompt.front() = i + 1;
    responses.push_back(&fixture.scheduler.AddRequest(params));
  }
  fixture.scheduler.RunUntilIdle();
  const IterationStats stats = fixture.GetStats();
  EXPECT_EQ(stats.cache.GetHitRate(), 0);
  EXPECT_EQ(stats.cache.num_reused_blocks, 0);

  int num_pauses = 0;
  for (const RecordedResponse* response : responses) num_pauses += response->num_pauses;
  EXPECT_GE(num_pauses, 2);
  EXPECT_EQ(num_pauses, stats.totals.num_pauses);
}

TEST(HitRateTest, ParallelSequencesAreNotHits) {
  SchedulerFixture fixture(MakeOptions(100));
  RequestParams params = MakeParams(64, 4, 1);
  params.num_sequences = 8;
  fixture.scheduler.RunRequest(params);
  const KvCacheStats stats = fixture.GetStats().cache;
  EXPECT_EQ(stats.GetHitRate(), 0);
  EXPECT_EQ(stats.num_reused_blocks, 0);
  EXPECT_EQ(stats.num_missed_blocks, 4);
}

TEST(HitRateTest, IsWeightedByTokens) {
  SchedulerFixture fixture(MakeOptions(400));
  for (int i = 0; i < 56; ++i) {
    RequestParams params = MakeParams(60, 1, i);
    params.prompt.front() = 100 + i % 52;  // The last four prompts match one token each.
    params.prompt[1] = 100 + i;
    fixture.scheduler.RunRequest(params);
  }
  EXPECT_DOUBLE_EQ(fixture.GetStats().cache.GetHitRate(), 4.0 / (56 * 60));
}

TEST(WaitReasonTest, IsTheMostFrequentReasonBeforeTheFirstAdmission) {
  SchedulerOptions options = MakeOptions(20, SchedulerPolicy::kGuaranteedNoEvict);
  options.max_batch_size = 2;
  SchedulerFixture fixture(options);
  const RecordedResponse& first_response = fixture.scheduler.AddRequest(MakeParams(10, 30, 1));
  fixture.scheduler.AddRequest(MakeParams(10, 25, 2));
  // The batch is full for 25 steps, and then the blocks are reserved for 5.
  const RecordedResponse& large_response = fixture.scheduler.AddRequest(MakeParams(280, 20, 3));
  for (int step = 0; step < 26; ++step) fixture.RunIteration();
  const RecordedResponse& cancelled_response = fixture.scheduler.AddRequest(MakeParams(319, 1, 4));
  fixture.RunIteration();
  fixture.scheduler.CancelRequest(cancelled_response.id);
  fixture.scheduler.RunUntilIdle();
  EXPECT_EQ(first_response.wait_reason, std::nullopt);
  EXPECT_EQ(large_response.wait_reason, WaitReason::kBatchFull);
  EXPECT_EQ(cancelled_response.wait_reason, WaitReason::kBlocksInUse);
}

TEST(SequenceStateTest, AQuerySelectsWholeRequestsByIdAndTenant) {
  SchedulerFixture fixture(MakeOptions(20));
  for (int id = 1; id <= 6; ++id) {
    fixture.scheduler.AddRequest({.prompt = {1},
                                  .num_sequences = 2,
                                  .tenant = id % 2 == 0 ? "even" : "odd",
                                  .request_id = absl::StrCat("request-", id)});
  }
  const auto list_request_ids = [&](const SequenceStateQuery& query) {
    std::string text;
    for (const SequenceState& state : fixture.scheduler->GetSequenceStates(query)) {
      absl::StrAppend(&text, state.external_request_id, ",");
    }
    return text;
  };
  EXPECT_EQ(list_request_ids({.first_request_id = 2, .max_sequences = 3}),
            "request-2,,request-3,,");
  EXPECT_EQ(list_request_ids({.tenant = "odd"}), "request-1,,request-3,,request-5,,");
  EXPECT_EQ(list_request_ids({.tenant = ""}), "");
}

TEST(RequestMemoryTest, TheCountedBytesBoundTheAllocatedBytesWithinAFactorOfTwo) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer's allocator reports bytes rounded up to its size classes";
#endif
  for (const auto& [num_prompt_tokens, num_sequences] :
       {std::pair(50'000, 1), {50'000, 16}, {5, 128}}) {
    constexpr int kNumOutputTokens = 600;
    const int64_t num_initial_bytes = GetAllocatedBytes();
    RequestParams params = MakeParams(num_prompt_tokens, 100'000, 1);
    params.num_sequences = num_sequences;
    params.stop_strings.assign(64, std::string(1024, 'a'));
    const int64_t num_counted_bytes = CountInitialRequestBytes(params);
    const int64_t num_output_bytes =
        CountBytesPerOutputToken(params) * kNumOutputTokens * num_sequences;

    Request request(1, std::move(params));
    request.CreateAllSequences();
    EXPECT_THAT(GetAllocatedBytes() - num_initial_bytes,
                testing::AllOf(testing::Le(num_counted_bytes + (16 << 10)),  // Page rounding.
                               testing::Gt(num_counted_bytes / 2)));
    const int64_t num_bytes_before_output = GetAllocatedBytes();
    for (Sequence& sequence : request.sequences()) {
      for (int i = 0; i < kNumOutputTokens; ++i) sequence.AppendToken(1);
    }
    EXPECT_LE(GetAllocatedBytes() - num_bytes_before_output, num_output_bytes + (16 << 10));
  }
}

}  // namespace
}  // namespace caravan
