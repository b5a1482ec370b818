#include "server/chat/chat_renderer.h"

#include <memory>
#include <string>

#include "tests/server/chat/test_templates.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::HasSubstr;
using Mode = ToolChoice::Mode;

class ChatRendererTest : public testing::Test {
 protected:
  absl::StatusOr<RenderedChat> RenderChat(const MemoryReserver& reserve_memory = nullptr) const {
    return ChatRenderer(ChatTemplate::Create(*tokenizer_, "test", source_), *tokenizer_)
        .RenderChat(request_, reserve_memory);
  }

  std::string RenderText() const {
    return tokenizer_->Decode(RenderChat().value().token_ids, /*skip_special_tokens=*/false);
  }

  void AppendTwoCalls() {
    request_.messages.push_back(
        {.role = "assistant", .tool_calls = {{"call_1", "add", R"({"b":1,"a":2})"}, {"", "add"}}});
  }

  const std::unique_ptr<Tokenizer> tokenizer_ =
      Tokenizer::Load(GetTestDataPath("tokenizers/llama3")).value();
  std::string source_ = MakeToolTemplate(kHermesCallList);
  ChatRequest request_ = {.messages = {{"user", "Hi"}}};
};

TEST_F(ChatRendererTest, RendersToolsAndCallsWithTheirKeyOrder) {
  request_.tools = {{"add", "Adds.", R"({"type":"object","properties":{}})"}};
  AppendTwoCalls();
  EXPECT_EQ(RenderText(),
            R"({"name": "add", "description": "Adds.", )"
            R"("parameters": {"type": "object", "properties": {}}})"
            "<|turn|>user:Hi<|end|><|turn|>assistant:"
            "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"b\": 1, \"a\": 2}}\n</tool_call>\n"
            "<tool_call>\n{\"name\": \"add\", \"arguments\": {}}\n</tool_call>"
            "<|end|><|turn|>assistant:");
}

TEST_F(ChatRendererTest, DeveloperBecomesSystemUnlessTheTemplateNamesIt) {
  request_.messages = {{"developer", "Hi"}};
  EXPECT_THAT(RenderText(), HasSubstr("system:Hi"));
  source_ += "{% set role = 'developer' %}";
  EXPECT_THAT(RenderText(), HasSubstr("developer:Hi"));
}

TEST_F(ChatRendererTest, RejectsInvalidMessages) {
  request_.messages = {{"user", "Hi"}, {"usr", "Hi"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "messages[1].role is \"usr\"");
  request_.messages = {{.role = "user", .reasoning = "a"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "messages[0].reasoning is set");
  request_.messages = {{.role = "assistant", .tool_calls = {{"", "add", "{"}}}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "tool_calls[0].function.arguments: not valid JSON");
  request_.messages = {{"user", std::string(kMaxTextBytes, 'a')}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "the limit is 2097152");
  request_.messages.assign(kMaxMessages + 1, {"user"});
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "messages has 16385 entries");
}

TEST_F(ChatRendererTest, RejectsInvalidTools) {
  request_.tool_choice = {Mode::kRequired};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "tools is empty");
  request_.tools = {{"a\"b"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "tools[0].function.name is");
  request_.tools = {{"add"}, {"add"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "tools[1].function.name is \"add\", which an");
  request_.tools = {{"add", "", "[]"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "parameters is a JSON array");
  request_.tools = {{"add", "", R"({"type": "string"})"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "parameters.type is \"string\"");
  request_.tools = {{"add"}};
  request_.tool_choice = {Mode::kFunction, "subtract"};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "\"subtract\", which is not in tools");
}

TEST_F(ChatRendererTest, RejectsFieldsThatTheTemplateWouldDrop) {
  source_ = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}";
  request_.tools = {{"add"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "does not render tools");
  request_.tools.clear();
  AppendTwoCalls();
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "messages[1].tool_calls is set");
  for (const char* role : {"system", "tool"}) {
    request_.messages = {{role, "Hi"}};
    EXPECT_ERROR(RenderChat(), kInvalidArgument, "does not render that role");
  }
}

TEST_F(ChatRendererTest, UnknownCallFormatAllowsOnlyForcedCalls) {
  source_ = MakeToolTemplate("{{ message.tool_calls }}");
  request_.tools = {{"add"}};
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "none of the supported tool-call formats");
  request_.tool_choice = {Mode::kRequired};
  EXPECT_EQ(RenderChat().value().output_options.tool_call_format, ToolCallFormat::kHermes);
}

TEST_F(ChatRendererTest, WritesCallsIntoTheContentIfTheTemplateIgnoresThem) {
  source_ = absl::StrCat("{# <|tool_call|> #}", kPlainTemplate);
  AppendTwoCalls();
  EXPECT_THAT(RenderText(),
              HasSubstr(R"(assistant:<|tool_call|>[{"name": "add", "arguments": {"b":1,"a":2}}, )"
                        R"({"name": "add", "arguments": {}}]<|end|>)"));
}

TEST_F(ChatRendererTest, SplitsParallelCallsIfTheTemplateAllowsOnlyOne) {
  source_ = MakeToolTemplate(kLlamaCallList);
  AppendTwoCalls();
  EXPECT_THAT(RenderText(), HasSubstr(R"("a": 2}}<|end|><|turn|>assistant:{"name": "add")"));
}

TEST_F(ChatRendererTest, ConvertsForeignIdsForMistralConsistently) {
  source_ = MakeToolTemplate(kMistralCallIdCallList, "{{ messages[-1].tool_call_id }}");
  AppendTwoCalls();
  request_.messages.push_back({.role = "tool", .content = "3", .tool_call_id = "call_1"});
  const std::string text = RenderText();
  const std::string result_id = text.substr(text.size() - kMistralCallIdLength);
  EXPECT_THAT(text, HasSubstr("[CALL_ID]" + result_id + R"([ARGS]{"b")"));
}

TEST_F(ChatRendererTest, RejectsConflictingFinalMessageOptions) {
  request_.continue_final_message = true;
  EXPECT_EQ(RenderText(), "<|turn|>user:Hi");
  request_.add_generation_prompt = true;
  EXPECT_ERROR(RenderChat(), kInvalidArgument, "are both true");
}

TEST_F(ChatRendererTest, ReservesMemoryBeforeParsing) {
  const MemoryReserver reserve_memory = [](int64_t num_bytes) {
    return num_bytes < (1 << 20) ? absl::OkStatus() : absl::ResourceExhaustedError("over 1 MiB");
  };
  EXPECT_OK(RenderChat(reserve_memory));
  request_.chat_template_kwargs = std::string(20'000, '[');
  EXPECT_ERROR(RenderChat(reserve_memory), kResourceExhausted, "over 1 MiB");
}

}  // namespace
}  // namespace caravan
