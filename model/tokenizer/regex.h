#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "model/tokenizer/ascii_matchers.h"

struct pcre2_real_code_8;

namespace caravan::tokenizer {

// Receives the segments of a text in order. An error stops the split and is propagated.
using SegmentCallback = absl::FunctionRef<absl::Status(absl::string_view segment)>;

// Executes a pattern in the syntax of Oniguruma, Hugging Face's regex engine, with PCRE2.
// Thread-safe and cheap to copy. The caller must ensure that `text` is valid UTF-8.
class Regex {
 public:
  static absl::StatusOr<Regex> Compile(absl::string_view pattern);

  // Returns a pattern that matches exactly `text`.
  static std::string EscapeLiteral(absl::string_view text);

  bool HasMatch(absl::string_view text) const;

  // Passes the byte offsets of each match to `on_match`, in order. An empty match is included
  // unless it is adjacent to the previous match.
  absl::Status ForEachMatch(
      absl::string_view text,
      absl::FunctionRef<absl::Status(size_t start, size_t end)> on_match) const;

  // Splits `text` at the start and end of every match. Empty segments are omitted.
  absl::Status SplitText(absl::string_view text, SegmentCallback on_segment) const;

 private:
  Regex(std::shared_ptr<pcre2_real_code_8> code, AsciiMatcher ascii_matcher)
      : code_(std::move(code)), ascii_matcher_(ascii_matcher) {}

  std::shared_ptr<pcre2_real_code_8> code_;
  AsciiMatcher ascii_matcher_;
};

}  // namespace caravan::tokenizer
