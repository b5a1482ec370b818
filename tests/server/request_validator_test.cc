#include "server/engine/request_validator.h"

#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "server/chat/chat_renderer.h"
#include "server/engine/vocabulary.h"
#include "server/limits.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

constexpr TokenId kEosToken = 2;
constexpr char kBosText[] = "<|begin_of_text|>";

class RequestValidatorTest : public testing::Test {
 protected:
  RequestValidatorTest() {
    model_.tokenizer = Tokenizer::Load(GetTestDataPath("tokenizers/llama3")).value();
    model_.config = {.vocab_size = model_.tokenizer->vocab_size(), .eos_token_ids = {kEosToken}};
    model_.vocabulary = BuildVocabularyIndex(*model_.tokenizer, model_.config.vocab_size);
  }

  // Adds a prompt of three tokens if `request` has none.
  absl::StatusOr<RequestParams> ValidateFields(GenerationRequest request) const {
    if (request.prompt.empty() && request.prompt_token_ids.empty()) {
      request.prompt_token_ids = {5, 6, 7};
    }
    return ValidateRequest(request, model_);
  }

  SamplingParams ValidateSampling(const GenerationRequest::Sampling& sampling) const {
    return ValidateFields({.sampling = sampling}).value().sampling;
  }

  std::vector<TokenId> EncodeText(const std::string& text) const {
    return model_.tokenizer->Encode(text, /*add_special_tokens=*/false).value();
  }

  LoadedModel model_ = {
      .max_seq_len = 100,
      .scheduler_options = {.max_num_tokens = 16,
                            .cache = {.num_device_blocks = 64, .tokens_per_block = 16}}};
};

TEST_F(RequestValidatorTest, AppliesTheDefaults) {
  const RequestParams params = ValidateFields({}).value();
  EXPECT_THAT(params.prompt, ElementsAre(5, 6, 7));
  EXPECT_EQ(params.max_tokens, 97);
  EXPECT_EQ(params.num_sequences, 1);
  EXPECT_THAT(params.stop_tokens, ElementsAre(kEosToken));
  EXPECT_EQ(params.num_logprobs, kNoLogprobs);
  EXPECT_EQ(params.num_prompt_logprobs, kNoLogprobs);
  EXPECT_EQ(params.priority, 0.5F);
  EXPECT_THAT(params.retention, IsEmpty());
  EXPECT_THAT(params.sampling, FieldsAre(0, 0, 1, 0, testing::_, 1, 0, 0, IsEmpty()));
}

TEST_F(RequestValidatorTest, ModelDefaultsFillOnlyUnsetSamplingFields) {
  GenerationRequest::Sampling sampling = {.top_k = 5};
  ApplySamplingDefaults({.top_k = 20, .top_p = 0.5F, .repetition_penalty = 2.0F}, sampling);
  EXPECT_THAT(ValidateSampling(sampling), FieldsAre(1, 5, 0.5, 0, testing::_, 2, 0, 0, IsEmpty()));
}

TEST_F(RequestValidatorTest, ChatGetsSpecialTokensOnlyOnRequest) {
  model_.chat_renderer = std::make_shared<ChatRenderer>(
      ChatTemplate::Create(*model_.tokenizer, "test", "{{ messages[0].content }}"),
      *model_.tokenizer);
  GenerationRequest request = {.chat = {.messages = {{"user", "Hello"}}}};
  EXPECT_EQ(ValidateRequest(request, model_)->prompt, EncodeText("Hello"));
  request.add_special_tokens = true;
  EXPECT_EQ(ValidateRequest(request, model_)->prompt, EncodeText(std::string(kBosText) + "Hello"));
}

TEST_F(RequestValidatorTest, RequiresExactlyOnePromptField) {
  EXPECT_ERROR(ValidateRequest({}, model_), kInvalidArgument, "exactly one of prompt and");
  EXPECT_ERROR(ValidateFields({.prompt = "a", .prompt_token_ids = {1}}), kInvalidArgument,
               "exactly one of prompt and");
}

TEST_F(RequestValidatorTest, AddsSpecialTokensToATextPromptByDefault) {
  EXPECT_EQ(ValidateFields({.prompt = "Hello"})->prompt,
            EncodeText(std::string(kBosText) + "Hello"));
  EXPECT_EQ(ValidateFields({.prompt = "Hello", .add_special_tokens = false})->prompt,
            EncodeText("Hello"));
}

TEST_F(RequestValidatorTest, RejectsATextPromptWithATokenThatHasNoEmbedding) {
  model_.config.vocab_size = EncodeText(kBosText).front();
  EXPECT_ERROR(ValidateFields({.prompt = kBosText}), kInvalidArgument, "prompt has the token id");
}

TEST_F(RequestValidatorTest, ContextBoundsThePromptAndClampsMaxTokens) {
  EXPECT_EQ(ValidateFields({.prompt_token_ids = std::vector(99, 1), .max_tokens = 50})->max_tokens,
            1);
  EXPECT_ERROR(ValidateFields({.prompt_token_ids = std::vector(100, 1)}), kInvalidArgument,
               "prompt_token_ids has 100 tokens, but the context has a capacity of 100");
}

TEST_F(RequestValidatorTest, KvPoolBoundsThePromptUnlessTheSlidingWindowFitsInIt) {
  KvCacheOptions& cache = model_.scheduler_options.cache;
  cache.num_device_blocks = 4;
  EXPECT_EQ(ValidateFields({})->max_tokens, 61);
  EXPECT_ERROR(ValidateFields({.prompt_token_ids = std::vector(64, 1)}), kInvalidArgument,
               "the KV pool of 4 blocks of 16 has a capacity of 64");
  cache.sliding_window = 16;
  EXPECT_EQ(ValidateFields({})->max_tokens, 97);
}

TEST_F(RequestValidatorTest, CollectsStopTokens) {
  EXPECT_THAT(ValidateFields({.stop_token_ids = {9}})->stop_tokens, ElementsAre(9, kEosToken));
  EXPECT_THAT(ValidateFields({.ignore_eos = true, .stop = {"a"}})->stop_tokens, IsEmpty());
  const RequestParams params = ValidateFields({.ignore_eos = true, .stop = {kBosText}}).value();
  EXPECT_EQ(params.stop_tokens, EncodeText(kBosText));
  EXPECT_THAT(params.stop_strings, ElementsAre(kBosText));
}

TEST_F(RequestValidatorTest, AddsTheComposedFormOfABadWord) {
  EXPECT_THAT(ValidateFields({.bad_words = {"no", "e\u0301"}})->bad_words,
              ElementsAre("no", "e\u0301", "\u00E9"));
}

TEST_F(RequestValidatorTest, AFilterOrASeedMakesTheDefaultTemperatureOne) {
  EXPECT_EQ(ValidateSampling({.top_k = 0}).temperature, 1);
  EXPECT_EQ(ValidateSampling({.top_p = 1}).temperature, 1);
  EXPECT_EQ(ValidateSampling({.min_p = 0}).temperature, 1);
  EXPECT_EQ(ValidateSampling({.seed = 0}).temperature, 1);
  EXPECT_EQ(ValidateSampling({.repetition_penalty = 2}).temperature, 0);
}

TEST_F(RequestValidatorTest, NormalizesEquivalentSamplingParameters) {
  EXPECT_EQ(ValidateSampling({.temperature = 1e-7F}).temperature, 0);
  EXPECT_EQ(ValidateSampling({.temperature = 2, .top_k = 1}).temperature, 0);
  EXPECT_EQ(ValidateSampling({.top_k = -1}).top_k, 0);
  EXPECT_EQ(ValidateSampling({.top_k = model_.config.vocab_size}).top_k, 0);
}

TEST_F(RequestValidatorTest, GeneratesASeedOnlyIfNoneIsGiven) {
  EXPECT_EQ(ValidateSampling({.seed = 0}).seed, 0);
  EXPECT_NE(ValidateSampling({}).seed, ValidateSampling({}).seed);
}

TEST_F(RequestValidatorTest, ClampsRetentionRangesToThePromptAndAppendsTheDecodeRange) {
  const GenerationRequest::Retention retention = {
      .ranges = {{.token_end = 1, .priority = 90}, {.token_start = 1, .duration_ms = 5}},
      .decode_priority = 0};
  EXPECT_THAT(
      ValidateFields({.retention = retention})->retention,
      ElementsAre(FieldsAre(0, 1, 90, absl::InfiniteDuration()),
                  FieldsAre(1, 3, kDefaultBlockPriority, absl::Milliseconds(5)),
                  FieldsAre(3, std::numeric_limits<int>::max(), 0, absl::InfiniteDuration())));
}

TEST_F(RequestValidatorTest, AcceptsValuesAtTheirLimits) {
  EXPECT_OK(
      ValidateFields({.max_tokens = 1,
                      .min_tokens = 1,
                      .n = kMaxSequencesPerRequest,
                      .stop = std::vector(kMaxStopStrings, std::string(kMaxStringBytes, 'a')),
                      .stop_token_ids = std::vector(kMaxListSize, model_.config.vocab_size - 1),
                      .logprobs = kMaxTopLogprobs,
                      .prompt_logprobs = 0,
                      .cache_salt = std::string(kMaxStringBytes, 'a'),
                      .priority = 1,
                      .sampling = {.min_p = 1,
                                   .repetition_penalty = 100,
                                   .presence_penalty = -2,
                                   .frequency_penalty = 2,
                                   .logit_bias = {{0, -100}}}}));
}

TEST_F(RequestValidatorTest, RejectsOutOfRangeValues) {
  const std::vector<std::pair<GenerationRequest, std::string>> cases = {
      {{.prompt = "\xFF"}, "prompt: "},
      {{.prompt_token_ids = {-1}}, "prompt_token_ids has the token id -1"},
      {{.max_tokens = 0}, "max_tokens is 0, but must be 1 or more"},
      {{.min_tokens = 98}, "min_tokens is 98, but must be from 0 to 97"},
      {{.n = 0}, "n is 0, but must be from 1 to 128"},
      {{.stop = {"a", ""}}, "stop[1] is empty"},
      {{.stop_token_ids = {model_.config.vocab_size}}, "stop_token_ids has the token id"},
      {{.logprobs = -1}, "logprobs is -1, but must be from 0 to 20"},
      {{.prompt_logprobs = 21}, "prompt_logprobs is 21"},
      {{.priority = NAN}, "priority is nan"},
      {{.sampling = {.temperature = INFINITY}}, "sampling.temperature is inf"},
      {{.sampling = {.top_p = NAN}}, "sampling.top_p is nan"},
      {{.sampling = {.presence_penalty = NAN}}, "sampling.presence_penalty is nan"},
      {{.sampling = {.logit_bias = {{1, NAN}}}}, "sampling.logit_bias[1] is nan"},
      {{.retention = {.ranges = {{.token_start = -1}}}}, "retention.ranges[0].token_start is -1"},
      {{.retention = {.ranges = {{.token_end = 2}, {.token_start = 1}}}},
       "retention.ranges[1] overlaps retention.ranges[0]"},
      {{.retention = {.decode_priority = 101}}, "retention.decode_priority is 101"}};
  for (const auto& [request, message] : cases) {
    EXPECT_ERROR(ValidateFields(request), kInvalidArgument, message);
  }
}

TEST_F(RequestValidatorTest, RejectsOversizedFields) {
  const std::vector<std::pair<GenerationRequest, std::string>> cases = {
      {{.prompt = std::string(kMaxTextBytes + 1, 'a')}, "prompt has 2097153 bytes"},
      {{.stop = std::vector<std::string>(65, "a")}, "stop has 65 entries, but the limit is 64"},
      {{.stop_token_ids = std::vector(1025, 1)}, "stop_token_ids has 1025 entries"},
      {{.bad_words = std::vector<std::string>(1025, "a")}, "bad_words has 1025 entries"},
      {{.bad_words = {std::string(1025, 'a')}}, "bad_words[0] has 1025 bytes"},
      {{.cache_salt = std::string(1025, 'a')}, "cache_salt has 1025 bytes"},
      {{.sampling = {.logit_bias = std::vector<std::pair<TokenId, float>>(1025)}},
       "sampling.logit_bias has 1025 entries"},
      {{.retention = {.ranges = std::vector<GenerationRequest::Retention::Range>(65)}},
       "retention.ranges has 65 entries"}};
  for (const auto& [request, message] : cases) {
    EXPECT_ERROR(ValidateFields(request), kInvalidArgument, message);
  }
}

TEST_F(RequestValidatorTest, TokenizeAndDetokenizeEnforceTheirLimits) {
  EXPECT_EQ(ValidateAndDetokenize(EncodeText("Hello"), false, model_).value(), "Hello");
  EXPECT_ERROR(ValidateAndTokenize(std::string(kMaxTextBytes + 1, 'a'), false, model_),
               kInvalidArgument, "text has 2097153 bytes");
  EXPECT_ERROR(ValidateAndDetokenize(std::vector(kMaxDetokenizedTokens + 1, 1), false, model_),
               kInvalidArgument, "token_ids has 524289 entries");
  EXPECT_ERROR(ValidateAndDetokenize(std::vector{model_.config.vocab_size}, false, model_),
               kInvalidArgument, "token_ids has the token id");
}

TEST_F(RequestValidatorTest, ReservesMemoryBeforeEachLargeAllocation) {
  const MemoryReserver reserve_memory = [](int64_t num_bytes) {
    return num_bytes > (1 << 20) ? absl::ResourceExhaustedError("over the limit")
                                 : absl::OkStatus();
  };
  const std::string long_text(100'000, 'a');
  const std::vector<std::string> bad_words(100, std::string(1000, 'a'));
  EXPECT_OK(ValidateRequest({.prompt = "a", .bad_words = {"b"}}, model_, reserve_memory));
  for (const absl::Status& status :
       {ValidateRequest({.prompt = long_text}, model_, reserve_memory).status(),
        ValidateRequest({.prompt = "a", .bad_words = bad_words}, model_, reserve_memory).status(),
        ValidateAndTokenize(long_text, false, model_, reserve_memory).status(),
        ValidateAndDetokenize(std::vector(100'000, 1), false, model_, reserve_memory).status()}) {
    EXPECT_ERROR(status, kResourceExhausted, "over the limit");
  }
}

}  // namespace
}  // namespace caravan
