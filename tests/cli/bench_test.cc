// Unit tests for cli/bench/ that need no server.

#include <algorithm>
#include <deque>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/json.h"
#include "cli/bench/load_generator.h"
#include "cli/bench/metrics.h"
#include "cli/bench/prompts_file.h"
#include "cli/bench/report.h"
#include "cli/bench/roofline.h"
#include "cli/bench/sample_text.h"
#include "cli/bench/sse_parser.h"
#include "cli/bench/text_workload.h"
#include "cli/bench/workload.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::Ge;
using testing::Le;

std::vector<BenchmarkRequest> GenerateWorkloadRequests(const std::string& name, uint64_t seed,
                                                       int vocab_size = 32000) {
  return GenerateRequests(*std::ranges::find(kSyntheticWorkloads, name, &SyntheticWorkload::name),
                          vocab_size, seed);
}

TEST(SyntheticWorkloadTest, SeedChangesTokenIdsButNotLengths) {
  const std::vector<BenchmarkRequest> first_requests = GenerateWorkloadRequests("batch", 1);
  const std::vector<BenchmarkRequest> second_requests = GenerateWorkloadRequests("batch", 2);
  ASSERT_EQ(first_requests.size(), 64);
  std::set<int> lengths;
  for (int i = 0; i < first_requests.size(); ++i) {
    EXPECT_NE(first_requests[i].prompt_token_ids, second_requests[i].prompt_token_ids);
    EXPECT_EQ(first_requests[i].prompt_token_ids.size(),
              second_requests[i].prompt_token_ids.size());
    EXPECT_EQ(first_requests[i].max_tokens, second_requests[i].max_tokens);
    lengths.insert({first_requests[i].max_tokens,
                    static_cast<int>(first_requests[i].prompt_token_ids.size())});
  }
  EXPECT_THAT(lengths, Each(AllOf(Ge(64), Le(192))));
  EXPECT_GT(lengths.size(), 50);
}

TEST(SyntheticWorkloadTest, SharedHasFourPrefixesAndDistinctSuffixes) {
  std::set<std::vector<TokenId>> prefixes;
  std::set<std::vector<TokenId>> suffixes;
  for (const BenchmarkRequest& request : GenerateWorkloadRequests("shared", 1)) {
    const std::vector<TokenId>& token_ids = request.prompt_token_ids;
    ASSERT_EQ(token_ids.size(), 1024 + 32);
    prefixes.emplace(token_ids.begin(), token_ids.begin() + 1024);
    suffixes.emplace(token_ids.begin() + 1024, token_ids.end());
  }
  EXPECT_EQ(prefixes.size(), 4);
  EXPECT_EQ(suffixes.size(), 64);
}

TEST(SyntheticWorkloadTest, TokenIdsSkipSpecialRangeAndStayBelowVocabSize) {
  EXPECT_THAT(GenerateWorkloadRequests("long", 1, 4000)[0].prompt_token_ids,
              Each(AllOf(Ge(1000), Le(3999))));
  EXPECT_THAT(GenerateWorkloadRequests("long", 1, 64)[0].prompt_token_ids,
              Each(AllOf(Ge(32), Le(63))));
}

TEST(TextWorkloadTest, SeedChangesOnlyTheFirstThreeWordsAndNoPromptsShareThem) {
  for (const TextWorkload& workload : kTextWorkloads) {
    const auto generator = TextRequestGenerator::Create(workload, kSampleText);
    ASSERT_OK(generator);
    std::set<std::string> prefixes;
    std::set<std::string> passages;
    for (int seed = 0; seed < 5; ++seed) {
      for (const BenchmarkRequest& request : generator->GenerateRequests(seed)) {
        const std::vector<std::string> words = absl::StrSplit(request.prompt, ' ');
        ASSERT_EQ(words.size(), workload.num_prompt_words);
        EXPECT_EQ(request.max_tokens, workload.num_output_tokens);
        prefixes.insert(absl::StrJoin(words.begin(), words.begin() + 3, " "));
        passages.insert(absl::StrJoin(words.begin() + 3, words.end(), " "));
      }
    }
    EXPECT_EQ(prefixes.size(), 5 * workload.num_requests) << workload.name;
    EXPECT_EQ(passages.size(), workload.num_requests) << workload.name;
  }
}

TEST(TextWorkloadTest, RejectsShortRepetitiveOrNonUtf8Text) {
  const TextWorkload workload = {.name = "test", .num_prompt_words = 4};
  EXPECT_ERROR(TextRequestGenerator::Create(workload, " a\tb\r\nc "), kInvalidArgument,
               "has 3 words, but the workload test requires 4");
  EXPECT_ERROR(TextRequestGenerator::Create(workload, "a b a b"), kInvalidArgument,
               "has 2 distinct words");
  EXPECT_ERROR(TextRequestGenerator::Create(workload, "caf\xE9"), kInvalidArgument, "not UTF-8");
}

absl::StatusOr<std::vector<BenchmarkRequest>> WriteAndReadPromptsFile(const std::string& contents) {
  const TempDirectory directory;
  EXPECT_OK(WriteFile(directory.path() / "prompts.jsonl", contents));
  return ReadPromptsFile(directory.path() / "prompts.jsonl", 16);
}

TEST(PromptsFileTest, AcceptsBomCrlfNullsAndIntegralFloats) {
  const auto requests = WriteAndReadPromptsFile(
      "\xEF\xBB\xBF\r\n"
      "{\"prompt\": \"é\\n\", \"max_tokens\": null}\r\n"
      " \t\r\n"
      "{\"prompt\": null, \"prompt_token_ids\": [0, 5], \"max_tokens\": 3.0}");
  ASSERT_OK(requests);
  EXPECT_THAT(*requests,
              ElementsAre(BenchmarkRequest{"é\n", {}, 16}, BenchmarkRequest{"", {0, 5}, 3}));
}

TEST(PromptsFileTest, ErrorsIncludeLineNumberAndCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"prompt": )", "not valid JSON: parse error at column"},
      {R"("text")", "expected an object"},
      {"{}", "expected exactly one of"},
      {R"({"text": "a"})",
       R"(unknown key "text"; the keys are prompt, prompt_token_ids, max_tokens)"},
      {R"({"prompt": "a", "max_token": 8})",
       R"(unknown key "max_token"; did you mean "max_tokens"?)"},
      {R"({"prompt": "a", "prompt_token_ids": [1]})", "expected exactly one of"},
      {R"({"prompt": ""})", "prompt must not be empty"},
      {R"({"prompt": [1]})", "prompt must be a string"},
      {R"({"prompt_token_ids": 1})", "prompt_token_ids must be an array"},
      {R"({"prompt_token_ids": []})", "prompt_token_ids must not be empty"},
      {R"({"prompt_token_ids": [-1]})", "prompt_token_ids[0] must be an integer"},
      {R"({"prompt_token_ids": [4294967297]})", "prompt_token_ids[0] must be an integer"},
      {R"({"prompt": "a", "max_tokens": 0})", "max_tokens must be an integer from 1"},
      {R"({"prompt": "a", "max_tokens": 1.5})", "max_tokens must be an integer"},
      {R"({"prompt": "a", "max_tokens": "8"})", "max_tokens must be an integer"},
      {"{\"prompt\": \"caf\xE9\"}", "the line is not UTF-8"},
  };
  for (const auto& [line, expected_error] : cases) {
    EXPECT_ERROR(WriteAndReadPromptsFile("{\"prompt\": \"a\"}\n\n" + line), kInvalidArgument,
                 "prompts.jsonl, line 3: " + expected_error);
  }
  EXPECT_ERROR(WriteAndReadPromptsFile("\n"), kInvalidArgument, "has no prompts");
}

std::vector<int> GetChunkSizes(const RequestTrace& trace) {
  std::vector<int> chunk_sizes(trace.chunks.size());
  std::ranges::transform(trace.chunks, chunk_sizes.begin(), &RequestTrace::Chunk::num_tokens);
  return chunk_sizes;
}

TEST(CompletionSseParserTest, UsesContinuousUsageForAnySplitOffset) {
  const std::string body =
      ": keep-alive\r\n\r\n"
      "data: {\"choices\":[{\"text\":\"a\"}],\"usage\":{\"completion_tokens\":1}}\r\n\r\n"
      "data:{\"choices\":[{\"text\":\"bcd\",\"finish_reason\":\"length\"}],\n"
      "data:\"usage\":{\"completion_tokens\":4}}\n\n"
      "data: {\"choices\":[],\"usage\":{\"completion_tokens\":4,\"prompt_tokens\":9,"
      "\"prompt_tokens_details\":{\"cached_tokens\":8}}}\n\n"
      "data: [DONE]\n\n";
  for (int split_offset = 0; split_offset < body.size(); ++split_offset) {
    RequestTrace trace;
    CompletionSseParser parser(trace);
    const int num_tokens_before_split = parser.ParseBytes(body.substr(0, split_offset));
    EXPECT_EQ(num_tokens_before_split + parser.ParseBytes(body.substr(split_offset)), 4);
    EXPECT_OK(parser.GetFinalStatus());
    EXPECT_THAT(GetChunkSizes(trace), ElementsAre(1, 3));
    EXPECT_EQ(trace.num_output_tokens, 4);
    EXPECT_EQ(trace.num_prompt_tokens, 9);
    EXPECT_EQ(trace.num_cached_tokens, 8);
  }
}

TEST(CompletionSseParserTest, EmptyFinalEventSetsUsageButAddsNoChunk) {
  RequestTrace trace;
  CompletionSseParser parser(trace);
  parser.ParseBytes(
      "data: {\"choices\":[{\"text\":\"a\",\"finish_reason\":null}],\"usage\":null}\n\n"
      "data: {\"choices\":[{\"text\":\"é\",\"finish_reason\":null}]}\n\n"
      "data: {\"choices\":[{\"text\":\"\",\"finish_reason\":\"length\"}],"
      "\"usage\":{\"completion_tokens\":3,\"prompt_tokens_details\":null}}\n\n");
  EXPECT_OK(parser.GetFinalStatus());
  EXPECT_THAT(GetChunkSizes(trace), ElementsAre(1, 1));
  EXPECT_EQ(trace.num_output_tokens, 3);
  EXPECT_EQ(trace.num_cached_tokens, std::nullopt);
}

TEST(CompletionSseParserTest, FailsOnErrorEventOrMissingFinishReason) {
  const auto parse_event = [](const std::string& event) {
    RequestTrace trace;
    CompletionSseParser parser(trace);
    parser.ParseBytes("data: " + event + "\n\ndata: [DONE]\n\n");
    return parser.GetFinalStatus();
  };
  EXPECT_ERROR(parse_event(R"({"error":{"message":"out of slots"}})"), kUnknown, "out of slots");
  EXPECT_ERROR(parse_event(R"({"error":"busy"})"), kUnknown, "busy");
  EXPECT_ERROR(parse_event("<html>"), kInvalidArgument, "not valid JSON");
  EXPECT_ERROR(parse_event(R"({"choices":[{"text":"a"}]})"), kDataLoss, "without a finish_reason");
  EXPECT_ERROR(parse_event(R"({"choices":[7],"usage":"x"})"), kDataLoss, "without a finish_reason");
}

// Each call to WaitForEvents finishes the oldest in-flight request.
struct FifoTransport : BenchmarkTransport {
  std::optional<int> vocab_size() const override { return std::nullopt; }
  void StartRequest(const BenchmarkRequest& /*request*/, RequestTrace& trace) override {
    in_flight_traces.push_back(&trace);
  }
  EventCounts WaitForEvents() override {
    in_flight_counts.push_back(std::ssize(in_flight_traces));
    in_flight_traces.front()->num_output_tokens = 1;
    in_flight_traces.pop_front();
    return {.num_received_tokens = 1, .num_finished_requests = 1};
  }

  std::deque<RequestTrace*> in_flight_traces;
  std::vector<int> in_flight_counts;
};

TEST(LoadGeneratorTest, StartsNextRequestWhenOneFinishes) {
  FifoTransport transport;
  EXPECT_TRUE(RunClosedLoop(transport, std::vector<BenchmarkRequest>(5, {.max_tokens = 1}), 3, "")
                  .is_valid());
  EXPECT_THAT(transport.in_flight_counts, ElementsAre(3, 3, 3, 2, 1));
}

TEST(BenchmarkMetricsTest, DividesChunkIntervalAmongItsTokens) {
  const auto make_time_point = [](int milliseconds) {
    return SteadyClock::time_point(std::chrono::milliseconds(milliseconds));
  };
  const RequestTrace trace = {
      .start_time = make_time_point(100),
      .chunks = {{make_time_point(150), 1}, {make_time_point(180), 3}, {make_time_point(290), 1}},
      .num_output_tokens = 5};
  const BenchmarkMetrics metrics = ComputeBenchmarkMetrics({trace}, /*duration_seconds=*/2);
  EXPECT_DOUBLE_EQ(metrics.output_tokens_per_second, 2.5);
  EXPECT_DOUBLE_EQ(metrics.ttft_p50_ms, 50);
  // The ITL samples are 10, 10, 10 and 110 milliseconds.
  EXPECT_DOUBLE_EQ(metrics.itl_p50_ms, 10);
  EXPECT_NEAR(metrics.itl_p99_ms, 107, 1e-9);
}

TEST(BenchmarkReportTest, ExcludesInvalidRunsFromMediansAndRatios) {
  const auto make_run = [](double throughput, int num_truncated_requests = 0) {
    return BenchmarkRun{.metrics = {.output_tokens_per_second = throughput},
                        .num_truncated_requests = num_truncated_requests};
  };
  const std::vector<WorkloadResult> results = {
      {.servers = {
           {"a", {make_run(10), make_run(90), make_run(20)}},
           {"b", {make_run(40), make_run(999, 1), make_run(60)}},
           {"c", {make_run(1, 1), make_run(1, 1), make_run(1, 1)}},
       }}};
  Json servers = Json::parse(FormatJsonReport(results, 0))["workloads"][0]["servers"];
  EXPECT_EQ(servers[0]["median"]["output_tokens_per_second"], 20);
  EXPECT_EQ(servers[1]["ratio_to_first"], 2.5);
  EXPECT_EQ(servers[1]["runs"][1]["valid"], false);
  EXPECT_EQ(servers[2].at("ratio_to_first"), nullptr);
  const std::string table = FormatTableReport(results);
  EXPECT_THAT(table, ContainsRegex("b +median +50\\.0 [ .0]+ 2\\.50\n"));
  EXPECT_THAT(table, ContainsRegex("b +2 invalid +999\\.0"));
  EXPECT_THAT(table, ContainsRegex("c +median( +-)+\n"));
}

TEST(BenchmarkReportTest, ReportsThroughputAsFractionOfHighestRoofline) {
  const std::vector<WorkloadResult> results = {
      {.servers = {{"a", {{.metrics = {.output_tokens_per_second = 30}}}}},
       .rooflines = {{{1e9, 5e9}, 50, 1, 5e9}, {{2e9, 7e9}, 120, 1, 7e9}}}};
  Json workload = Json::parse(FormatJsonReport(results, 0))["workloads"][0];
  EXPECT_EQ(workload["servers"][0]["share_of_limit"], 0.25);
  EXPECT_EQ(workload["limit"]["bytes_per_second"], 2e9);
  EXPECT_THAT(
      FormatTableReport(results),
      ContainsRegex(" 0\\.25\nThe roofline is 120\\.0 tokens/s, from 2\\.0 GB/s and 7 GFLOP"));
}

TEST(BenchmarkReportTest, PrefillThroughputIsInPromptTokens) {
  const std::vector<WorkloadResult> results = {
      {.measures_prefill = true,
       .servers =
           {{"a", {{.metrics = {.output_tokens_per_second = 1, .prompt_tokens_per_second = 30}}}},
            {"b", {{.metrics = {.output_tokens_per_second = 1, .prompt_tokens_per_second = 60}}}}},
       .rooflines = {{.output_tokens_per_second = 1, .prompt_tokens_per_second = 120}}}};
  EXPECT_THAT(
      FormatTableReport(results),
      AllOf(ContainsRegex("run +prompt tokens/s"),
            ContainsRegex(
                "b +1 +60\\.0 [ .0]+ 2\\.00 +0\\.50\nThe roofline is 120\\.0 prompt tokens/s")));
}

// The decoder layer has 18 parameters and the LM head has 2. An attention pair takes 8 operations,
// and the key and value of a token take 4 bytes.
RooflineModel MakeRooflineModel(DType weight_dtype) {
  return {{.vocab_size = 1,
           .hidden_size = 2,
           .intermediate_size = 1,
           .num_layers = 1,
           .num_heads = 2,
           .num_kv_heads = 1,
           .head_size = 1},
          weight_dtype};
}

TEST(RooflineTest, QuantizedWeightsChangeOnlyTheBytesAndRateOfGemms) {
  // Two text prompts of 3 tokens, which share no prefix.
  const std::vector<BenchmarkRequest> requests(2, {"text", {}, 2});
  for (const auto& [dtype, weight_bytes] :
       {std::pair{DType::kInt8, 20.0}, {DType::kInt4, 18 * 4.375 / 8 + 2}}) {
    const RooflineModel model = MakeRooflineModel(dtype);
    EXPECT_DOUBLE_EQ(
        ComputeRoofline(model, {1, INFINITY, INFINITY}, requests, 2, 3).output_tokens_per_second,
        4 / (weight_bytes + 2 * 4 * 4));
    const int num_gemm_operations = 6 * 2 * 18 + 2 * 2 * 20;
    const int num_attention_operations = 2 * (1 + 2 + 3 + 4) * 8;
    EXPECT_DOUBLE_EQ(
        ComputeRoofline(model, {INFINITY, 1, 4}, requests, 2, 3).prompt_tokens_per_second,
        6 / (num_gemm_operations / 4.0 + num_attention_operations));
  }
}

TEST(RooflineTest, CountsOperationsAndBytesOfSharedPrefixOnce) {
  const RooflineModel model = MakeRooflineModel(DType::kBf16);
  const std::vector<BenchmarkRequest> requests = {{"", {5, 6, 8}, 2}, {"", {5, 6, 7}, 2}};
  // Prefill computes 4 distinct tokens, and each request then decodes 1 token.
  const int num_operations = 4 * 2 * 18 + (1 + 2 + 3 + 3) * 8 + 2 * (2 * 20 + 4 * 8);
  EXPECT_DOUBLE_EQ(ComputeRoofline(model, {INFINITY, 1}, requests, 2).output_tokens_per_second,
                   4.0 / num_operations);
  const int kv_bytes = (4 + 2) * 4;
  EXPECT_DOUBLE_EQ(ComputeRoofline(model, {1, INFINITY}, requests, 2).output_tokens_per_second,
                   4.0 / (40 + kv_bytes));
  EXPECT_DOUBLE_EQ(ComputeRoofline(model, {1, INFINITY}, requests, 1).output_tokens_per_second,
                   4.0 / (80 + kv_bytes));
}

}  // namespace
}  // namespace caravan
