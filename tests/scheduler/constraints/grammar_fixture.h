#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/bad_words/vocabulary_index.h"
#include "scheduler/constraints/compiled_grammar.h"

namespace caravan {

// Tokens 0 to 255 are bytes. The special tokens and a few longer tokens follow.
inline constexpr TokenId kTestEosToken = 256;
inline constexpr TokenId kTestMarkerToken = 257;  // "[CALL]"
inline constexpr TokenId kTestPaddingToken = 258;
const VocabularyIndex& GetByteVocabulary();

absl::StatusOr<std::shared_ptr<const GrammarSource>> TranslateTestConstraint(
    const Constraint& constraint);

absl::StatusOr<std::shared_ptr<const CompiledGrammar>> CompileTestConstraint(
    const Constraint& constraint, const GrammarLimits& limits = {}, ChargeResizer charge = nullptr,
    YieldFunction yield = ContinueWithoutYielding);

// True if each mask allows the next of `tokens`, and the output may end after the last one.
bool MatchesTokens(const CompiledGrammar& grammar, const std::vector<TokenId>& tokens);

// MatchesTokens, with one token for each byte.
bool MatchesText(const CompiledGrammar& grammar, absl::string_view text);

}  // namespace caravan
