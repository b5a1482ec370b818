// Runs `caravan generate`, from its flags to its output, against a mock server.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/json.h"
#include "tests/cli/command_runner.h"
#include "tests/cli/mock_grpc_server.h"
#include "tests/cli/text_proto.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

CommandResult RunGenerate(const std::string& address, const ArgumentList& arguments) {
  return RunClientCommand(DefineGenerateCommand, address, arguments);
}

TEST(GenerateCommandTest, EachFlagSetsItsRequestField) {
  MockGrpcServer server;
  ASSERT_OK(RunGenerate(server.address(),
                        SplitArguments(
                            "--json --max-tokens 9 --min-tokens 2 --ignore-eos -n 3 --stop [INST] "
                            "--stop a,b --stop-token-ids 4,5 --logprobs 0 --prompt-logprobs 2 "
                            "--cache-salt s --no-add-special-tokens --temperature 0 --top-k -1 "
                            "--top-p 0.5 --min-p 0.25 --seed 18446744073709551615 "
                            "--repetition-penalty 1.5 --presence-penalty -1 --frequency-penalty 2 "
                            "--logit-bias 8=-1.5,9=2 --bad-words no --request-id r1 [Hello]"))
                .status);
  const auto expected = ParseTextProto<v1::GenerateRequest>(R"(
      prompt: "[Hello]" max_tokens: 9 min_tokens: 2 ignore_eos: true n: 3 stop: ["[INST]", "a,b"]
      stop_token_ids: [4, 5] bad_words: "no" logprobs: 0 prompt_logprobs: 2 cache_salt: "s"
      add_special_tokens: false request_id: "r1"
      sampling {
        temperature: 0 top_k: -1 top_p: 0.5 min_p: 0.25 seed: 18446744073709551615
        repetition_penalty: 1.5 presence_penalty: -1 frequency_penalty: 2
        logit_bias { key: 8 value: -1.5 } logit_bias { key: 9 value: 2 }
      })");
  EXPECT_EQ(server.GetRequests().at(0).DebugString(), expected.DebugString());
}

TEST(GenerateCommandTest, LeavesFieldsUnsetWithoutTheirFlags) {
  MockGrpcServer server;
  ASSERT_OK(RunGenerate(server.address(), SplitArguments("--prompt-token-ids 1,010")).status);
  EXPECT_EQ(
      server.GetRequests().at(0).DebugString(),
      ParseTextProto<v1::GenerateRequest>("prompt_token_ids: [1, 10] max_tokens: 256 sampling {}")
          .DebugString());
}

// Expects that `arguments` produce the request `expected_text`, besides the default fields.
void ExpectGenerateRequest(const ArgumentList& arguments, const std::string& expected_text) {
  MockGrpcServer server;
  ASSERT_OK(RunGenerate(server.address(), arguments).status);
  EXPECT_EQ(server.GetRequests().at(0).DebugString(),
            ParseTextProto<v1::GenerateRequest>("max_tokens: 256 sampling {} " + expected_text)
                .DebugString());
}

TEST(GenerateCommandTest, ChatFlagsBuildTheMessages) {
  ExpectGenerateRequest({"--chat", "a"}, "messages { role: 'user' content: 'a' }");
  ExpectGenerateRequest(
      {"--messages",
       R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": null}])", "--system",
       "s", "--chat-template-kwargs", "{}", "--no-add-generation-prompt", "b"},
      R"(messages { role: "system" content: "s" } messages { role: "user" content: "a" }
         messages { role: "assistant" } messages { role: "user" content: "b" }
         chat_template_kwargs { string_value: "{}" } add_generation_prompt: false)");
  ExpectGenerateRequest({"--messages", R"([{"role": "assistant"}])", "--continue-final-message"},
                        "messages { role: 'assistant' } continue_final_message: true");
}

TEST(GenerateCommandTest, ToolFlagsPreserveTheOrderOfProperties) {
  ExpectGenerateRequest(
      {"--tools", R"([{"function": {"name": "f", "parameters": {"z": 1, "a": 2}}}])",
       "--tool-choice", "required", "--no-parallel-tool-calls", "a"},
      R"(messages { role: "user" content: "a" } tool_choice { string_value: "required" }
         tools { function { name: "f" parameters { string_value: '{"z":1,"a":2}' } } }
         parallel_tool_calls: false)");
  ExpectGenerateRequest({"--tool-choice", "f", "a"}, R"(prompt: "a" tool_choice { struct_value {
      fields { key: "type" value { string_value: "function" } }
      fields { key: "function" value { struct_value {
        fields { key: "name" value { string_value: "f" } } } } } } })");
}

TEST(GenerateCommandTest, EachConstraintFlagSetsItsField) {
  const TempDirectory directory;
  const std::string path = directory.path() / "file";
  ASSERT_OK(WriteFile(path, "\uFEFFb\r\nc"));
  for (const auto& [arguments, expected_field] : std::vector<std::pair<ArgumentList, std::string>>{
           {{"a", "--json-schema", "{}"}, "json_schema: '{}'"},
           {{"a", "--json-object"}, "json_object: true"},
           {{"a", "--regex", "[a,b]"}, "regex: '[a,b]'"},
           {{"a", "--grammar-file", path}, R"(grammar: "b\nc")"},
           {{"--choices", "[b]", "--choices", "c,d", "a"}, "choices: ['[b]', 'c,d']"}}) {
    ExpectGenerateRequest(arguments, "prompt: 'a' constraint { " + expected_field + " }");
  }
}

TEST(GenerateCommandTest, PrintsReasoningToStderrAndToolCallsAsJsonLines) {
  const MockGrpcServer server(MockGrpcServer::MakeFixedHandler(
      {R"(outputs { reasoning: "r" text: "a" tool_calls { function { name: "f" } } })",
       "outputs { text: 'b' finish_reason: FINISH_REASON_TOOL_CALLS }"}));
  const CommandResult result = RunGenerate(server.address(), {"--chat", "Hi"});
  ASSERT_THAT(result.stdout_text, testing::StartsWith("ab\n"));
  EXPECT_EQ(Json::parse(result.stdout_text.substr(3))["function"]["name"], "f");
  EXPECT_THAT(result.stderr_text, HasSubstr("[Reasoning]\nr\n"));
  EXPECT_THAT(result.stderr_text, HasSubstr("finish: tool_calls"));
}

TEST(GenerateCommandTest, ReadsPromptFromStdinVerbatim) {
  MockGrpcServer server;
  ReplaceStandardInput(" two\nlines é\n");
  ASSERT_OK(RunGenerate(server.address(), {}).status);
  EXPECT_EQ(server.GetRequests().at(0).prompt(), " two\nlines é\n");
}

TEST(GenerateCommandTest, PrintsTextToStdoutAndSummaryToStderr) {
  const MockGrpcServer server(MockGrpcServer::MakeFixedHandler(
      {R"(outputs { text: "100%s" })",
       R"(outputs { text: " sure" finish_reason: FINISH_REASON_STOP }
          usage { prompt_tokens: 9 cached_tokens: 4 output_tokens: 2 } request_id: "r\n1")"}));
  const CommandResult result = RunGenerate(server.address(), {"Hi"});
  EXPECT_EQ(result.stdout_text, "100%s sure\n");
  EXPECT_THAT(result.stderr_text,
              ContainsRegex(R"(9 prompt tokens \(4 cached\), 2 output tokens .* finish: stop)"));
  EXPECT_THAT(result.stderr_text, testing::EndsWith("request_id: r\\n1\n"));
}

TEST(GenerateCommandTest, PrintsInterleavedOutputsInIndexOrder) {
  const MockGrpcServer server(MockGrpcServer::MakeFixedHandler({
      R"(outputs { index: 1 text: "b1" } outputs { index: 0 text: "a1" })",
      R"(outputs { index: 2 text: "c1" finish_reason: FINISH_REASON_STOP })",
      R"(outputs { index: 0 text: "a2" finish_reason: FINISH_REASON_LENGTH })",
      R"(outputs { index: 1 text: "b2" finish_reason: FINISH_REASON_LENGTH })",
  }));
  const CommandResult result = RunGenerate(server.address(), SplitArguments("-n 3 Hi"));
  EXPECT_EQ(
      result.stdout_text,
      "--- output 1 of 3 ---\na1a2\n--- output 2 of 3 ---\nb1b2\n--- output 3 of 3 ---\nc1\n");
  EXPECT_THAT(result.stderr_text, HasSubstr("finish: 2 length, 1 stop"));
}

TEST(GenerateCommandTest, PrintsEachResponseAsOneJsonLine) {
  const MockGrpcServer server(
      MockGrpcServer::MakeFixedHandler({R"(outputs { text: "a\n" token_ids: 3 })", "usage {}"}));
  const std::vector<std::string> lines =
      absl::StrSplit(RunGenerate(server.address(), SplitArguments("--json Hi")).stdout_text, '\n',
                     absl::SkipEmpty());
  ASSERT_THAT(lines, SizeIs(2));
  const Json output = Json::parse(lines[0])["outputs"][0];
  EXPECT_EQ(output.at("index"), 0);
  EXPECT_EQ(output.at("text"), "a\n");
  EXPECT_EQ(output.at("token_ids"), Json::array({3}));
}

TEST(GenerateCommandTest, ReceivesMessagesAboveDefaultGrpcSizeLimit) {
  const std::string text(5 << 20, 'x');
  const MockGrpcServer server(
      MockGrpcServer::MakeFixedHandler({absl::StrCat("outputs { text: '", text, "' }")}));
  EXPECT_EQ(RunGenerate(server.address(), {"Hi"}).stdout_text.size(), text.size() + 1);
}

TEST(GenerateCommandTest, PrintsTextReceivedBeforeAnError) {
  const MockGrpcServer server(MockGrpcServer::MakeFixedHandler(
      {"outputs { text: 'a' }"}, {grpc::StatusCode::INTERNAL, "injected error"}));
  const CommandResult result = RunGenerate(server.address(), {"Hi"});
  EXPECT_EQ(result.stdout_text, "a\n");
  EXPECT_EQ(result.status, absl::InternalError("injected error"));
}

TEST(GenerateCommandTest, RejectsInvalidInputWithoutSendingARequest) {
  MockGrpcServer server;
  EXPECT_ERROR(RunGenerate(server.address(), {"caf\xE9"}).status, kInvalidArgument,
               "the prompt is not UTF-8 (byte 4 is 0xE9)");
  EXPECT_ERROR(RunGenerate(server.address(), SplitArguments("--stop \xFF Hi")).status,
               kInvalidArgument, "--stop is not UTF-8");
  for (const char* entry : {"5", "5=nan", "0x5=1", "4294967301=1"}) {
    EXPECT_ERROR(RunGenerate(server.address(), {"--logit-bias", entry, "Hi"}).status,
                 kInvalidArgument, "ID=BIAS");
  }
  EXPECT_THAT(server.GetRequests(), IsEmpty());
}

TEST(GenerateCommandTest, SuggestsServeIfServerIsUnavailable) {
  const TempDirectory directory;
  const std::string address = "unix:" + (directory.path() / "missing").string();
  EXPECT_ERROR(RunGenerate(address, {"Hi"}).status, kUnavailable, "caravan serve");
}

}  // namespace
}  // namespace caravan
