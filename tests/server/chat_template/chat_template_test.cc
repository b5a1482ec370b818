#include "server/chat/chat_template.h"

#include <string>
#include <thread>
#include <vector>

#include "tests/server/chat_template/fixtures.h"

namespace caravan {
namespace {

// Returns the texts without and with tools, for a model directory that has `files`.
std::string RenderWithFiles(const TokenizerFiles& files) {
  const TempDirectory directory;
  EXPECT_OK(CreateDirectories(directory.path() / "additional_chat_templates"));
  EXPECT_OK(WriteFile(directory.path() / "tokenizer.json", ReadFixture("llama3").dump()));
  for (const auto& [name, contents] : files)
    EXPECT_OK(WriteFile(directory.path() / name, contents));
  const auto tokenizer = Tokenizer::Load(directory.path()).value();
  const auto chat_template = ChatTemplate::Load(*tokenizer).value();
  std::string result;
  for (const char* tools : {"[]", "[{}]"}) {
    const OrderedJson arguments = MakeConversation({"a"}, {{"tools", OrderedJson::parse(tools)}});
    const auto prompt = chat_template->RenderPrompt(MakeTemplateInput(arguments));
    absl::StrAppend(&result, prompt.ok() ? prompt->text : prompt.status().ToString(), ";");
  }
  return result;
}

absl::StatusOr<std::unique_ptr<ChatTemplate>> LoadOverride(const std::string& file_name,
                                                           absl::string_view contents) {
  const TempDirectory directory;
  RETURN_IF_ERROR(WriteFile(directory.path() / file_name, contents));
  return ChatTemplate::Load(GetOracleTokenizer(), directory.path() / file_name);
}

TEST(ChatTemplateTest, MatchesTransformersOnConcurrentThreads) {
  const std::vector<OrderedJson> cases = ReadOracleCases("conversations.jsonl");
  ASSERT_EQ(cases.size(), 18);
  for (const OrderedJson& oracle_case : cases) {
    SCOPED_TRACE(oracle_case.dump());
    const auto chat_template = ChatTemplate::Create(GetOracleTokenizer(), "test.jinja",
                                                    ReadTemplateFixture(oracle_case["template"]));
    const auto check_rendering = [&] {
      const auto prompt = chat_template->RenderPrompt(MakeTemplateInput(oracle_case));
      ASSERT_OK(prompt);
      EXPECT_EQ(OrderedJson(prompt->text), oracle_case.at("text"));
      EXPECT_EQ(OrderedJson(prompt->token_ids), oracle_case.at("token_ids"));
    };
    const std::jthread other_thread(check_rendering);
    check_rendering();
  }
}

TEST(ChatTemplateTest, SelectsFilesWithPrecedenceOfTransformers) {
  TokenizerFiles files = {{"chat_template.json", R"({"chat_template": "processor"})"}};
  EXPECT_EQ(RenderWithFiles(files), "processor;processor;");
  files["tokenizer_config.json"] = R"({"chat_template": "config"})";
  EXPECT_EQ(RenderWithFiles(files), "config;config;");
  files["tokenizer_config.json"] = R"({"chat_template": [{"name": "rag", "template": "{%"},
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})";
  EXPECT_EQ(RenderWithFiles(files), "plain;tools;");
  files["tokenizer_config.json"] = R"({"chat_template": {"default": "a", "tool_use": "b"}})";
  EXPECT_EQ(RenderWithFiles(files), "a;b;");
  files["chat_template.jinja"] = "file\n";
  EXPECT_EQ(RenderWithFiles(files), "file;file;");
  files["additional_chat_templates/tool_use.jinja"] = "tool file";
  EXPECT_EQ(RenderWithFiles(files), "file;tool file;");
}

TEST(ChatTemplateTest, UnusableModelTemplateFailsOnlyRendering) {
  using testing::HasSubstr;
  EXPECT_THAT(RenderWithFiles({}),
              HasSubstr("FAILED_PRECONDITION: the model has no chat template"));
  EXPECT_THAT(RenderWithFiles({{"tokenizer_config.json", R"({"chat_template": 1})"}}),
              HasSubstr("tokenizer_config.json: chat_template must be a string"));
  EXPECT_EQ(RenderWithFiles({{"chat_template.jinja", "plain"},
                             {"additional_chat_templates/tool_use.jinja", "{% import 'a' %}"}}),
            "plain;FAILED_PRECONDITION: the chat template is unusable: "
            "additional_chat_templates/tool_use.jinja: line 1: the tag 'import' is not supported;");
}

TEST(ChatTemplateTest, OverrideFileMayHaveByteOrderMarkAndCrlf) {
  const OrderedJson arguments = MakeConversation({"a"});
  for (const auto& [file_name, contents] :
       {std::pair("a.jinja", "\uFEFF{% if true %}\r\n{{ eos_token }}\r\nb{% endif %}\r\n"),
        std::pair("a.json", "\uFEFF{\"chat_template\": \"{{ eos_token }}\\nb\"}\r\n")}) {
    EXPECT_EQ(
        LoadOverride(file_name, contents).value()->RenderPrompt(MakeTemplateInput(arguments))->text,
        "<|eot_id|>\nb");
  }
}

TEST(ChatTemplateTest, UnreadableOverrideFileFailsLoad) {
  using namespace std::string_literals;
  EXPECT_ERROR(ChatTemplate::Load(GetOracleTokenizer(), "/missing.jinja"), kNotFound,
               "/missing.jinja");
  EXPECT_ERROR(LoadOverride("a.jinja", "\xFF\xFE{\0"s), kInvalidArgument, "a.jinja is not UTF-8");
  EXPECT_ERROR(LoadOverride("a.jinja", "{\0{\0"s), kInvalidArgument, "UTF-16");
  EXPECT_ERROR(LoadOverride("a.jinja", "\n"), kInvalidArgument, "a.jinja is empty");
  EXPECT_ERROR(LoadOverride("a.json", "{}"), kInvalidArgument, "a.json has no chat_template");
  EXPECT_ERROR(LoadOverride("a.jinja", "{{").value()->GetStatus(), kFailedPrecondition,
               "a.jinja: line 1");
}

TEST(ChatTemplateTest, UsesVariableCountsOnlyReads) {
  const auto chat_template =
      ChatTemplate::Create(GetOracleTokenizer(), "test.jinja",
                           "tools {% set tools = a.tools %}{{ 'tools' if thinking }}");
  EXPECT_FALSE(chat_template->UsesVariable("tools"));
  EXPECT_TRUE(chat_template->UsesVariable("thinking"));
}

TEST(ChatTemplateTest, DefinesVariablesAsTransformersDoes) {
  const auto arguments = OrderedJson::parse(R"({"kwargs": {"eos_token": "e"}, "messages": [
      {"role": "assistant", "content": null, "reasoning": "r"}]})");
  EXPECT_EQ(
      RenderSource("{{ messages[0], tools, documents, eos_token, pad_token }}", arguments)->text,
      "({'thinking': 'r', 'role': 'assistant', 'reasoning': 'r', 'reasoning_content': 'r'}, "
      "None, None, 'e', Undefined)");
}

TEST(ChatTemplateTest, ContinueFinalMessageTruncatesAfterContent) {
  const OrderedJson arguments = MakeConversation({"a", "b "}, {{"continue_final_message", true}});
  EXPECT_EQ(RenderSource("{% for m in messages %}[{{ m.content }}]{% endfor %}", arguments)->text,
            "[a][b ");
  EXPECT_EQ(
      RenderSource("{% for m in messages %}[{{ m.content | trim }}]{% endfor %}", arguments)->text,
      "[a][b");
  EXPECT_ERROR(RenderSource("{{ messages[0].content }}", arguments), kInvalidArgument,
               "omits or changes the content of the final message");
}

TEST(ChatTemplateTest, EndsInReasoningOnlyIfFinalTurnOpensBlock) {
  const auto ends_in_reasoning = [](absl::string_view suffix, const OrderedJson& arguments) {
    const std::string source =
        absl::StrCat("{% for m in messages %}[{{ m.content }}]{% endfor %}", suffix);
    return RenderSource(source, arguments).value().ends_in_reasoning;
  };
  const OrderedJson continuation = {{"continue_final_message", true}};
  EXPECT_TRUE(ends_in_reasoning("<think>\n\n", MakeConversation({"</think>"})));
  EXPECT_FALSE(ends_in_reasoning("<think></think>", MakeConversation({"a"})));
  EXPECT_TRUE(ends_in_reasoning("[THINK]", MakeConversation({"a"})));
  EXPECT_FALSE(ends_in_reasoning("[THINK][/THINK]", MakeConversation({"a"})));

  const absl::string_view comment = "{# <think> #}";  // Selects the format, and renders nothing.
  EXPECT_FALSE(ends_in_reasoning(comment, MakeConversation({"<think>"})));
  EXPECT_TRUE(ends_in_reasoning(comment, MakeConversation({"a", "<think>b"}, continuation)));
  EXPECT_FALSE(ends_in_reasoning(comment, MakeConversation({"<think>", "b"}, continuation)));
}

TEST(ChatTemplateTest, RejectsInvalidInputByName) {
  const auto render_with_arguments = [](const char* arguments) {
    return RenderSource("a", MakeConversation({"a"}, OrderedJson::parse(arguments)));
  };
  EXPECT_ERROR(RenderSource("a", MakeConversation({})), kInvalidArgument, "messages must be");
  EXPECT_ERROR(render_with_arguments(R"({"kwargs": {"tools": 1}})"), kInvalidArgument,
               "chat_template_kwargs has the key \"tools\"");
  EXPECT_ERROR(
      render_with_arguments(R"({"continue_final_message": true, "add_generation_prompt": true})"),
      kInvalidArgument, "are both true");
  EXPECT_ERROR(RenderSource("a", MakeConversation({"\xFF"})), kInvalidArgument, "not UTF-8");
  EXPECT_ERROR(RenderSource("{{ raise_exception('no system role') }}"), kInvalidArgument,
               "the chat template cannot render messages: line 1: no system role");
}

TEST(ChatTemplateTest, ReservesMemoryBeforeAllocating) {
  const OrderedJson arguments = MakeConversation({"a"});
  ChatTemplateInput input = MakeTemplateInput(arguments);
  constexpr int64_t kQuotaBytes = 1 << 20;
  input.reserve_memory = [](int64_t total_bytes) {
    return total_bytes > kQuotaBytes ? absl::ResourceExhaustedError("quota") : absl::OkStatus();
  };
  const auto render_source = [&](absl::string_view source) {
    return ChatTemplate::Create(GetOracleTokenizer(), "test.jinja", source)->RenderPrompt(input);
  };
  EXPECT_OK(render_source("{{ 'a' * 1000 }}"));
  // The interpreter exceeds the quota in the first case, and the tokenizer in the second.
  EXPECT_EQ(render_source("{% set a = 'a' * 1000000 %}").status(),
            absl::ResourceExhaustedError("quota"));
  EXPECT_EQ(render_source("{{ 'a' * 20000 }}").status(), absl::ResourceExhaustedError("quota"));
}

}  // namespace
}  // namespace caravan
