#include <chrono>
#include <future>

#include "base/json.h"
#include "model/checkpoint/random_model.h"
#include "tests/integration/test_server.h"

namespace caravan {
namespace {

EngineOptions MakePoolOptions(int num_blocks) {
  EngineOptions options = MakeTinyOptions();
  options.num_kv_cache_blocks = num_blocks;
  return options;
}

v1::GenerateRequest MakeRepeatedTokenRequest(int num_tokens, int token = 1) {
  v1::GenerateRequest request = ParseTextRequest("ignore_eos: true logprobs: 0");
  for (int i = 0; i < num_tokens; ++i) request.add_prompt_token_ids(token);
  return request;
}

TEST(CapacityTest, PromptLargerThanThePoolIsRejectedAndTheNextRequestRuns) {
  TestServer server(MakePoolOptions(8));
  EXPECT_ERROR(server.Generate(MakeRepeatedTokenRequest(200)), kInvalidArgument,
               "prompt_token_ids has 200 tokens, but the KV pool of 8 blocks "
               "of 16 has a capacity of 128 tokens, and the output requires at least 1");
  v1::GenerateRequest short_request = MakeRepeatedTokenRequest(5);
  short_request.set_max_tokens(2048);
  const v1::Output output = server.Generate(short_request).value().outputs(0);
  EXPECT_EQ(output.token_ids_size(), 123);
  EXPECT_EQ(output.finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST(CapacityTest, MaxSeqLenBoundsThePromptAndTheOutput) {
  EngineOptions options = MakeTinyOptions();
  options.max_seq_len = 50;
  TestServer server(options);
  EXPECT_ERROR(server.Generate(MakeRepeatedTokenRequest(50)), kInvalidArgument,
               "has 50 tokens, but the context has a capacity of 50");
  EXPECT_EQ(server.Generate(MakeRepeatedTokenRequest(49)).value().usage().output_tokens(), 1);
}

TEST(CapacityTest, HighRetentionPriorityPreventsEviction) {
  TestServer server(MakePoolOptions(8));
  const auto count_cached_tokens = [&](int token, const std::string& retention = "") {
    v1::GenerateRequest request = MakeRepeatedTokenRequest(48, token);
    request.MergeFrom(ParseTextRequest("max_tokens: 1 " + retention));
    return server.Generate(request).value().usage().cached_tokens();
  };
  count_cached_tokens(1, "retention { ranges { token_end: 32 priority: 90 } }");
  for (int token = 2; token < 9; ++token) count_cached_tokens(token);
  EXPECT_EQ(count_cached_tokens(1), 32);
  EXPECT_EQ(count_cached_tokens(2), 0);
}

TEST(CapacityTest, SlidingWindowIsTheMinimumOfTheConfigAndTheOption) {
  Json config = ParseJson(GetShapeConfigJson("tiny").value()).value();
  config.update({{"model_type", "mistral"}, {"sliding_window", 40}});
  const TempDirectory directory;
  ASSERT_OK(WriteRandomModel({.config_json = config.dump()}, directory.path()));
  EngineOptions options = MakeTinyOptions();
  options.model = directory.path();
  for (const auto& [max_attention_window, expected_window] :
       {std::pair<std::optional<int>, int>{{}, 40}, {99, 40}, {7, 7}}) {
    options.max_attention_window = max_attention_window;
    EXPECT_EQ(LoadModel(options).value().scheduler_options.cache.sliding_window, expected_window);
  }
  options.max_seq_len = 7;
  EXPECT_EQ(LoadModel(options).value().scheduler_options.cache.sliding_window, std::nullopt);
}

TEST(CapacityTest, Int8KvCacheHasMoreBlocksInTheSameMemory) {
  EngineOptions options = MakeTinyOptions();
  options.num_kv_cache_blocks.reset();
  options.kv_cache_bytes = 16 << 20;
  const int num_bf16_blocks = LoadModel(options).value().scheduler_options.cache.num_device_blocks;
  options.kv_cache_dtype = DType::kInt8;
  EXPECT_GE(LoadModel(options).value().scheduler_options.cache.num_device_blocks,
            1.85 * num_bf16_blocks);
}

bool IsEngineIdle(const IterationStats& stats) {
  return stats.num_running_sequences + stats.num_waiting_sequences == 0;
}

LABELED_TEST(CapacityTest, RequestsThatExceedThePoolStreamTheirSoloResults, kEmulatedLabel) {
  TestServer server(MakePoolOptions(8));
  server.SeedOutputLengthEstimate();
  server.BlockSteps();
  std::vector<v1::GenerateRequest> requests;
  std::vector<std::unique_ptr<StreamingCall>> streams;
  for (int token = 0; token < 4; ++token) {
    requests.push_back(MakeRepeatedTokenRequest(6, token));
    requests.back().set_max_tokens(90);
    streams.push_back(std::make_unique<StreamingCall>(server, requests.back()));
  }
  server.StepUntil([](const IterationStats& stats) {
    return stats.totals.num_pauses > 0 && IsEngineIdle(stats);
  });

  TestServer reference_server;
  for (int i = 0; i < 4; ++i) {
    const auto messages = ReadAllMessages(*streams[i]->reader);
    ASSERT_OK(messages);
    EXPECT_EQ(FormatDeterministicFields(MergeResponses(*messages)),
              FormatDeterministicFields(reference_server.Generate(requests[i]).value()));
  }
}

TEST(CancelTest, CancellingRunningPausedAndWaitingRequestsFreesAllBlocks) {
  TestServer server(MakePoolOptions(120));
  server.BlockSteps();
  StreamingCall running_call(server, MakeRepeatedTokenRequest(700, 1));
  StreamingCall paused_call(server, MakeRepeatedTokenRequest(700, 2));
  server.StepUntil([](const IterationStats& stats) { return stats.totals.num_pauses == 1; });
  StreamingCall waiting_call(server, MakeRepeatedTokenRequest(700, 3));
  server.StepUntil([](const IterationStats& stats) { return stats.num_waiting_sequences == 2; });

  const int64_t num_steps = server.GetLatestStats().totals.num_steps;
  for (StreamingCall* stream : {&waiting_call, &paused_call, &running_call}) {
    stream->context.TryCancel();
  }
  server.StepUntil(IsEngineIdle);
  EXPECT_EQ(server.GetLatestStats().cache.num_used_blocks(), 0);
  // Even the running request had over 900 tokens left to generate.
  EXPECT_LT(server.GetLatestStats().totals.num_steps, num_steps + 900);
}

LABELED_TEST(CancelTest, ExceededDeadlineCancelsTheRequest, kEmulatedLabel) {
  TestServer server;
  server.BlockSteps();
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  v1::GenerateResponse response;
  EXPECT_EQ(server.stub().Generate(&context, MakeRepeatedTokenRequest(1), &response).error_code(),
            grpc::DEADLINE_EXCEEDED);
  // Once a later request has completed, the engine has also received the expired request.
  StreamingCall later_stream(server,
                             ParseTextRequest("prompt: 'a' max_tokens: 2 ignore_eos: true"));
  server.StepUntil([](const IterationStats& stats) {
    return stats.totals.num_steps >= 2 && IsEngineIdle(stats);
  });
  EXPECT_EQ(server.GetLatestStats().cache.num_used_blocks(), 0);
  EXPECT_LT(server.GetLatestStats().totals.num_steps, 2000);
}

TEST(CapacityTest, ResponseBufferOverflowEndsTheRequest) {
  TestServer server(MakePoolOptions(1024));
  v1::GenerateRequest request = MakeRepeatedTokenRequest(1);
  request.MergeFrom(ParseTextRequest("n: 128 logprobs: 20"));
  EXPECT_ERROR(server.Generate(request), kResourceExhausted, "the unread output exceeds 4000000");
  server.StepUntil(IsEngineIdle);
  EXPECT_LT(server.GetLatestStats().totals.num_generated_tokens, 128 * 2047);
}

TEST(ShutdownTest, InFlightRequestsFailWithUnavailable) {
  TestServer server;
  server.BlockSteps();
  v1::GenerateRequest long_request = MakeRepeatedTokenRequest(1);
  long_request.set_n(128);
  long_request.mutable_sampling()->set_seed(1);
  StreamingCall stream(server, long_request);
  server.StepUntil([](const IterationStats& stats) { return stats.num_running_sequences > 0; });
  auto status =
      std::async(std::launch::async, [&] { return ReadAllMessages(*stream.reader).status(); });
  server.Stop();
  EXPECT_ERROR(status.get(), kUnavailable, "the server is shutting down (request_id: ");
}

}  // namespace
}  // namespace caravan
