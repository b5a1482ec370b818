#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "scheduler/constraints/character_set.h"

namespace caravan {

struct RepeatCounts {
  int min_count;
  int max_count;  // May be kUnboundedCount.
};

// Scans the syntax that regular expressions and GBNF share: escapes, classes and quantifiers.
class PatternScanner {
 public:
  // `text` must be valid UTF-8, and must outlive the scanner.
  explicit PatternScanner(absl::string_view text) : text_(text), remaining_text_(text) {}

  absl::string_view remaining_text() const { return remaining_text_; }
  bool is_at_end() const { return remaining_text_.empty(); }
  bool StartsWith(absl::string_view prefix) const;

  void SkipBytes(size_t num_bytes) { remaining_text_.remove_prefix(num_bytes); }
  bool ConsumePrefix(absl::string_view prefix);

  // Consumes a character, or an escape for one character.
  absl::StatusOr<char32_t> ScanCodePoint();

  // Like ScanCodePoint, but also accepts \d, \w, \s and their complements.
  absl::StatusOr<CharacterSet> ScanCharacters();

  // Consumes the rest of a class, after its opening bracket.
  absl::StatusOr<CharacterSet> ScanCharacterClass();

  // Consumes *, +, ?, {m}, {m,}, {,n} or {m,n}. Returns nullopt if none is next.
  absl::StatusOr<std::optional<RepeatCounts>> ScanQuantifier();

  // INVALID_ARGUMENT, with the current line and column.
  absl::Status CreateError(absl::string_view message) const;

 private:
  absl::StatusOr<char32_t> ScanHexDigits(size_t num_digits);
  absl::StatusOr<char32_t> ScanUnicodeEscape();
  absl::StatusOr<int> ParseCount(absl::string_view digits, int default_count) const;

  const absl::string_view text_;
  absl::string_view remaining_text_;
};

// Returns the UTF-8 of `code_point`, which must not be a surrogate.
std::string EncodeCodePoint(char32_t code_point);

}  // namespace caravan
