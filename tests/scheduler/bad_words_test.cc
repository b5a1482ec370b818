#include <algorithm>
#include <random>
#include <ranges>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "scheduler/bad_words/automaton.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

class TestVocabulary {
 public:
  // A token in angle brackets is special.
  explicit TestVocabulary(const std::vector<std::string>& token_texts)
      : tokens_(MakeTokens(token_texts)), index_(tokens_) {}

  // Returns the banned tokens after `context`, whose first `num_prompt_tokens` are the prompt.
  std::set<std::string> FindBannedTokens(const std::vector<std::string>& words,
                                         const std::vector<std::string>& context = {},
                                         size_t num_prompt_tokens = 0) const {
    std::vector<TokenId> ids;
    ids.reserve(context.size());
    for (const std::string& text : context) {
      ids.push_back(std::ranges::find(tokens_, text, &VocabularyToken::bytes) - tokens_.begin());
    }
    const BadWordAutomaton automaton(words, index_);
    EXPECT_LE(automaton.CountHeapBytes(),
              BadWordAutomaton::EstimateHeapBytes(words, index_.vocab_size()));
    BadWordMatcher matcher(automaton, std::span(ids).first(num_prompt_tokens));
    for (const TokenId id : std::span(ids).subspan(num_prompt_tokens)) matcher.AppendToken(id);

    auto allowed_tokens = std::ranges::to<std::vector>(automaton.allowed_tokens());
    if (matcher.HasCompletions()) matcher.EraseCompletions(allowed_tokens);
    std::set<std::string> banned_tokens;
    for (TokenId id = 0; id < tokens_.size(); ++id) {
      if (!ContainsToken(allowed_tokens.data(), id)) banned_tokens.insert(tokens_[id].bytes);
    }
    return banned_tokens;
  }

 private:
  static std::vector<VocabularyToken> MakeTokens(const std::vector<std::string>& texts) {
    std::vector<VocabularyToken> tokens;
    tokens.reserve(texts.size());
    for (const std::string& text : texts) tokens.push_back({text, text.starts_with('<')});
    return tokens;
  }

  const std::vector<VocabularyToken> tokens_;
  const VocabularyIndex index_;
};

TEST(BadWordsTest, EveryTokenThatMatchesTheWordIsBanned) {
  const TestVocabulary vocabulary(
      {"world", " world", ".world", "“world", "world,", "World", "\n", "\n\n", ".\n", " ", ""});
  EXPECT_THAT(vocabulary.FindBannedTokens({"world"}),
              UnorderedElementsAre("world", " world", ".world", "“world", "world,"));
  EXPECT_THAT(vocabulary.FindBannedTokens({"\n"}), UnorderedElementsAre("\n", "\n\n", ".\n"));
  EXPECT_THAT(vocabulary.FindBannedTokens({" world"}), ElementsAre(" world"));
}

TEST(BadWordsTest, ALongerWordThatContainsTheWordIsAllowed) {
  const TestVocabulary vocabulary(
      {"class", " assume", "éass", "ass1", "cla", " a", "ss", "ssume", "ss."});
  EXPECT_THAT(vocabulary.FindBannedTokens({"ass"}), IsEmpty());
  EXPECT_THAT(vocabulary.FindBannedTokens({"ass"}, {"cla"}), IsEmpty());
  EXPECT_THAT(vocabulary.FindBannedTokens({"ass"}, {" a"}), UnorderedElementsAre("ss", "ss."));
}

TEST(BadWordsTest, AWordMaySpanThePromptAndSplitACharacter) {
  const TestVocabulary vocabulary({" caf", "\xC3", "\xA9", "\xA8", "é", "è", ""});
  EXPECT_THAT(vocabulary.FindBannedTokens({"café"}, {" caf"}, 1), ElementsAre("é"));
  EXPECT_THAT(vocabulary.FindBannedTokens({"café"}, {" caf", "", "\xC3"}, 2), ElementsAre("\xA9"));
}

TEST(BadWordsTest, ASpecialTokenIsBannedOnlyByItsWholeText) {
  const TestVocabulary vocabulary({"</s>", "<s>", "s", "a"});
  EXPECT_THAT(vocabulary.FindBannedTokens({"s", "<", ">"}), ElementsAre("s"));
  EXPECT_THAT(vocabulary.FindBannedTokens({"</s>"}), ElementsAre("</s>"));
  EXPECT_THAT(vocabulary.FindBannedTokens({"a<s>", ">"}, {"a"}), ElementsAre("<s>"));
}

TEST(BadWordsTest, TheLongestWordIsMatchedAfterALongerContext) {
  const TestVocabulary vocabulary({"a", "aa", "b"});
  const std::string word = std::string(1023, 'a') + "b";
  std::vector<std::string> context(2000, "aa");
  EXPECT_THAT(vocabulary.FindBannedTokens({word}, context, 1900), IsEmpty());
  context.emplace_back("a");
  EXPECT_THAT(vocabulary.FindBannedTokens({word}, context, 1900), ElementsAre("b"));
}

// Reference implementation for ASCII: true if a match of `word` ends in the last of `tokens`.
bool CompletesWord(const std::vector<std::string>& tokens, const std::string& word) {
  std::string text;
  std::set<size_t> token_boundaries = {0};
  for (const std::string& token : tokens) token_boundaries.insert((text += token).size());
  const auto is_boundary = [&](size_t offset) {
    return token_boundaries.contains(offset) || !absl::ascii_isalnum(text[offset - 1]) ||
           !absl::ascii_isalnum(text[offset]);
  };
  for (size_t start = 0; start + word.size() <= text.size(); ++start) {
    const size_t end = start + word.size();
    if (end > text.size() - tokens.back().size() && text.substr(start, word.size()) == word &&
        is_boundary(start) && is_boundary(end)) {
      return true;
    }
  }
  return false;
}

TEST(BadWordsTest, RandomWordsAndVocabulariesMatchTheReference) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must be reproducible.
  std::mt19937 generator(1);
  const auto draw_texts = [&](int max_texts, int max_bytes) {
    std::vector<std::string> texts(1 + generator() % max_texts);
    for (std::string& text : texts) {
      text.resize(1 + generator() % max_bytes);
      for (char& byte : text) byte = "aaab ."[generator() % 6];
    }
    return texts;
  };
  int num_context_dependent_trials = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const std::vector<std::string> tokens = draw_texts(80, 5);
    const std::vector<std::string> words = draw_texts(12, 7);
    std::vector<std::string> context(generator() % 40);
    for (std::string& token : context) token = tokens[generator() % tokens.size()];

    std::set<std::string> expected;
    for (const std::string& token : tokens) {
      context.push_back(token);
      for (const std::string& word : words) {
        if (CompletesWord(context, word)) expected.insert(token);
      }
      context.pop_back();
    }
    const TestVocabulary vocabulary(tokens);
    ASSERT_EQ(vocabulary.FindBannedTokens(words, context, generator() % (context.size() + 1)),
              expected)
        << "words " << absl::StrJoin(words, "|") << ", context " << absl::StrJoin(context, "|");
    if (expected != vocabulary.FindBannedTokens(words)) ++num_context_dependent_trials;
  }
  EXPECT_GT(num_context_dependent_trials, 100);
}

}  // namespace
}  // namespace caravan
