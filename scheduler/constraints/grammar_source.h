#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ids.h"
#include "scheduler/constraints/constraint.h"

namespace caravan {

class VocabularyIndex;

// The total size of a constraint's texts and choices.
inline constexpr int kMaxConstraintBytes = 256 << 10;

// A validated constraint, translated to one grammar in xgrammar's EBNF.
struct GrammarSource {
  std::string field;  // The request's field, for error messages.
  std::string ebnf;
  std::string digest;                  // The SHA-256 of `ebnf`.
  std::vector<TokenId> marker_tokens;  // The special tokens that the grammar names.
  const VocabularyIndex* vocabulary = nullptr;
  std::vector<TokenId> eos_tokens;
};

// An upper bound of the memory that TranslateConstraint allocates.
int64_t EstimateTranslationBytes(const Constraint& constraint);

// Validates `constraint` and translates it, in time that the size limits bound. An error is
// INVALID_ARGUMENT and names the field, and for a schema also the keyword and its path.
// `vocabulary` must outlive the result.
absl::StatusOr<std::shared_ptr<const GrammarSource>> TranslateConstraint(
    const Constraint& constraint, const VocabularyIndex& vocabulary,
    std::span<const TokenId> eos_tokens);

}  // namespace caravan
