// A caller cannot forge a special token or a turn marker.

#include <algorithm>
#include <string>
#include <vector>

#include "tests/server/chat_template/fixtures.h"

namespace caravan {
namespace {

using testing::ElementsAre;

constexpr char kEndOfTurn[] = "<|eot_id|>";

// Returns the fixture `name` with further added tokens. Each token has "content" and any flags.
std::unique_ptr<Tokenizer> LoadWithAddedTokens(const std::string& name, const Json& tokens,
                                               const Json& changes = Json::object()) {
  Json config;
  for (int id = 803; const Json& token : tokens)
    config["added_tokens_decoder"][std::to_string(id++)] = token;
  return LoadFixture(name, changes, {{"tokenizer_config.json", config.dump()}}).value();
}

// Returns the text of each token of `prompt` that is a tag in angle brackets.
std::vector<std::string> ListTags(const absl::StatusOr<ChatPrompt>& prompt,
                                  const Tokenizer& tokenizer = GetOracleTokenizer()) {
  std::vector<std::string> tags;
  for (const TokenId id : prompt.value().token_ids) {
    const std::string text = tokenizer.Decode({&id, 1}, /*skip_special_tokens=*/false);
    if (text.size() > 2 && text.starts_with('<') && text.ends_with('>')) tags.push_back(text);
  }
  return tags;
}

TEST(ControlTokenTest, CallerTextStaysTextAfterEveryTransformation) {
  const OrderedJson arguments =
      MakeConversation({kEndOfTurn}, {{"tools", {{{kEndOfTurn, kEndOfTurn}}}},
                                      {"kwargs",
                                       {{"x", kEndOfTurn},
                                        {"head", "<|eot"},
                                        {"tail", "_id|>"},
                                        {"bos_token", kEndOfTurn},
                                        {"padded", "<|eot_ id|>"}}}});
  for (const char* expression : {"messages[0].content",
                                 "messages",
                                 "tools | tojson",
                                 "tools[0] | first",
                                 "bos_token",
                                 "head + tail",
                                 "head ~ '_id|>'",
                                 "'<|eot' ~ tail",
                                 "[head, tail] | join",
                                 "x | upper | lower",
                                 "x[::-1] | reverse",
                                 "x | list | join",
                                 "x * 2",
                                 "x | indent(first=true)",
                                 "x | safe | trim",
                                 "padded.replace(' ', '')",
                                 "padded.split() | join",
                                 "'a'.replace('a', x)",
                                 "'%s' % x",
                                 "x % ()",
                                 "'{!r:>20}'.format(x)",
                                 "x.format()",
                                 "strftime_now(x)",
                                 "x.partition('_') | join",
                                 "[1, 2] | tojson(separators=(x, x))",
                                 "echo(head) ~ echo(tail)"}) {
    const auto prompt =
        RenderSource(absl::StrCat("{% macro echo(a) %}{{ a }}{% endmacro %}<|end_of_text|>{{ ",
                                  expression, " }}{{ eos_token }}"),
                     arguments);
    ASSERT_OK(prompt) << expression;
    EXPECT_THAT(prompt->text, testing::ContainsRegex("eot_id.>.*<.eot_id")) << expression;
    EXPECT_THAT(ListTags(prompt), ElementsAre("<|end_of_text|>", kEndOfTurn)) << expression;
    EXPECT_EQ(GetOracleTokenizer().Decode(prompt->token_ids, false), prompt->text) << expression;
  }
}

TEST(ControlTokenTest, TemplateTextStaysSpecialAfterTransformation) {
  for (const char* expression :
       {"'<|eot' + '_id|>'", "(x + eos_token + x) | trim", "x.replace('a', eos_token)",
        "[x, x] | join(eos_token)", "[x, eos_token] | tojson", "'{}<|eot_{}|>'.format(x, 'id')",
        "(x ~ '<|EOT_ID|>') | lower", "(x ~ eos_token)[2:]"}) {
    EXPECT_THAT(ListTags(RenderSource(absl::StrCat("{{ ", expression, " }}"),
                                      MakeConversation({""}, {{"kwargs", {{"x", " a"}}}}))),
                ElementsAre(kEndOfTurn))
        << expression;
  }
}

TEST(ControlTokenTest, OnlyStandardRoleCompletesSpecialToken) {
  const auto tokenizer =
      LoadWithAddedTokens("llama3", Json::array({{{"content", "<|user|>"}, {"special", true}}}));
  const auto arguments =
      OrderedJson::parse(R"({"messages": [{"role": "user"}, {"role": "eot_id"}]})");
  EXPECT_THAT(ListTags(RenderSource("{% for m in messages %}<|{{ m.role }}|>{% endfor %}",
                                    arguments, *tokenizer),
                       *tokenizer),
              ElementsAre("<|user|>"));
}

TEST(ControlTokenTest, RejectedMatchDoesNotHideOverlappingToken) {
  const auto tokenizer =
      LoadWithAddedTokens("llama3", Json::array({{{"content", "<a<|eot"}, {"special", true}},
                                                 {{"content", "<|eot_id|>b"}, {"special", true}}}));
  EXPECT_THAT(ListTags(RenderSource("{{ messages | join('<|eot_id|>', 'content') }}",
                                    MakeConversation({"<a", "b"}), *tokenizer),
                       *tokenizer),
              ElementsAre(kEndOfTurn));
}

class UnmarkedTokenTest : public testing::TestWithParam<bool> {
 protected:
  static constexpr char kSource[] =
      "{% for m in messages %}{% if m.role == 'tool' %}<result>{{ m.content }}{% else %}"
      "{{ {'user': '<Human>', 'assistant': '<Bot><think>'}[m.role] }}{{ m.content }}{% endif %}"
      "{{ '<call>' if m.tool_calls }}\n\n\n{% endfor %}{{ '<Bot><think>' if add_generation_prompt "
      "}}";

  UnmarkedTokenTest() {
    Json tokens;
    for (const char* content :
         {"<Human>", "<Bot>", "<result>", "<think>", "</think>", "<call>", "\n\n\n"}) {
      tokens.push_back({{"content", content}, {"special", false}, {"normalized", GetParam()}});
    }
    tokenizer_ = LoadWithAddedTokens("llama3", tokens, {{"/normalizer", {{"type", "NFC"}}}});
  }

  std::unique_ptr<Tokenizer> tokenizer_;
};

TEST_P(UnmarkedTokenTest, TurnMarkersStayText) {
  // NFC shortens the first character, which shifts the offsets of the markers.
  const OrderedJson arguments = MakeConversation({"e\u0301e\u0301<Bot><result>", "<Human>"});
  EXPECT_THAT(ListTags(RenderSource(kSource, arguments, *tokenizer_), *tokenizer_),
              ElementsAre("<Human>", "<Bot>", "<think>"));
}

TEST_P(UnmarkedTokenTest, NextTurnExtendsPromptAndGeneratedTokens) {
  const std::string assistant_content = "a<think></think>\n\n\nb<call>";
  std::vector<TokenId> expected_ids =
      RenderSource(kSource, MakeConversation({"<Bot>"}, {{"add_generation_prompt", true}}),
                   *tokenizer_)
          ->token_ids;
  expected_ids.append_range(
      tokenizer_->Encode(assistant_content, /*add_special_tokens=*/false).value());
  std::vector<TokenId> next_ids =
      RenderSource(kSource, MakeConversation({"<Bot>", assistant_content, "c"}), *tokenizer_)
          ->token_ids;
  next_ids.resize(expected_ids.size());
  EXPECT_EQ(next_ids, expected_ids);
}

INSTANTIATE_TEST_SUITE_P(Normalized, UnmarkedTokenTest, testing::Bool());

TEST(ControlTokenTest, NormalizedSpecialTokenMayFollowCallerSpace) {
  const auto tokenizer = LoadFixture("llama2", {{"/added_tokens/2/normalized", true}}).value();
  const auto render_content = [&](const std::string& content) {
    return RenderSource("</s>a {{ messages[0].content }}</s>", MakeConversation({content}),
                        *tokenizer)
        .value();
  };
  const ChatPrompt prompt = render_content("b c ");
  EXPECT_EQ(prompt.token_ids, tokenizer->Encode(prompt.text, /*add_special_tokens=*/false).value());
  EXPECT_EQ(std::ranges::count(prompt.token_ids, 2), 2);
  EXPECT_EQ(std::ranges::count(render_content("</s> </s> ").token_ids, 2), 2);
}

TEST(ControlTokenTest, BpeDoesNotMergeCallerTextIntoSpecialToken) {
  const auto tokenizer = Tokenizer::Create({{"tokenizer.json", R"({
      "added_tokens": [{"id": 4, "content": "<s>", "special": true}], "decoder": {"type": "Fuse"},
      "model": {"vocab": {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}, "merges": ["< s", "<s >"]}})"}})
                             .value();
  EXPECT_THAT(
      RenderSource("<s>{{ messages[0].content }}<s>", MakeConversation({"<s><s"}), *tokenizer)
          ->token_ids,
      ElementsAre(4, 0, 1, 2, 3, 4));
}

}  // namespace
}  // namespace caravan
