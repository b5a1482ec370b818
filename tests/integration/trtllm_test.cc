#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/sha256.h"
#include "base/status.h"
#include "google/protobuf/text_format.h"
#include "server/api/trtllm/events.h"
#include "server/api/trtllm/response.h"
#include "server/api/trtllm/tokenizer_zip.h"
#include "tests/integration/test_server.h"
#include "trtllm/service.grpc.pb.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;
using Messages = std::vector<trtllm::GenerateResponse>;

// Two full blocks and two more tokens, in Protobuf's text format.
const std::string kPrompt =
    "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, "
    "26, 27, 28, 29, 30, 31, 32, 33, 34]";

trtllm::GenerateRequest MakeTrtllmRequest(const std::string& fields) {
  trtllm::GenerateRequest request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(
      "request_id: 'r' tokenized { input_token_ids: " + kPrompt + " } " + fields, &request));
  return request;
}

class TrtllmTest : public testing::Test {
 protected:
  absl::StatusOr<Messages> Generate(const trtllm::GenerateRequest& request) {
    grpc::ClientContext context;
    return ReadAllMessages(*stub_->Generate(&context, request));
  }

  trtllm::GenerateComplete GenerateToCompletion(const std::string& fields) {
    return Generate(MakeTrtllmRequest(fields)).value().back().complete();
  }

  bool AbortRequest(const std::string& request_id) {
    grpc::ClientContext context;
    trtllm::AbortRequest request;
    request.set_request_id(request_id);
    trtllm::AbortResponse response;
    EXPECT_OK(FromGrpcStatus(stub_->Abort(&context, request, &response)));
    return response.success();
  }

  std::unique_ptr<grpc::ClientReader<trtllm::KvEventBatch>> SubscribeToKvEvents(
      grpc::ClientContext& context, uint64_t after_sequence_number) {
    trtllm::SubscribeKvEventsRequest request;
    request.set_start_sequence_number(after_sequence_number);
    request.set_load_records_before_first_batch(true);
    return stub_->SubscribeKvEvents(&context, request);
  }

  TestServer server_;
  std::unique_ptr<trtllm::TrtllmService::Stub> stub_ =
      trtllm::TrtllmService::NewStub(CreateTestChannel(server_.addresses().control));
};

TEST_F(TrtllmTest, EveryParameterGeneratesTheSameTokensAsTheInferenceApi) {
  const std::vector<std::pair<std::string, std::string>> equivalent_fields = {
      {"", ""},
      {"sampling_config { seed: 7 temperature: 3 }", "sampling { seed: 7 temperature: 3 }"},
      {"sampling_config { seed: 7 top_k: 2 }", "sampling { seed: 7 top_k: 2 }"},
      {"sampling_config { seed: 7 top_p: 0.1 }", "sampling { seed: 7 top_p: 0.1 }"},
      {"sampling_config { seed: 7 min_p: 0.8 }", "sampling { seed: 7 min_p: 0.8 }"},
      {"sampling_config { repetition_penalty: 0.1 }", "sampling { repetition_penalty: 0.1 }"},
      {"sampling_config { presence_penalty: -2 }", "sampling { presence_penalty: -2 }"},
      {"sampling_config { frequency_penalty: -2 }", "sampling { frequency_penalty: -2 }"},
      {"stop: ['a', 'b', 'c', 'A', 'B', '!']", "stop: ['a', 'b', 'c', 'A', 'B', '!']"}};
  for (const auto& [trtllm_fields, inference_fields] : equivalent_fields) {
    const std::string common_fields = "max_tokens: 60 ignore_eos: true ";
    const v1::GenerateResponse expected =
        server_
            .Generate(ParseTextRequest(
                absl::StrCat(common_fields, inference_fields, " prompt_token_ids: ", kPrompt)))
            .value();
    EXPECT_THAT(GenerateToCompletion(common_fields + trtllm_fields).output_token_ids(),
                ElementsAreArray(expected.outputs(0).token_ids()))
        << trtllm_fields;
  }
}

TEST_F(TrtllmTest, MergedChunksEqualTheCompleteMessageOfEachSequence) {
  const Messages messages = Generate(MakeTrtllmRequest(R"(
      max_tokens: 9 streaming: true ignore_eos: true output_config { logprobs: 2 }
      sampling_config { num_return_sequences: 3 beam_width: 1 seed: 1 })"))
                                .value();
  std::map<int, trtllm::GenerateStreamChunk> merged_chunks;
  int num_completed_sequences = 0;
  for (const trtllm::GenerateResponse& message : messages) {
    EXPECT_EQ(message.request_id(), "r");
    if (message.has_chunk()) {
      merged_chunks[message.chunk().sequence_index()].MergeFrom(message.chunk());
      continue;
    }
    ++num_completed_sequences;
    const trtllm::GenerateComplete& complete = message.complete();
    const trtllm::GenerateStreamChunk& chunks = merged_chunks.at(complete.sequence_index());
    EXPECT_THAT(chunks.token_ids(), ElementsAreArray(complete.output_token_ids()));
    EXPECT_EQ(chunks.completion_tokens(), 9);
    EXPECT_EQ(complete.completion_tokens(), 9);
    EXPECT_EQ(complete.prompt_tokens(), 34);
    EXPECT_EQ(complete.finish_reason(), "length");
    ASSERT_THAT(chunks.logprobs(), SizeIs(9));
    EXPECT_EQ(chunks.logprobs(8).DebugString(), complete.logprobs(8).DebugString());
    EXPECT_THAT(complete.logprobs(8).top_logprobs(), SizeIs(2));
  }
  EXPECT_EQ(num_completed_sequences, 3);
  EXPECT_THAT(merged_chunks, SizeIs(3));
}

TEST_F(TrtllmTest, NonStreamingRequestGetsNoChunks) {
  EXPECT_THAT(Generate(MakeTrtllmRequest("max_tokens: 5")).value(), SizeIs(1));
}

TEST_F(TrtllmTest, StopTokenIsReportedAndOmittedUnlessRequested) {
  const uint32_t first_token = GenerateToCompletion("max_tokens: 1").output_token_ids(0);
  const std::string stop_fields = absl::StrCat("max_tokens: 5 stop_token_ids: ", first_token);
  const trtllm::GenerateComplete stopped_output = GenerateToCompletion(stop_fields);
  EXPECT_EQ(stopped_output.finish_reason(), "stop");
  EXPECT_EQ(stopped_output.matched_token_id(), first_token);
  EXPECT_EQ(stopped_output.completion_tokens(), 1);
  EXPECT_THAT(stopped_output.output_token_ids(), IsEmpty());
  EXPECT_THAT(
      GenerateToCompletion(stop_fields + " include_stop_token_in_output: true").output_token_ids(),
      ElementsAre(first_token));
  EXPECT_GE(GenerateToCompletion(stop_fields + " sampling_config { min_tokens: 3 }")
                .output_token_ids_size(),
            3);
}

TEST_F(TrtllmTest, FirstPromptLogprobHasOnlyItsTokenId) {
  const trtllm::GenerateComplete complete =
      GenerateToCompletion("max_tokens: 1 output_config { prompt_logprobs: 1 }");
  ASSERT_THAT(complete.prompt_logprobs(), SizeIs(34));
  EXPECT_EQ(complete.prompt_logprobs(0).DebugString(), "token_id: 1\n");
  EXPECT_EQ(complete.prompt_logprobs(1).token_id(), 2);
  EXPECT_LT(complete.prompt_logprobs(1).logprob(), 0);
}

TEST_F(TrtllmTest, OnlyEqualSaltsShareAPrefix) {
  EXPECT_EQ(GenerateToCompletion("max_tokens: 1").cached_tokens(), 0);
  EXPECT_EQ(GenerateToCompletion("max_tokens: 1 cache_salt_id: 0").cached_tokens(), 0);
  EXPECT_GE(GenerateToCompletion("max_tokens: 1 cache_salt_id: 0").cached_tokens(), 32);
}

TEST_F(TrtllmTest, MaxTokensIsClampedToTheContext) {
  trtllm::GenerateRequest request = MakeTrtllmRequest("max_tokens: 4294967295 ignore_eos: true");
  request.mutable_tokenized()->mutable_input_token_ids()->Resize(2045, 1);
  EXPECT_EQ(Generate(request).value().back().complete().completion_tokens(), 3);
}

TEST_F(TrtllmTest, GuidedDecodingEqualsTheNativeConstraint) {
  const auto expect_equal_tokens = [&](const std::string& guide, const std::string& constraint) {
    const v1::GenerateResponse native_response =
        server_
            .Generate(ParseTextRequest("prompt_token_ids: " + kPrompt +
                                       " max_tokens: 6 constraint { " + constraint + " }"))
            .value();
    EXPECT_THAT(GenerateToCompletion("max_tokens: 6 include_stop_token_in_output: true "
                                     "guided_decoding { guide_type: GUIDE_TYPE_" +
                                     guide + " }")
                    .output_token_ids(),
                ElementsAreArray(native_response.outputs(0).token_ids()));
  };
  expect_equal_tokens("JSON", "json_object: true");
  expect_equal_tokens(R"(JSON_SCHEMA guide: '{"const": 7}')", R"(json_schema: '{"const": 7}')");
  expect_equal_tokens("REGEX guide: '[0-9]+'", "regex: '[0-9]+'");
  expect_equal_tokens("EBNF_GRAMMAR guide: 'root ::= [a-c]'", "grammar: 'root ::= [a-c]'");
  EXPECT_ERROR(Generate(MakeTrtllmRequest("max_tokens: 1 guided_decoding { guide: 'a' }")),
               kInvalidArgument, "guided_decoding.guide");
}

TEST_F(TrtllmTest, UnsupportedFieldErrorNamesTheField) {
  const auto expect_unsupported = [&](const trtllm::GenerateRequest& request, const char* name) {
    EXPECT_ERROR(Generate(request), kUnimplemented, name);
  };
  expect_unsupported(MakeTrtllmRequest(R"(lora_config { weights: "x" })"), "LoraConfig.weights");
  expect_unsupported(
      MakeTrtllmRequest("max_tokens: 1 guided_decoding { guide_type: GUIDE_TYPE_STRUCTURAL_TAG }"),
      "STRUCTURAL_TAG");
  expect_unsupported(MakeTrtllmRequest("embedding_bias: 0"), "embedding_bias");
  expect_unsupported(MakeTrtllmRequest("sampling_config { length_penalty: 0 }"), "length_penalty");
  expect_unsupported(MakeTrtllmRequest("sampling_config { beam_width: 2 }"), "beam_width of 2");
  expect_unsupported(MakeTrtllmRequest("output_config { return_context_logits: true }"),
                     "context_logits");

  trtllm::GenerateRequest unknown_field_request = MakeTrtllmRequest("max_tokens: 1");
  ASSERT_TRUE(unknown_field_request.mutable_sampling_config()->MergeFromString(
      "\x98\x06\x01"));  // Field 99 is 1.
  expect_unsupported(unknown_field_request, "field 99 of trtllm.SamplingConfig");
}

TEST_F(TrtllmTest, OutOfRangeValuesAreInvalidArguments) {
  EXPECT_ERROR(Generate({}), kInvalidArgument, "input_token_ids is empty");
  EXPECT_ERROR(Generate(MakeTrtllmRequest("")), kInvalidArgument, "max_tokens is 0");
  EXPECT_ERROR(Generate(MakeTrtllmRequest("max_tokens: 1 bad: ''")), kInvalidArgument,
               "bad_words[0] is empty");
  EXPECT_ERROR(Generate(MakeTrtllmRequest("max_tokens: 1 stop_token_ids: 4294967295")),
               kInvalidArgument, "0 to 502");
  EXPECT_ERROR(Generate(MakeTrtllmRequest(
                   "max_tokens: 1 sampling_config { num_return_sequences: 4294967295 }")),
               kInvalidArgument, "from 1 to 128");
}

TEST_F(TrtllmTest, AbortCancelsOnlyTheMatchingRequestId) {
  server_.BlockSteps();
  grpc::ClientContext context;
  const auto reader = stub_->Generate(
      &context, MakeTrtllmRequest("max_tokens: 2000 ignore_eos: true streaming: true"));
  server_.StepUntil(
      [](const IterationStats& stats) { return stats.totals.num_generated_tokens > 0; });
  reader->WaitForInitialMetadata();
  EXPECT_FALSE(AbortRequest("another"));
  EXPECT_TRUE(AbortRequest("r"));
  server_.StepUntil([](const IterationStats& stats) { return stats.num_active_requests == 0; });
  EXPECT_TRUE(absl::IsCancelled(ReadAllMessages(*reader).status()));
  while (AbortRequest("r")) {  // Until the server has destroyed the call.
  }
}

TEST_F(TrtllmTest, SubscriberGetsASnapshotThenNewBlocksAndCanResume) {
  grpc::ClientContext context;
  const auto reader = SubscribeToKvEvents(context, 0);
  trtllm::KvEventBatch snapshot;
  ASSERT_TRUE(reader->Read(&snapshot));
  ASSERT_THAT(snapshot.events(), SizeIs(1));
  EXPECT_TRUE(snapshot.events(0).has_cleared());

  grpc::ClientContext resumed_context;
  const auto resumed_reader = SubscribeToKvEvents(resumed_context, snapshot.sequence_number());
  resumed_reader->WaitForInitialMetadata();  // Returns even though no batch is pending.

  GenerateToCompletion("max_tokens: 1");
  for (auto* const stream : {reader.get(), resumed_reader.get()}) {
    trtllm::KvEventBatch batch;
    ASSERT_TRUE(stream->Read(&batch));
    EXPECT_EQ(batch.sequence_number(), snapshot.sequence_number() + 1);
    const trtllm::KvBlocksStored& stored = batch.events().at(0).stored();
    EXPECT_FALSE(stored.has_parent_block_hash());
    ASSERT_THAT(stored.blocks(), SizeIs(2));
    EXPECT_EQ(stored.blocks(1).block_size(), 16);
    EXPECT_EQ(stored.blocks(1).token_ids(0), 17);
  }
  server_.Stop();
  EXPECT_TRUE(absl::IsUnavailable(ReadAllMessages(*reader).status()));
}

TEST_F(TrtllmTest, CursorFromAnotherProcessIsOutOfRange) {
  grpc::ClientContext context;
  EXPECT_TRUE(absl::IsOutOfRange(ReadAllMessages(*SubscribeToKvEvents(context, 5)).status()));
}

TEST_F(TrtllmTest, ReportsHealthAndModelInfo) {
  grpc::ClientContext health_context;
  trtllm::HealthCheckResponse health;
  ASSERT_TRUE(stub_->HealthCheck(&health_context, {}, &health).ok());
  EXPECT_EQ(health.status(), "OK");

  grpc::ClientContext model_context;
  trtllm::GetModelInfoResponse model_info;
  ASSERT_TRUE(stub_->GetModelInfo(&model_context, {}, &model_info).ok());
  EXPECT_EQ(model_info.model_id(), GetTinyModelDirectory());
  EXPECT_EQ(model_info.max_input_len(), 2047);
  EXPECT_EQ(model_info.vocab_size(), 503);
}

TEST_F(TrtllmTest, GetTokenizerReturnsAZipWithItsDigestAndWithoutWeights) {
  grpc::ClientContext context;
  trtllm::GetTokenizerChunk chunk =
      ReadAllMessages(*stub_->GetTokenizer(&context, {})).value().at(0);
  EXPECT_EQ(chunk.sha256(), ComputeSha256Hex(chunk.data()));
  EXPECT_THAT(chunk.data(), testing::StartsWith("PK"));
  EXPECT_THAT(chunk.data(), HasSubstr("tokenizer.json"));
  EXPECT_THAT(chunk.data(), testing::Not(HasSubstr("safetensors")));
}

TEST(GetTokenizerTest, ReturnsTheLoadedFilesAfterTheDirectoryChanges) {
  const TempDirectory directory;
  std::filesystem::copy(GetTinyModelDirectory(), directory.path());
  const TokenizerFiles loaded_files = ReadTokenizerFiles(directory.path()).value();
  EngineOptions options = MakeTinyOptions();
  options.model = directory.path();
  const TestServer server(options);
  ASSERT_OK(WriteFile(directory.path() / "tokenizer.json", "{}"));
  ASSERT_OK(WriteFile(directory.path() / "added_tokens.json", "{}"));

  const auto stub = trtllm::TrtllmService::NewStub(CreateTestChannel(server.addresses().control));
  grpc::ClientContext context;
  const std::string zip = ReadAllMessages(*stub->GetTokenizer(&context, {})).value().at(0).data();
  EXPECT_EQ(zip, CreateTokenizerZip(loaded_files).value().bytes);
}

TEST(TrtllmResponseTest, BufferedTokensAreCoalescedIntoOneChunk) {
  TrtllmResponseBuilder builder(MakeTrtllmRequest("streaming: true"), {.prompt = {1}});
  for (const TokenId token : {7, 8, 9}) builder.AppendOutput({.tokens = {{.sample = {{token}}}}});
  EXPECT_THAT(builder.TakeMessage().chunk().token_ids(), ElementsAre(7, 8, 9));
  EXPECT_TRUE(builder.empty());
}

TEST(TrtllmEventsTest, HashesAreBitCastAndUpdatedEventsAreOmitted) {
  const BlockHash all_ones = ~BlockHash{0};
  const auto events = std::make_shared<KvEventBatch>(KvEventBatch{
      .events = {{1, KvEvent::Stored{all_ones, {{.hash = 0, .tokens = {4}, .level = kHostLevel}}}},
                 {2, KvEvent::Updated{}},
                 {3, KvEvent::Removed{{0, all_ones}}}}});
  EXPECT_EQ(BuildTrtllmEventBatch({9, events}).ShortDebugString(),
            "sequence_number: 9 "
            "events { event_id: 1 stored { blocks { token_ids: 4 block_size: 1 } "
            "parent_block_hash: -1 } } "
            "events { event_id: 3 removed { block_hashes: 0 block_hashes: -1 } }");
}

}  // namespace
}  // namespace caravan
