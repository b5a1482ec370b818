#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json_node.h"

namespace caravan::tokenizer {

// The declaration of an added token: a token that is matched literally in the text, before
// pre-tokenization and BPE.
struct TokenSpec {
  // A declaration that is only a string is a special token.
  static TokenSpec FromString(absl::string_view content) {
    return {.content = std::string(content), .special = true, .is_string = true};
  }

  // Accepts a string, or an object with "content" and any of the flags.
  static absl::StatusOr<TokenSpec> Parse(const JsonNode& node);

  // True if the token is matched against the normalized text instead of the raw text.
  bool IsNormalized() const { return normalized.value_or(!special); }

  // Compares the content and the flags.
  bool operator==(const TokenSpec& other) const;

  std::string content;
  bool special = false;
  std::optional<bool> normalized;
  bool single_word = false;  // Matches only if neither adjacent character is a word character.
  bool strip_left = false;   // The match consumes the adjacent whitespace on that side.
  bool strip_right = false;
  bool is_string = false;  // Declared as a string instead of an object.
};

}  // namespace caravan::tokenizer
