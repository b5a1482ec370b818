#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "scheduler/constraints/grammar_builder.h"

namespace caravan {

// The limit on one regular expression.
inline constexpr int kMaxRegexBytes = 64 << 10;

// The syntax tree of a regular expression.
struct Regex {
  enum class Kind : uint8_t { kCharacter, kSequence, kChoice, kRepeat, kStartAnchor, kEndAnchor };

  Kind kind = Kind::kSequence;
  CharacterSet characters;
  std::vector<Regex> children;
  int min_count = 1;
  int max_count = 1;
};

enum class RegexMode {
  kFullMatch,
  kSearch,  // Any text may precede and follow a match, except at an anchor.
};

// Parses the regular subset of ECMAScript's syntax. `pattern` must be valid UTF-8. The result
// matches whole texts, and has no anchors.
absl::StatusOr<Regex> ParseRegex(absl::string_view pattern, RegexMode mode);

// Changes the repetition counts of `regex` so that it matches only texts of `min_length` to
// `max_length` characters. Returns false if the counts cannot express that.
bool RestrictRegexLength(int min_length, int max_length, Regex& regex);

// `add_character` adds the expression for one character of a set.
ExpressionId AddRegex(const Regex& regex,
                      absl::FunctionRef<ExpressionId(const CharacterSet&)> add_character,
                      GrammarBuilder& builder);

}  // namespace caravan
