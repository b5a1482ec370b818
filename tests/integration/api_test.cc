#include <chrono>
#include <future>
#include <set>

#include "base/status.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "tests/integration/test_server.h"

namespace caravan {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr char kReplacementCharacter[] = "\xEF\xBF\xBD";

class ApiTest : public testing::Test {
 protected:
  v1::GenerateResponse Generate(const std::string& request) {
    return server_.Generate(ParseTextRequest(request)).value();
  }

  v1::Output GenerateOutput(const std::string& request) { return Generate(request).outputs(0); }

  // Streams about one token per message, and expects the merged stream to equal the unary response.
  v1::GenerateResponse GenerateStepByStep(const std::string& request) {
    const v1::GenerateResponse unary_response = Generate(request);
    server_.BlockSteps();
    auto stream = std::async(std::launch::async,
                             [&] { return server_.GenerateStream(ParseTextRequest(request)); });
    server_.StepUntil([&](const IterationStats&) {
      return stream.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    server_.UnblockSteps();
    EXPECT_EQ(FormatDeterministicFields(MergeResponses(stream.get().value())),
              FormatDeterministicFields(unary_response));
    return unary_response;
  }

  v1::GetModelInfoResponse GetModelInfo() {
    grpc::ClientContext context;
    v1::GetModelInfoResponse info;
    EXPECT_TRUE(server_.stub().GetModelInfo(&context, {}, &info).ok());
    return info;
  }

  // Returns sampling parameters that add the maximum logit bias to the EOS token.
  std::string MakeEosBias() {
    return absl::StrFormat(" sampling { logit_bias { key: %d value: 100 } }",
                           GetModelInfo().eos_token_ids(0));
  }

  static EngineOptions MakeSpeculativeOptions() {
    EngineOptions options = MakeTinyOptions();
    options.enable_speculation = true;
    return options;
  }

  TestServer server_{MakeSpeculativeOptions()};
};

// Returns sampling parameters that select among `bytes` with about equal probability.
std::string MakeByteBias(const std::string& bytes) {
  std::string sampling = " sampling { temperature: 5 seed: 1";
  for (const unsigned char byte : bytes) {
    absl::StrAppendFormat(&sampling, " logit_bias { key: %d value: 100 }", byte);
  }
  return sampling + " }";
}

TEST_F(ApiTest, ZeroMaxTokensOnlyScoresThePrompt) {
  const std::string fields = "prompt_token_ids: [5, 6, 7] prompt_logprobs: 1 n: 2 max_tokens: ";
  const v1::GenerateResponse response = GenerateStepByStep(fields + "0");
  ASSERT_EQ(response.prompt_logprobs_size(), 2);
  EXPECT_EQ(response.prompt_logprobs(1).logprob(),
            Generate(fields + "1").prompt_logprobs(1).logprob());
  EXPECT_EQ(response.usage().output_tokens(), 0);
  ASSERT_EQ(response.outputs_size(), 2);
  EXPECT_EQ(response.outputs(1).ShortDebugString(), "index: 1 finish_reason: FINISH_REASON_LENGTH");
}

TEST_F(ApiTest, ResponseHasThePromptTokenIdsOnRequest) {
  const std::string fields = "prompt: 'ab' add_special_tokens: false max_tokens: 3";
  EXPECT_EQ(Generate(fields).prompt_token_ids_size(), 0);
  EXPECT_THAT(Generate(fields + " include_prompt_token_ids: true").prompt_token_ids(),
              testing::ElementsAre(353));  // The tokenizer merges the two bytes.
}

TEST_F(ApiTest, LogprobsHaveTextAndBytesOnRequest) {
  const std::string fields =
      "prompt_token_ids: [5, 195] prompt_logprobs: 0 logprobs: 1 "
      "max_tokens: 1 sampling { logit_bias { key: 97 value: 100 } }";
  EXPECT_EQ(Generate(fields).prompt_logprobs(0).bytes(), "");
  const v1::GenerateResponse response = Generate(fields + " include_logprob_text: true");
  EXPECT_EQ(response.prompt_logprobs(0).bytes(), "\xC3");
  EXPECT_EQ(response.prompt_logprobs(0).text(), kReplacementCharacter);
  EXPECT_EQ(response.outputs(0).logprobs(0).text(), "a");
  EXPECT_NE(response.outputs(0).logprobs(0).top(0).bytes(), "");
}

LABELED_TEST_F(ApiTest, MergedStreamEqualsTheUnaryResponse, kEmulatedLabel, kEmulatedTwoShardsLabel,
               kSmokeLabel) {
  const v1::GenerateResponse response = GenerateStepByStep(R"(
      prompt_token_ids: [5, 6, 7] max_tokens: 20 n: 3 ignore_eos: true
      logprobs: 2 prompt_logprobs: 1 sampling { seed: 7 })");
  EXPECT_EQ(response.usage().prompt_tokens(), 3);
  EXPECT_EQ(response.usage().output_tokens(), 60);
  ASSERT_EQ(response.prompt_logprobs_size(), 2);
  EXPECT_EQ(response.prompt_logprobs(1).token_id(), 7);
  EXPECT_EQ(response.prompt_logprobs(1).top_size(), 1);
  std::set<std::string> texts;
  for (const v1::Output& output : response.outputs()) {
    EXPECT_EQ(output.index(), texts.size());
    EXPECT_EQ(output.finish_reason(), v1::FINISH_REASON_LENGTH);
    ASSERT_EQ(output.logprobs_size(), 20);
    EXPECT_EQ(output.logprobs(4).token_id(), output.token_ids(4));
    EXPECT_EQ(output.logprobs(4).top_size(), 2);
    texts.insert(output.text());
  }
  EXPECT_EQ(texts.size(), 3);
  EXPECT_GT(response.timing().first_token_seconds(), response.timing().queue_seconds());
  EXPECT_GT(response.timing().total_seconds(), response.timing().first_token_seconds());
}

TEST_F(ApiTest, MultiByteCharacterIsNotSplitAcrossMessages) {
  // Protobuf would fail to parse a message whose text was not valid UTF-8.
  const v1::GenerateResponse response =
      GenerateStepByStep("prompt: 'a' max_tokens: 200" + MakeByteBias("é€"));
  EXPECT_THAT(response.outputs(0).text(), AllOf(HasSubstr("é"), HasSubstr(kReplacementCharacter)));
}

TEST_F(ApiTest, InvalidUtf8BecomesAReplacementCharacter) {
  EXPECT_EQ(
      GenerateStepByStep("prompt: 'a' max_tokens: 2" + MakeByteBias("\x80")).outputs(0).text(),
      absl::StrCat(kReplacementCharacter, kReplacementCharacter));
}

TEST_F(ApiTest, MultiTokenStopStringIsNeverStreamed) {
  const std::string request = "prompt: 'a' max_tokens: 300" + MakeByteBias("xyz");
  const std::string text = GenerateOutput(request).text();
  const std::string stop = text.substr(40, 6);
  const v1::Output stopped_output =
      GenerateStepByStep(request + " stop: '" + stop + "'").outputs(0);
  EXPECT_EQ(stopped_output.text(), text.substr(0, text.find(stop)));
  EXPECT_EQ(stopped_output.token_ids_size(), text.find(stop) + stop.size());
  EXPECT_EQ(stopped_output.finish_reason(), v1::FINISH_REASON_STOP);
}

TEST_F(ApiTest, BufferedStopStringPrefixIsFlushedAtTheEnd) {
  EXPECT_EQ(GenerateOutput("prompt: 'a' max_tokens: 3 stop: 'xxxx'" + MakeByteBias("x")).text(),
            "xxx");
}

LABELED_TEST_F(ApiTest, EosStopsExceptWithIgnoreEosOrMinTokens, kEmulatedLabel) {
  const std::string request = "prompt: 'a' max_tokens: 9" + MakeEosBias();
  const v1::Output stopped_output = GenerateOutput(request);
  EXPECT_THAT(stopped_output.token_ids(), ElementsAre(GetModelInfo().eos_token_ids(0)));
  EXPECT_EQ(stopped_output.text(), "");
  EXPECT_EQ(stopped_output.finish_reason(), v1::FINISH_REASON_STOP);
  EXPECT_EQ(GenerateOutput(request + " ignore_eos: true").token_ids_size(), 9);
  EXPECT_EQ(GenerateOutput(request + " min_tokens: 4").token_ids_size(), 5);
}

LABELED_TEST_F(ApiTest, StopTokenEndsTheOutputAndIsOmittedFromItsText, kEmulatedLabel) {
  const v1::Output output = GenerateOutput("prompt: 'a' stop_token_ids: 120" + MakeByteBias("x"));
  EXPECT_THAT(output.token_ids(), ElementsAre('x'));
  EXPECT_EQ(output.text(), "");
}

TEST_F(ApiTest, StopStringMatchesASpecialToken) {
  grpc::ClientContext context;
  v1::DetokenizeRequest request;
  request.add_token_ids(GetModelInfo().eos_token_ids(0));
  v1::DetokenizeResponse eos_text;
  ASSERT_TRUE(server_.stub().Detokenize(&context, request, &eos_text).ok());
  EXPECT_EQ(
      GenerateOutput("prompt: 'a' ignore_eos: true stop: '" + eos_text.text() + "'" + MakeEosBias())
          .token_ids_size(),
      1);
}

LABELED_TEST_F(ApiTest, BadWordsAreNeverGenerated, kEmulatedLabel) {
  const std::string request = "prompt: 'a' max_tokens: 200" + MakeByteBias("\1\2\3\4");
  EXPECT_THAT(GenerateOutput(request).text(), AllOf(HasSubstr("\1\2"), HasSubstr("\3")));
  EXPECT_THAT(GenerateOutput(request + R"( bad_words: ['\1\2', '\3'])").text(),
              AllOf(HasSubstr("\4\2"), Not(HasSubstr("\1\2")), Not(HasSubstr("\3"))));
}

TEST_F(ApiTest, SamplingIsReproducibleOnlyWithASeed) {
  const auto generate_text = [&](const std::string& sampling) {
    return GenerateOutput("prompt: 'a' max_tokens: 40 ignore_eos: true sampling {" + sampling + "}")
        .text();
  };
  EXPECT_EQ(generate_text("seed: 0"), generate_text("seed: 0 temperature: 1"));
  EXPECT_NE(generate_text("seed: 0"), generate_text("seed: 1"));
  EXPECT_NE(generate_text("temperature: 1"), generate_text("temperature: 1"));
  for (const char* greedy_sampling : {"temperature: 0", "top_k: 1", "top_p: 1e-6", "min_p: 1"}) {
    EXPECT_EQ(generate_text(greedy_sampling), generate_text("")) << greedy_sampling;
  }
}

TEST_F(ApiTest, PenaltiesIncreaseTheDistinctTokenCount) {
  const auto count_distinct_tokens = [&](const std::string& sampling) {
    const v1::Output output =
        GenerateOutput("prompt: 'a' max_tokens: 150 ignore_eos: true sampling {" + sampling + "}");
    return std::set<int>(output.token_ids().begin(), output.token_ids().end()).size();
  };
  for (const char* penalty :
       {"repetition_penalty: 3", "presence_penalty: 2", "frequency_penalty: 2"}) {
    EXPECT_GT(count_distinct_tokens(penalty), count_distinct_tokens("")) << penalty;
  }
}

LABELED_TEST_F(ApiTest, PrefixCacheHitRequiresTheSameSalt, kEmulatedLabel,
               kEmulatedTwoShardsLabel) {
  const std::string request = "max_tokens: 1 prompt: '" + std::string(40, '\1') + "'";
  EXPECT_EQ(Generate(request).usage().cached_tokens(), 0);
  EXPECT_EQ(Generate(request).usage().cached_tokens(), 39);
  EXPECT_EQ(Generate(request + " cache_salt: 'b'").usage().cached_tokens(), 0);
}

TEST_F(ApiTest, InvalidRequestErrorNamesTheFieldAndLimit) {
  const std::string long_text = "'" + std::string(1025, 'a') + "'";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"prompt_token_ids: 1", "exactly one of prompt and prompt_token_ids"},
      {"max_tokens: 0", "max_tokens is 0, but must be 1 or more"},
      {"max_tokens: 3 min_tokens: 4", "min_tokens is 4, but must be from 0 to 3"},
      {"n: 129", "n is 129, but must be from 1 to 128"},
      {"stop: ['a', '']", "stop[1] is empty"},
      {"stop: " + long_text, "stop[0] has 1025 bytes, but the limit is 1024"},
      {"bad_words: ''", "bad_words[0] is empty"},
      {"stop_token_ids: -1", "stop_token_ids has the token id -1, but the model's ids are 0 to"},
      {"logprobs: 21", "logprobs is 21, but must be from 0 to 20"},
      {"prompt_logprobs: -1", "prompt_logprobs is -1"},
      {"cache_salt: " + long_text, "cache_salt has 1025 bytes"},
      {"priority: 1.5", "priority is 1.5, but must be from 0 to 1"},
      {"retention { ranges { priority: 101 } }", "retention.ranges[0].priority is 101"},
      {"retention { ranges { token_start: 5 token_end: 4 } }",
       "token_end is 4, but must be 5 or more"},
      {"retention { ranges {} ranges { token_end: 9 } }", "ranges[1] overlaps retention.ranges[0]"},
      {"retention { decode_duration_ms: -1 }", "retention.decode_duration_ms is -1"},
      {"sampling { temperature: -1 }", "sampling.temperature is -1, but must be 0 or more"},
      {"sampling { temperature: nan }", "sampling.temperature is nan"},
      {"sampling { temperature: inf }", "sampling.temperature is inf"},
      {"sampling { top_k: -2 }", "sampling.top_k is -2"},
      {"sampling { top_p: 0 }", "sampling.top_p is 0, but must be above 0 and at most 1"},
      {"sampling { min_p: 1.5 }", "sampling.min_p is 1.5"},
      {"sampling { repetition_penalty: 0 }", "sampling.repetition_penalty is 0"},
      {"sampling { presence_penalty: 3 }", "sampling.presence_penalty is 3"},
      {"sampling { frequency_penalty: -3 }", "sampling.frequency_penalty is -3"},
      {"sampling { logit_bias { key: 9999 value: 1 } }", "logit_bias has the token id 9999"},
      {"sampling { logit_bias { key: 1 value: 101 } }", "sampling.logit_bias[1] is 101"}};
  for (const auto& [fields, expected_error] : cases) {
    const v1::GenerateRequest request = ParseTextRequest("prompt: 'a' " + fields);
    EXPECT_TRUE(absl::IsInvalidArgument(server_.Generate(request).status())) << fields;
    EXPECT_ERROR(server_.GenerateStream(request), kInvalidArgument, expected_error);
  }
  EXPECT_ERROR(server_.Generate({}), kInvalidArgument,
               "exactly one of prompt and prompt_token_ids");
  EXPECT_ERROR(server_.Generate(ParseTextRequest("prompt_token_ids: 9999")), kInvalidArgument,
               "prompt_token_ids has");
  EXPECT_EQ(server_.GetLatestStats().totals.num_steps, 0);
}

TEST_F(ApiTest, TokenizeAndDetokenizeRoundTrip) {
  v1::TokenizeRequest tokenize_request;
  tokenize_request.set_text("Grüße, caravan!\n");
  v1::TokenizeResponse tokenize_response;
  grpc::ClientContext tokenize_context;
  ASSERT_TRUE(
      server_.stub().Tokenize(&tokenize_context, tokenize_request, &tokenize_response).ok());

  v1::DetokenizeRequest request;
  *request.mutable_token_ids() = tokenize_response.token_ids();
  v1::DetokenizeResponse detokenize_response;
  grpc::ClientContext detokenize_context;
  ASSERT_TRUE(server_.stub().Detokenize(&detokenize_context, request, &detokenize_response).ok());
  EXPECT_EQ(detokenize_response.text(), tokenize_request.text());

  request.add_token_ids(-4);
  grpc::ClientContext invalid_context;
  EXPECT_ERROR(
      FromGrpcStatus(server_.stub().Detokenize(&invalid_context, request, &detokenize_response)),
      kInvalidArgument, "token id -4");
}

TEST_F(ApiTest, HealthCheckReportsServing) {
  const auto stub = grpc::health::v1::Health::NewStub(server_.channel());
  for (const char* name : {"", "caravan.v1.Inference"}) {
    grpc::health::v1::HealthCheckRequest request;
    request.set_service(name);
    grpc::health::v1::HealthCheckResponse response;
    grpc::ClientContext context;
    ASSERT_OK(FromGrpcStatus(stub->Check(&context, request, &response)));
    EXPECT_EQ(response.status(), grpc::health::v1::HealthCheckResponse::SERVING);
  }
}

TEST_F(ApiTest, SecondServerCannotBindTheSamePort) {
  EXPECT_ERROR(Server::Start(LoadModel(MakeTinyOptions()).value(), {.listen = server_.addresses()}),
               kUnavailable, "cannot listen on 127.0.0.1:");
}

TEST_F(ApiTest, UnreadStreamNeitherBlocksTheEngineNorLosesTokens) {
  // Megabytes of log-probabilities: far more than the flow-control window.
  const v1::GenerateRequest request =
      ParseTextRequest("prompt: 'a' max_tokens: 400 n: 64 logprobs: 20 ignore_eos: true");
  grpc::ClientContext context;
  const auto reader = server_.stub().GenerateStream(&context, request);
  server_.StepUntil([](const IterationStats& stats) {
    return stats.totals.num_steps > 0 &&
           stats.num_running_sequences + stats.num_waiting_sequences == 0;
  });
  int num_tokens = 0;
  for (v1::GenerateResponse message; reader->Read(&message);) {
    EXPECT_LT(message.ByteSizeLong(), 2 << 20);
    for (const v1::Output& output : message.outputs()) num_tokens += output.token_ids_size();
  }
  EXPECT_TRUE(reader->Finish().ok());
  EXPECT_EQ(num_tokens, 400 * 64);
}

}  // namespace
}  // namespace caravan
