// Tests the output of `caravan stats` and `caravan events` for given records.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "cli/monitor/event_monitor.h"
#include "cli/monitor/stats_screen.h"
#include "google/protobuf/util/time_util.h"
#include "tests/cli/text_proto.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Simulates a server's iteration records on a fake clock. `fields` parameters are in Protobuf's
// text format.
class StatsScreenTest : public testing::Test {
 protected:
  StatsScreenTest() {
    MergeSettings("max_batch_size: 64 max_num_tokens: 512 kv_cache_blocks: 390");
    window_.AddRecord(latest_record_);
  }

  void MergeSettings(const std::string& fields) {
    settings_.MergeFrom(ParseTextProto<v1::ServerSettings>(fields));
  }

  // Each step computes 10 tokens. totals.recomputed_tokens in `fields` is an increment per step.
  void AddSteps(int num_steps, const std::string& fields,
                absl::Duration latency = absl::Milliseconds(10)) {
    const auto step = ParseTextProto<v1::IterationStats>(fields);
    for (int i = 0; i < num_steps; ++i) {
      v1::Totals totals = latest_record_.totals();
      totals.set_steps(totals.steps() + 1);
      totals.set_computed_tokens(totals.computed_tokens() + 10);
      totals.set_generated_tokens(totals.generated_tokens() + step.generating_sequences());
      totals.set_recomputed_tokens(totals.recomputed_tokens() + step.totals().recomputed_tokens());
      latest_record_ = step;
      *latest_record_.mutable_totals() = totals;
      now_ += latency;
      latest_record_.set_latency_seconds(absl::ToDoubleSeconds(latency));
      *latest_record_.mutable_time() =
          google::protobuf::util::TimeUtil::NanosecondsToTimestamp(absl::ToUnixNanos(now_));
      window_.AddRecord(latest_record_);
    }
  }

  // Adds steps in which 5 sequences wait for `wait_reason`, a field of WaitingByReason.
  void AddStepsWithQueue(int num_steps, const std::string& wait_reason,
                         const std::string& fields = "") {
    AddSteps(num_steps, absl::StrCat("active_requests: 9 waiting_sequences: 5 waiting_by_reason { ",
                                     wait_reason, ": 5 } ", fields));
  }

  void AdvanceClock(absl::Duration duration) { now_ += duration; }

  std::string FormatScreen() const { return FormatStatsScreen(settings_, window_, now_); }

  std::string GetLastLine() const {
    const std::vector<std::string> lines = absl::StrSplit(FormatScreen(), '\n', absl::SkipEmpty());
    return lines.back();
  }

 private:
  v1::ServerSettings settings_;
  StatsWindow window_;
  v1::IterationStats latest_record_;
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(StatsScreenTest, EachBottleneckNamesItsFlag) {
  for (const auto& [wait_reason, expected_text] :
       {std::pair("batch_full", "Raise --max-batch-size."),
        {"token_budget", "Raise --max-num-tokens"},
        {"blocks_reserved", "expected output. Raise --kv-cache-size"},
        {"blocks_in_use", "does not fit. Raise --kv-cache-size"},
        {"prefix_computing", "the prompt that they share"}}) {
    AddStepsWithQueue(500, wait_reason);
    EXPECT_THAT(GetLastLine(),
                AllOf(testing::StartsWith("Bottleneck: "), HasSubstr(expected_text)));
  }
}

TEST_F(StatsScreenTest, DistinguishesPromptChunkFromTokenBudget) {
  MergeSettings("max_prompt_chunk: 64");
  AddStepsWithQueue(500, "token_budget", "generating_sequences: 4 context_tokens: 72");
  EXPECT_THAT(GetLastLine(), HasSubstr("Raise --max-prompt-chunk from 64"));
  AddStepsWithQueue(500, "token_budget", "generating_sequences: 400 context_tokens: 112");
  EXPECT_THAT(GetLastLine(), HasSubstr("Raise --max-num-tokens"));
}

TEST_F(StatsScreenTest, DiagnosisUsesWholeWindowNotLastIteration) {
  AddStepsWithQueue(5000, "blocks_in_use");
  AddStepsWithQueue(400, "batch_full");
  AddStepsWithQueue(10, "token_budget");
  EXPECT_THAT(GetLastLine(), HasSubstr("--max-batch-size"));

  AddSteps(450, "active_requests: 1");
  AddStepsWithQueue(20, "token_budget");
  EXPECT_THAT(GetLastLine(), HasSubstr("the device's speed"));
}

TEST_F(StatsScreenTest, LongPrefillStepsDoNotDominateDiagnosis) {
  AddSteps(3, "waiting_sequences: 5 waiting_by_reason { token_budget: 5 }", absl::Seconds(1));
  AddStepsWithQueue(20, "blocks_reserved");
  EXPECT_THAT(GetLastLine(), HasSubstr("reserved KV blocks"));
}

TEST_F(StatsScreenTest, RecomputationTakesPrecedenceOverQueueing) {
  AddStepsWithQueue(500, "batch_full", "totals { recomputed_tokens: 3 }");
  EXPECT_THAT(GetLastLine(), HasSubstr("30% of the computed tokens are recomputed"));
}

TEST_F(StatsScreenTest, IdleOrUnderloadedServerHasNoBottleneck) {
  EXPECT_EQ(GetLastLine(), "Bottleneck: none. The server is idle.");
  AdvanceClock(absl::Hours(1));
  AddSteps(100, "generating_sequences: 10");
  EXPECT_THAT(FormatScreen(), AllOf(HasSubstr("took 20% of the time"), HasSubstr("200 generated"),
                                    HasSubstr("spare capacity")));
  AdvanceClock(StatsWindow::kDuration);
  EXPECT_EQ(GetLastLine(), "Bottleneck: none. The server is idle.");
}

TEST_F(StatsScreenTest, StepLongerThanWindowIsNotReportedAsIdle) {
  AddSteps(2, "active_requests: 1", absl::Seconds(20));
  AdvanceClock(absl::Seconds(12));
  EXPECT_THAT(FormatScreen(), AllOf(HasSubstr("the in-flight step has run for 12 s"),
                                    HasSubstr("last 20.0 s"), HasSubstr("the device's speed")));
}

TEST_F(StatsScreenTest, CacheHitsAreThePromptTokensOfTheWindow) {
  AddSteps(600, "kv_cache { queried_tokens: 1000 hit_tokens: 1 }");
  AddSteps(1, "kv_cache { queried_tokens: 3360 hit_tokens: 4 hit_rate: 0.0012 reused_blocks: 9 }");
  EXPECT_THAT(FormatScreen(), AllOf(HasSubstr("Cache hits 3 of 2360 prompt tokens"),
                                    HasSubstr("0.1% of prompt tokens hit since start-up")));
}

TEST_F(StatsScreenTest, WindowResetsIfTheServerTimestampDecreases) {
  AdvanceClock(absl::Hours(2));
  AddStepsWithQueue(500, "batch_full");
  AdvanceClock(-absl::Hours(1));
  AddStepsWithQueue(101, "blocks_in_use");
  EXPECT_THAT(FormatScreen(), AllOf(HasSubstr("Over the last 1.0 s"), HasSubstr("does not fit")));
}

TEST(FormatKvEventsTest, FormatsOneLinePerEvent) {
  const auto batch = ParseTextProto<v1::KvEventBatch>(R"(
      events { created { num_blocks_per_cache_level: [8, 32] tokens_per_block: 16 } }
      events {
        event_id: 1 stored { parent_hash: 1 blocks { block_hash: 2 } blocks { block_hash: 3 } }
      }
      events { event_id: 2 updated { block_hash: 3 cache_level { new_value: 1 } } }
      events { event_id: 3 removed { block_hashes: 255 } }
      events { event_id: 4 cleared {} })");
  EXPECT_THAT(
      FormatKvEvents(batch),
      AllOf(HasSubstr(" 0  created  8 + 32 blocks of 16 tokens\n"),
            HasSubstr(
                "stored   2 blocks 0000000000000002..0000000000000003 after 0000000000000001\n"),
            HasSubstr("updated  block 0000000000000003, level 0 -> 1\n"),
            HasSubstr("removed  1 block 00000000000000ff\n"), HasSubstr(" 4  cleared\n")));
}

}  // namespace
}  // namespace caravan
