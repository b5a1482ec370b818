#include "tests/scheduler/constraints/language_expectations.h"

namespace caravan {
namespace {

using enum Constraint::Kind;

TEST(RegexConstraintTest, MatchesTheWholeOutput) {
  ExpectLanguage({kRegex, R"((?:ab|c)+\d{2,3})"}, {"ab12", "cabc123"},
                 {"12", "ab1", "ab1234", "xab12"});
  ExpectLanguage({kRegex, R"(^(?P<sign>-)?[^\s"a-c]*?\.$|^x{,2}$)"}, {"-é.", ".", "", "xx"},
                 {"a.", " .", "\".", "xxx"});
  ExpectLanguage({kRegex, R"([\u4e00-\u9fff]\uD83D\uDE00\x41{|a.b|\0)"},
                 {"中😀A{", "a中b", std::string(1, '\0')}, {"a😀A{", "a\nb"});
}

TEST(RegexConstraintTest, CountsTheCharactersOfLongRepetitions) {
  for (const std::string suffix : {"", "!"}) {
    ExpectLanguage({kRegex, "[a-z]{130,140}" + suffix},
                   {std::string(130, 'a') + suffix, std::string(140, 'z') + suffix},
                   {std::string(129, 'a') + suffix, std::string(141, 'a') + suffix,
                    std::string(130, 'a') + "é" + suffix, std::string(130, 'a') + "A" + suffix});
  }
}

TEST(RegexConstraintTest, ACharacterClassMatchesOnlyValidUtf8) {
  ExpectLanguage({kRegex, "[^a]"},
                 {"\u0080", "\u0800", "\uD7FF", "\uE000", "\U00010000", "\U0010FFFF"},
                 {"\x80", "\xC0\x80", "\xE0\x80\x80", "\xED\xA0\x80", "\xF0\x80\x80\x80",
                  "\xF4\x90\x80\x80", "\xFF"});
}

TEST(RegexConstraintTest, AnErrorNamesTheConstructAndItsColumn) {
  ExpectTranslationError(
      {.kind = kRegex, .text = "a(?=b)", .field = "constraint.regex"},
      "constraint.regex: the lookaround (?= is not supported (line 1, column 3)");
  ExpectTranslationError({kRegex, R"((a)\1)"}, R"(the escape \1 is not supported)");
  ExpectTranslationError({kRegex, R"(\p{L})"}, R"(the escape \p is not supported)");
  ExpectTranslationError({kRegex, "(?i)a"}, "inline flags");
  ExpectTranslationError({kRegex, "a^b"}, "^ is supported only at the start");
  ExpectTranslationError({kRegex, "(a$)b"}, "$ is supported only at the end");
  ExpectTranslationError({kRegex, "(a"}, "expected \")\"");
  ExpectTranslationError({kRegex, "a)"}, "has no matching");
  ExpectTranslationError({kRegex, "[a"}, "expected \"]\"");
  ExpectTranslationError({kRegex, "[z-a]"}, "ends before its start");
  ExpectTranslationError({kRegex, "a**"}, "nothing to repeat");
  ExpectTranslationError({kRegex, "a{3,2}"}, "the minimum count 3 exceeds the maximum 2");
  ExpectTranslationError({kRegex, "a\xFF"}, "UTF-8");
  ExpectTranslationError({kRegex, ""}, "is empty");
}

TEST(GrammarConstraintTest, SupportsRecursionCommentsAndAnyLineEnding) {
  for (const std::string line_end : {"\n", "\r\n", "\r"}) {
    ExpectLanguage(
        {kGrammar, absl::StrCat("\uFEFF# Sums", line_end, R"(root ::= root "+" term |)", line_end,
                                "  term # The last one", line_end,
                                R"g(term ::= [0-9]{1,2} | "(" root ")" | "\"\u00e9")g", line_end)},
        {"1", "(1+22)+3", "\"é"}, {"", "1+", "123", "(1"});
  }
}

TEST(GrammarConstraintTest, AnAlternativeThatCannotEndIsNeverStarted) {
  const auto grammar =
      CompileTestConstraint({kGrammar, "root ::= loop | \"b\"\nloop ::= \"a\" loop"});
  ASSERT_OK(grammar);
  EXPECT_FALSE(ContainsToken((*grammar)->initial_mask().bitmask.data(), 'a'));
  EXPECT_TRUE(MatchesText(**grammar, "b"));
  ExpectTranslationError({kGrammar, "root ::= \"a\" root"}, "no finite text matches");
}

TEST(GrammarConstraintTest, AnErrorNamesTheRuleOrThePosition) {
  ExpectTranslationError({kGrammar, "start ::= \"a\""}, "the rule root is not defined");
  ExpectTranslationError({kGrammar, "root ::= a"}, "the rule a is not defined");
  ExpectTranslationError({kGrammar, "root ::= \"a\"\nroot ::= \"b\""}, "root is defined twice");
  ExpectTranslationError({kGrammar, "root ::= a\na ::= \"b\n"},
                         "no closing quote (line 2, column 9)");
  ExpectTranslationError({kGrammar, "root[temperature=2] ::= \"a\""}, "expected a rule's name");
  ExpectTranslationError({kGrammar, "root ::= Token(256)"}, "is not defined");
}

TEST(ConstraintLimitTest, TranslationRejectsExcessiveSizesDepthsAndCounts) {
  const std::string nested = std::string(1000, '(') + "\"a\"" + std::string(1000, ')');
  ExpectTranslationError({kRegex, nested}, "nested deeper than 64");
  ExpectTranslationError({kGrammar, "root ::= " + nested}, "nested deeper than 64");
  ExpectTranslationError({kRegex, "a{99999999999}"}, "must be from 0 to 262144");
  ExpectTranslationError({kRegex, "b|((a{1000}){1000}){1000}"}, "requires a text of 1000000");
  ExpectTranslationError({kRegex, std::string(70'000, 'a')}, "the limit is 65536");
  ExpectTranslationError({kGrammar, std::string(300'000, ' ')}, "the limit is 262144");
}

TEST(ChoicesConstraintTest, EachChoiceIsLiteralText) {
  ExpectLanguage({.kind = kChoices, .choices = {"a", "a|b", "\"\\\n", "", "é*", "[CALL]"}},
                 {"a", "a|b", "\"\\\n", "", "é*", "[CALL]"}, {"b", "a|", "éé"});
  ExpectTranslationError({kChoices}, "the list of choices is empty");
  ExpectTranslationError({.kind = kChoices, .choices = {"a", "\xFF"}}, "choice 1");
}

TEST(ComposedConstraintTest, AppliesASchemaOnlyAfterAReasoningBlock) {
  const Constraint reasoning = {
      .kind = kOptional,
      .children = {{kMarker, "<think>"}, {kUntilMarker, "</think>"}, {kWhitespace}}};
  ExpectLanguage(
      {.kind = kSequence, .children = {reasoning, {kJsonSchema, R"({"type": "boolean"})"}}},
      {"true", "<think></think>false", "<think>a </ {\" <</think>\n\ntrue"},
      {"<think>true", "<think></think>x</think>true", "<think></think>     true", "x"});
}

TEST(ComposedConstraintTest, ASpecialTokenIsAllowedOnlyAsAMarker) {
  const Constraint call = {.kind = kZeroOrMore, .children = {{kMarker, "[CALL]"}, {kLiteral, "f"}}};
  const auto grammar =
      CompileTestConstraint({.kind = kSequence, .children = {{kRegex, "[^f]*"}, call}});
  ASSERT_OK(grammar);
  EXPECT_TRUE(MatchesTokens(**grammar, {'x', kTestMarkerToken, 'f', kTestMarkerToken, 'f'}));
  EXPECT_FALSE(MatchesTokens(**grammar, {kTestMarkerToken}));
  EXPECT_FALSE(MatchesText(**grammar, "[CALL]f"));
  for (const TokenId token : {kTestEosToken, kTestPaddingToken}) {
    EXPECT_FALSE(MatchesTokens(**grammar, {token}));
  }
}

TEST(ComposedConstraintTest, FreeTextEndsAtItsMarker) {
  for (const std::string marker : {"[CALL]", "<call>"}) {
    const Constraint call = {.kind = kOptional, .children = {{kMarker, marker}, {kLiteral, "f"}}};
    const auto grammar = CompileTestConstraint(
        {.kind = kSequence, .children = {{kTextWithoutMarker, marker}, call}});
    ASSERT_OK(grammar);
    const auto matches_call = [&](char name) {
      return marker == "[CALL]" ? MatchesTokens(**grammar, {'x', kTestMarkerToken, name})
                                : MatchesText(**grammar, "x" + marker + name);
    };
    EXPECT_TRUE(MatchesText(**grammar, "any <text>"));
    EXPECT_TRUE(matches_call('f'));
    EXPECT_FALSE(matches_call('g'));
    EXPECT_FALSE(MatchesTokens(**grammar, {'x', kTestPaddingToken}));
  }
}

TEST(ComposedConstraintTest, AnErrorNamesTheInnermostField) {
  const Constraint tool = {.kind = kJsonSchema, .text = R"({"not": {}})", .field = "tools[1]"};
  ExpectTranslationError(
      {.kind = kAlternatives, .children = {{kLiteral, "a"}, tool}, .field = "tool_choice"},
      "tools[1]: #/not cannot be enforced");
}

TEST(GrammarVocabularyTest, SplitsBytesIntoTheLongestTokens) {
  const GrammarVocabulary vocabulary(GetByteVocabulary());
  std::vector<std::string> token_texts;
  for (const TokenId token : vocabulary.SplitIntoTokens(R"({"namez": "nam)", 7)) {
    token_texts.emplace_back(vocabulary.GetTokenBytes(token));
  }
  EXPECT_THAT(token_texts, testing::ElementsAre("{\"", "name", "z", "\":", " \"", "n", "a"));
}

}  // namespace
}  // namespace caravan
