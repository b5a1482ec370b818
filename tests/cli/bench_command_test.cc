// Runs `caravan bench`, from its flags to its report, against mock servers.

#include <atomic>
#include <latch>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/json.h"
#include "tests/cli/command_runner.h"
#include "tests/cli/mock_grpc_server.h"
#include "tests/cli/mock_openai_server.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

CommandResult RunBench(const std::string& address, const ArgumentList& arguments) {
  return RunClientCommand(DefineBenchCommand, address, arguments);
}

Json ParseFirstWorkload(const CommandResult& result) {
  return Json::parse(result.stdout_text)["workloads"][0];
}

TEST(BenchCommandTest, SendsTheSameGreedyRequestsOverBothProtocols) {
  const MockGrpcServer grpc_server;
  const MockOpenAiServer openai_server;
  const CommandResult result = RunBench(
      grpc_server.address(),
      SplitArguments("--workload solo --json --model m --address " + openai_server.address()));
  ASSERT_OK(result.status);
  ASSERT_THAT(grpc_server.GetRequests(), SizeIs(2));
  const v1::GenerateRequest request = grpc_server.GetRequests()[1];
  EXPECT_TRUE(request.ignore_eos() && request.sampling().has_temperature());
  EXPECT_EQ(request.sampling().temperature(), 0);
  EXPECT_THAT(request.prompt_token_ids(), testing::Each(testing::Lt(MockGrpcServer::kVocabSize)));
  Json expected = Json::parse(R"({
      "model": "m", "max_tokens": 128, "temperature": 0, "ignore_eos": true, "stream": true,
      "stream_options": {"include_usage": true, "continuous_usage_stats": true}})");
  expected["prompt"] = request.prompt_token_ids();
  EXPECT_EQ(openai_server.GetRequests().at(1), expected);

  Json servers = ParseFirstWorkload(result)["servers"];
  EXPECT_EQ(servers[0]["median"]["output_tokens"], 256);
  EXPECT_EQ(servers[1]["median"]["output_tokens"], 256);
  EXPECT_EQ(servers[0]["median"]["cached_tokens"], 10);
  EXPECT_EQ(servers[1]["median"].at("cached_tokens"), nullptr);
}

TEST(BenchCommandTest, RunsAllClientsConcurrently) {
  std::latch all_requests_started(32);
  const MockGrpcServer server([&](const MockGrpcServer::StreamCall& call) {
    all_requests_started.arrive_and_wait();
    return MockGrpcServer::SendAllTokens(call);
  });
  EXPECT_OK(RunBench(server.address(), SplitArguments("--workload batch --requests 32")).status);
}

TEST(BenchCommandTest, InterleavesServersWithinEachRun) {
  std::mutex mutex;
  std::string call_order;
  const auto make_recording_handler = [&](char server_id) {
    return [&, server_id](const MockGrpcServer::StreamCall& call) {
      const std::scoped_lock lock(mutex);
      call_order += server_id;
      return MockGrpcServer::SendAllTokens(call);
    };
  };
  const MockGrpcServer first_server(make_recording_handler('a'));
  const MockGrpcServer second_server(make_recording_handler('b'));
  ASSERT_OK(RunBench(first_server.address(), SplitArguments("--workload solo --runs 2 --address " +
                                                            second_server.address()))
                .status);
  const std::scoped_lock lock(mutex);
  EXPECT_EQ(call_order, "aabbaabb");
}

TEST(BenchCommandTest, RepeatsPromptsOnlyWithTheSameSeed) {
  const auto count_distinct_prompts_in_two_invocations = [](const std::string& flags) {
    const MockGrpcServer server;
    for (int i = 0; i < 2; ++i) {
      EXPECT_OK(RunBench(server.address(), SplitArguments("--workload solo,solo --runs 2" + flags))
                    .status);
    }
    std::set<std::string> prompts;
    for (const auto& request : server.GetRequests()) prompts.insert(request.DebugString());
    return prompts.size();
  };
  EXPECT_EQ(count_distinct_prompts_in_two_invocations(""), 16);
  EXPECT_EQ(count_distinct_prompts_in_two_invocations(" --seed 0"), 8);
}

TEST(BenchCommandTest, SucceedsIfOneRunIsValid) {
  std::atomic<int> num_calls = 0;
  const MockGrpcServer server([&](const MockGrpcServer::StreamCall& call) {
    return num_calls++ == 0 ? grpc::Status(grpc::StatusCode::INTERNAL, "injected error")
                            : MockGrpcServer::SendAllTokens(call);
  });
  const CommandResult result =
      RunBench(server.address(), SplitArguments("--workload solo --runs 2"));
  EXPECT_OK(result.status);
  EXPECT_THAT(
      result.stdout_text,
      HasSubstr("invalid, with 1 failed and 0 truncated: request 1 failed: injected error"));
}

TEST(BenchCommandTest, PrintsReportAndFailsIfEveryRunIsTruncated) {
  const MockGrpcServer server(
      MockGrpcServer::MakeFixedHandler({"outputs { token_ids: [1, 2, 3] }"}));
  const CommandResult result = RunBench(server.address(), SplitArguments("--workload solo --json"));
  EXPECT_ERROR(result.status, kFailedPrecondition,
               "no valid run of solo: request 1 received 3 of 128 tokens");
  EXPECT_EQ(ParseFirstWorkload(result)["servers"][0]["runs"][0]["short_requests"], 2);
}

TEST(BenchCommandTest, IncludesResponseBodyInHttpError) {
  const MockOpenAiServer server([](const Json& /*request*/, httplib::Response& response) {
    response.status = 404;
    response.set_content("no such model \xFF", "text/plain");
  });
  EXPECT_ERROR(RunBench(server.address(), SplitArguments("--workload solo --json")).status,
               kFailedPrecondition, "HTTP 404 no such model");
}

TEST(BenchCommandTest, TimesOutIfServerNeverResponds) {
  std::latch bench_finished(1);
  const MockGrpcServer grpc_server([&](const MockGrpcServer::StreamCall& /*call*/) {
    bench_finished.wait();
    return grpc::Status::OK;
  });
  const MockOpenAiServer openai_server(
      [&](const Json&, httplib::Response&) { bench_finished.wait(); });
  const CommandResult result =
      RunBench(grpc_server.address(),
               SplitArguments("--requests 1 --timeout 1 --address " + openai_server.address()));
  bench_finished.count_down();
  EXPECT_THAT(result.stdout_text, HasSubstr("Deadline Exceeded"));
  EXPECT_THAT(result.stdout_text, HasSubstr("timed out"));
}

TEST(BenchCommandTest, AcceptsEachFormOfCompletionsUrl) {
  const MockOpenAiServer server;
  for (const char* path : {"/", "/v1", "/v1/", "/v1/completions"}) {
    EXPECT_OK(RunBench(server.address() + path, SplitArguments("--requests 1")).status) << path;
  }
}

TEST(BenchCommandTest, SendsOnlyTheOpenAiApiKeyToAnHttpAddress) {
  const MockOpenAiServer server;
  const TempDirectory directory;
  const std::string path = directory.path() / "keys";
  ASSERT_OK(WriteFile(path, "alice first-key\nsecond-key"));
  for (const char* flag : {"--api-key-file", "--openai-api-key-file"}) {
    ASSERT_OK(RunBench(server.address(), {"--requests", "1", flag, path}).status);
  }
  EXPECT_FALSE(server.GetRequests().at(0).contains("authorization"));
  EXPECT_EQ(server.GetRequests().at(1).at("authorization"), "Bearer first-key");
}

TEST(BenchCommandTest, SendsTheLinesOfAPromptsFile) {
  const MockOpenAiServer server;
  const TempDirectory directory;
  const std::string path = directory.path() / "prompts.jsonl";
  ASSERT_OK(WriteFile(path, "{\"prompt\": \"a\"}\n{\"prompt_token_ids\": [4], \"max_tokens\": 2}"));
  ASSERT_OK(RunBench(server.address(), {"--prompts", path, "--max-tokens", "3"}).status);
  std::vector<std::string> received_requests;
  for (Json& request : server.GetRequests()) {
    received_requests.push_back(request["prompt"].dump() + request["max_tokens"].dump());
  }
  EXPECT_THAT(received_requests, ElementsAre("\"a\"3", "[4]2"));
  EXPECT_ERROR(RunBench(server.address(), {"--prompts", path, "--requests", "3"}).status,
               kInvalidArgument, "has only 2 prompts");
}

TEST(BenchCommandTest, PrefillSendsTheTextFileAndReportsPromptThroughput) {
  const MockGrpcServer grpc_server(MockGrpcServer::MakeFixedHandler(
      {"outputs { token_ids: [1] } usage { prompt_tokens: 900 }"}));
  const MockOpenAiServer openai_server;
  const TempDirectory directory;
  const std::string path = directory.path() / "text.txt";
  std::string text;
  for (int i = 0; i < 700; ++i) absl::StrAppend(&text, "word", i, "\n");
  ASSERT_OK(WriteFile(path, text));
  const CommandResult result = RunBench(
      grpc_server.address(),
      {"--workload", "prefill", "--text", path, "--json", "--address", openai_server.address()});
  ASSERT_OK(result.status);
  const std::string prompt = grpc_server.GetRequests().at(0).prompt();
  EXPECT_THAT(prompt, testing::EndsWith(" word695 word696"));
  EXPECT_EQ(openai_server.GetRequests().at(0).at("prompt"), prompt);

  Json servers = ParseFirstWorkload(result)["servers"];
  const Json& median = servers[0]["median"];
  EXPECT_DOUBLE_EQ(median.at("prompt_tokens_per_second").get<double>(),
                   900 / median.at("seconds").get<double>());
  EXPECT_EQ(servers[1]["median"].at("prompt_tokens_per_second"), nullptr);

  EXPECT_ERROR(RunBench(grpc_server.address(), {"--workload", "solo", "--text", path}).status,
               kInvalidArgument, "--text requires one of the workloads stream, burst, prefill");
  ASSERT_OK(WriteFile(path, "two words"));
  EXPECT_ERROR(RunBench(grpc_server.address(), {"--workload", "stream", "--text", path}).status,
               kInvalidArgument, "text.txt: the text has 2 words");
}

TEST(BenchCommandTest, UnknownWorkloadErrorListsValidNames) {
  const MockGrpcServer server;
  EXPECT_ERROR(RunBench(server.address(), SplitArguments("--workload solo fast")).status,
               kInvalidArgument,
               "\"fast\"; choose from solo, batch, shared, long, stream, burst, prefill");
  EXPECT_THAT(server.GetRequests(), IsEmpty());
}

TEST(BenchCommandTest, SuggestsServeIfServerIsUnavailable) {
  const TempDirectory directory;
  const std::string address = "unix:" + (directory.path() / "missing").string();
  EXPECT_ERROR(RunBench(address, {}).status, kUnavailable, "caravan serve");
}

}  // namespace
}  // namespace caravan
