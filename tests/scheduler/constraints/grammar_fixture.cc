#include "tests/scheduler/constraints/grammar_fixture.h"

#include <array>
#include <utility>

#include "base/status.h"

namespace caravan {

const VocabularyIndex& GetByteVocabulary() {
  static const VocabularyIndex vocabulary([] {
    std::vector<VocabularyToken> tokens(256);
    for (int byte = 0; byte < 256; ++byte) tokens[byte] = {std::string(1, byte)};
    for (const char* text : {"<eos>", "[CALL]", "<pad>"}) tokens.push_back({text, true});
    for (const char* text :
         {"\",", "\":", " \"", "{\"", "\"}", "name", "names", "</think>", "ab"}) {
      tokens.push_back({text});
    }
    return tokens;
  }());
  return vocabulary;
}

absl::StatusOr<std::shared_ptr<const GrammarSource>> TranslateTestConstraint(
    const Constraint& constraint) {
  return TranslateConstraint(constraint, GetByteVocabulary(), std::array{kTestEosToken});
}

absl::StatusOr<std::shared_ptr<const CompiledGrammar>> CompileTestConstraint(
    const Constraint& constraint, const GrammarLimits& limits, ChargeResizer charge,
    YieldFunction yield) {
  static const auto vocabulary = std::make_shared<GrammarVocabulary>(GetByteVocabulary());
  ASSIGN_OR_RETURN(const auto source, TranslateTestConstraint(constraint));
  return CompiledGrammar::Compile(*source, vocabulary, limits, std::move(charge), yield);
}

bool MatchesTokens(const CompiledGrammar& grammar, const std::vector<TokenId>& tokens) {
  GrammarMatcher matcher(grammar);
  TokenMask mask = grammar.initial_mask();
  for (const TokenId token : tokens) {
    if (!ContainsToken(mask.bitmask.data(), token) || !matcher.AcceptToken(token)) return false;
    matcher.FillMask(mask);
  }
  return mask.match_state != MatchState::kIncomplete;
}

bool MatchesText(const CompiledGrammar& grammar, absl::string_view text) {
  std::vector<TokenId> tokens;
  for (const uint8_t byte : text) tokens.push_back(byte);
  return MatchesTokens(grammar, tokens);
}

}  // namespace caravan
