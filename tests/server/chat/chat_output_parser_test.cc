#include "server/chat/parsers/chat_output_parser.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/utf8.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;
using testing::MatchesRegex;

struct ParsedOutput {
  bool operator==(const ParsedOutput&) const = default;

  // Formats each call as its name followed by its arguments.
  std::vector<std::string> FormatCalls() const {
    std::vector<std::string> formatted_calls;
    formatted_calls.reserve(calls.size());
    for (const ToolCall& call : calls) formatted_calls.push_back(call.name + call.arguments);
    return formatted_calls;
  }

  std::string reasoning;
  std::string text;
  std::vector<ToolCall> calls;
};

class ChatOutputParserTest : public testing::Test {
 protected:
  ParsedOutput ParseChunks(const std::vector<absl::string_view>& chunks) const {
    ChatOutputParser parser(options_, /*sequence_index=*/0);
    ParsedOutput output;
    for (size_t i = 0; i < chunks.size(); ++i) {
      std::string text(chunks[i]);
      parser.ParseText(text, /*is_last=*/i + 1 == chunks.size(), output.reasoning, output.calls);
      EXPECT_TRUE(IsValidUtf8(text) && IsValidUtf8(output.reasoning));
      output.text += text;
    }
    return output;
  }

  // Expects the same result for one chunk, for every split in two, and for single characters.
  ParsedOutput ParseOutput(absl::string_view text) const {
    const ParsedOutput output = ParseChunks({text});
    std::vector<absl::string_view> characters;
    for (size_t offset = 0; offset < text.size(); offset += characters.back().size()) {
      characters.push_back(GetFirstCharacter(text.substr(offset)));
      EXPECT_TRUE(ParseChunks({text.substr(0, offset), text.substr(offset)}) == output) << text;
    }
    EXPECT_TRUE(ParseChunks(characters) == output) << text;
    return output;
  }

  void ExpectCalls(absl::string_view text, const std::vector<std::string>& expected_calls,
                   absl::string_view expected_text = "") const {
    const ParsedOutput output = ParseOutput(text);
    EXPECT_EQ(output.FormatCalls(), expected_calls) << text;
    EXPECT_EQ(output.text, expected_text) << text;
  }

  void ExpectOnlyText(absl::string_view text) const { ExpectCalls(text, {}, text); }

  void EnableReasoning(absl::string_view template_source = "<think>") {
    options_.reasoning_format = DetectReasoningFormat(template_source);
  }

  ChatOutputOptions options_ = {.tool_call_format = ToolCallFormat::kHermes,
                                .tool_names = {"add", "search"}};
};

TEST_F(ChatOutputParserTest, ParsesHermesCallsBetweenText) {
  ExpectCalls(
      "Voilà.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1.50}}\n</tool_call>\n"
      "<tool_call>\n{\"arguments\": {\"q\":\"é\"}, \"name\": \"search\"}\n</tool_call>\n",
      {R"(add{"a": 1.50})", R"(search{"q":"é"})"}, "Voilà.");
  ExpectCalls(R"(Before <tool_call>{"name": "add"}</tool_call> after )", {"add{}"},
              "Before after ");
}

TEST_F(ChatOutputParserTest, ParsesHermesVariants) {
  const std::vector<std::string> expected_calls = {R"(add{"a": 1})"};
  ExpectCalls(R"(<tool_call>{"name": "add", "arguments": {"a": 1}})", expected_calls);
  ExpectCalls(R"(<tool_call>{"name": "add", "arguments": "{\"a\": 1}"})", expected_calls);
  ExpectCalls(R"(<tool_call>{'name': 'add', 'arguments': {'a': 1}}</tool_call>)", expected_calls);
  ExpectCalls(R"(<tool_call>[{"name": "add", "parameters": {"a": 1}}])", expected_calls);
  ExpectCalls("<tool_call>{\"name\": \"add\"}\n{\"name\": \"search\"}</tool_call>",
              {"add{}", "search{}"});
  ExpectCalls(R"(<tool_call>{"name": "undeclared", "arguments": null})", {"undeclared{}"});
}

TEST_F(ChatOutputParserTest, MarkersAndBracketsInsideStringsAreArguments) {
  const std::string arguments = R"({"q": "</tool_call> }], \"x\": ' \\", "r": [{"s": ":"}]})";
  ExpectCalls(R"(<tool_call>{"name": "search", "arguments": )" + arguments + "}</tool_call>",
              {"search" + arguments});
}

TEST_F(ChatOutputParserTest, MalformedCallsLoseNoText) {
  for (const char* payload :
       {"", "no JSON here", R"({"name": "add", "arguments": {"a": }})", R"({"arguments": {}})",
        R"({"name": "add", "arguments": [1]})", R"({"name": "add", "comment": "lost"})",
        R"({"name": "a b"})", R"({"name": "add", "name": "search"})", "[]", "[1]",
        "{\"name\": \"add\", \"arguments\": {\"a\": \"line\nfeed\"}}"}) {
    ExpectOnlyText(absl::StrCat("Text \n<tool_call>\n", payload, "\n</tool_call>\n"));
  }
  ExpectOnlyText(absl::StrCat(R"(<tool_call>{"name": "add", "arguments": {"a": )",
                              std::string(70, '['), std::string(70, ']'), "}}"));
}

TEST_F(ChatOutputParserTest, EveryTruncationLosesNoText) {
  const std::string text = "So:\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": \"b\"}}";
  for (size_t size = 1; size < text.size(); ++size) ExpectOnlyText(text.substr(0, size));
}

TEST_F(ChatOutputParserTest, ValidCallFollowsAnUnbalancedCall) {
  const std::string unbalanced = R"(<tool_call>{"name": "add", "arguments": {"a": 1}</tool_call>)";
  ExpectCalls(unbalanced + R"(<tool_call>{"name": "search"}</tool_call>)", {"search{}"},
              unbalanced);
}

TEST_F(ChatOutputParserTest, EmitsTextAsSoonAsItCannotStartACall) {
  ChatOutputParser parser(options_, /*sequence_index=*/0);
  ParsedOutput output = {.text = "a < b <tool"};
  parser.ParseText(output.text, /*is_last=*/false, output.reasoning, output.calls);
  EXPECT_EQ(output.text, "a < b");
  output.text = "s>";
  parser.ParseText(output.text, /*is_last=*/false, output.reasoning, output.calls);
  EXPECT_EQ(output.text, " <tools>");
}

TEST_F(ChatOutputParserTest, ParsesLlamaJsonCalls) {
  options_.tool_call_format = ToolCallFormat::kLlama3;
  const std::vector<std::string> expected_calls = {R"(add{"a": 1})"};
  ExpectCalls(R"( {"name": "add", "parameters": {"a": 1}})", expected_calls);
  ExpectCalls(R"(<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1}})",
              expected_calls);
  ExpectCalls(R"({"type": "function", "function": "add", "parameters": {"a": 1}})", expected_calls);
  ExpectCalls(R"({"type": "function", "function": {"name": "add", "parameters": {"a": 1}}})",
              expected_calls);
  ExpectCalls(R"(Sure. <function=add>{"a": 1}</function>)", expected_calls, "Sure.");
  ExpectCalls(R"({"name": "add", "parameters": {}}; {"name": "search", "parameters": {}};)",
              {"add{}", "search{}"});
}

TEST_F(ChatOutputParserTest, ParsesLlamaPythonCalls) {
  options_.tool_call_format = ToolCallFormat::kLlama3;
  ExpectCalls(R"(<|python_tag|>brave_search.call(query="a, b"))",
              {R"(brave_search{"query": "a, b"})"});
  ExpectCalls(R"([add(a=-1.5, b=(True, None,), c={'k': 'it\'s "\d"'}), search()])",
              {R"(add{"a": -1.5, "b": [true, null], "c": {"k": "it's \"\\d\""}})", "search{}"});
  ExpectOnlyText("[add(1, 2)]");
  ExpectOnlyText("[add(a=1 2)]");
  ExpectOnlyText("<|python_tag|>import math\nprint(math.pi)");
}

TEST_F(ChatOutputParserTest, LlamaJsonContentIsNotACall) {
  options_.tool_call_format = ToolCallFormat::kLlama3;
  ExpectOnlyText(R"({"name": "Ada"})");
  ExpectOnlyText(R"({"name": "add", "age": 36})");
  ExpectOnlyText(R"(Write {"name": "add", "parameters": {}} to add.)");
  ExpectOnlyText("[1] is a reference");
}

TEST_F(ChatOutputParserTest, ParsesMistralAndGraniteCalls) {
  const std::vector<std::string> expected_calls = {R"(add{"a": 1})", "search{}"};
  const std::string array = R"([{"name": "add", "arguments": {"a": 1}}, {"name": "search"}])";
  options_.tool_call_format = ToolCallFormat::kMistralArray;
  ExpectCalls("[TOOL_CALLS] " + array, expected_calls);
  ExpectCalls(R"([1][TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]search{})", expected_calls, "[1]");
  ExpectOnlyText(R"([TOOL_CALLS]two words[ARGS]{})");
  options_.tool_call_format = ToolCallFormat::kGranite;
  ExpectCalls("<|tool_call|>" + array, expected_calls);
  ExpectCalls("<tool_call>" + array, expected_calls);
}

TEST_F(ChatOutputParserTest, KeepsOnlyValidAndUniqueMistralIds) {
  options_.tool_call_format = ToolCallFormat::kMistralCallId;
  const std::vector<ToolCall> calls =
      ParseOutput(R"([TOOL_CALLS]add[CALL_ID]Abcdefgh1[ARGS]{})"
                  R"([TOOL_CALLS]add[CALL_ID]Abcdefgh1[ARGS]{})"
                  R"([TOOL_CALLS][{"name": "add", "id": "Abcdefgh2"}, {"name": "add", "id": "1"}])")
          .calls;
  const auto has_id = [](const char* pattern) {
    return FieldsAre(MatchesRegex(pattern), "add", "{}");
  };
  EXPECT_THAT(calls, ElementsAre(has_id("Abcdefgh1"), has_id("[0-9a-f]{9}"), has_id("Abcdefgh2"),
                                 has_id("[0-9a-f]{9}")));
  EXPECT_NE(calls[1].id, calls[3].id);
}

TEST_F(ChatOutputParserTest, GeneratedIdsDependOnTheSeed) {
  const std::string text = R"(<tool_call>{"name": "add"})";
  const std::string first_id = ParseOutput(text).calls.at(0).id;
  EXPECT_THAT(first_id, MatchesRegex("call_[0-9a-f]{24}"));
  options_.call_id_seed = "another seed";
  EXPECT_NE(ParseOutput(text).calls.at(0).id, first_id);
}

TEST_F(ChatOutputParserTest, StopAfterToolCallDiscardsTheRest) {
  options_.stop_after_tool_call = true;
  ExpectCalls(R"(<tool_call>[{"name": "add"}, {"name": "search"}]</tool_call> text)", {"add{}"});
}

TEST_F(ChatOutputParserTest, SeparatesReasoningFromContent) {
  EnableReasoning();
  EXPECT_THAT(ParseOutput("\n<think>\né\n\n</b> \n</think>\n\n  Answer <think>"),
              FieldsAre("é\n\n</b> ", "  Answer <think>", IsEmpty()));
  EXPECT_THAT(ParseOutput("<think>\n\n</think>\n\nAnswer"), FieldsAre("", "Answer", IsEmpty()));
  EXPECT_THAT(ParseOutput("<think>Truncated\n</thi"), FieldsAre("Truncated\n</thi", "", IsEmpty()));
  for (const char* text : {" No block ", "<thin", "<thinking>", "Text <think>a</think>"}) {
    ExpectOnlyText(text);
  }
  EnableReasoning("[THINK]");
  EXPECT_THAT(ParseOutput("[THINK]a[/THINK]b"), FieldsAre("a", "b", IsEmpty()));
}

TEST_F(ChatOutputParserTest, PromptCanOpenTheReasoningBlock) {
  EnableReasoning();
  options_.initial_reasoning_state = ReasoningParser::State::kBlockStart;
  EXPECT_THAT(ParseOutput("\na</think>b"), FieldsAre("a", "b", IsEmpty()));
  options_.initial_reasoning_state = ReasoningParser::State::kInBlock;
  EXPECT_THAT(ParseOutput("\na</think>b"), FieldsAre("\na", "b", IsEmpty()));
}

TEST_F(ChatOutputParserTest, CallInsideReasoningStaysReasoning) {
  EnableReasoning();
  const std::string call = R"(<tool_call>{"name": "add"}</tool_call>)";
  const ParsedOutput output = ParseOutput("<think>" + call + "</think>\n\n" + call);
  EXPECT_EQ(output.reasoning, call);
  EXPECT_THAT(output.FormatCalls(), ElementsAre("add{}"));
  EXPECT_EQ(output.text, "");
}

TEST(ChatFormatTest, DetectsTheToolCallFormatFromTheTemplate) {
  using enum ToolCallFormat;
  EXPECT_EQ(DetectToolCallFormat("<tool_call>"), kHermes);
  EXPECT_EQ(DetectToolCallFormat("<tool_call><function=f><parameter=p>"), kNone);
  EXPECT_EQ(DetectToolCallFormat("ipython"), kLlama3);
  EXPECT_EQ(DetectToolCallFormat("[TOOL_CALLS]"), kMistralArray);
  EXPECT_EQ(DetectToolCallFormat("[TOOL_CALLS][ARGS]"), kMistralArgs);
  EXPECT_EQ(DetectToolCallFormat("[TOOL_CALLS][CALL_ID][ARGS]"), kMistralCallId);
  EXPECT_EQ(DetectToolCallFormat("<|tool_call|>"), kGranite);
  EXPECT_EQ(DetectToolCallFormat("{{ tools }}"), kNone);
}

}  // namespace
}  // namespace caravan
