#pragma once

// The most common pre-tokenizer patterns, and specialized matchers for them that are several times
// faster than PCRE2 on ASCII text.

#include <cstddef>

#include "absl/strings/string_view.h"

namespace caravan::tokenizer {

// The pattern that ByteLevel applies if "use_regex" is true.
inline constexpr absl::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr absl::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr absl::string_view kQwenPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// The Digits pre-tokenizer uses Rust's Unicode tables instead of Oniguruma's, so it also matches
// the numeric characters added in Unicode 17.
inline constexpr absl::string_view kDigitPattern =
    "[\\p{N}\U00011DE0-\U00011DE9\U00016FF4-\U00016FF6]";

// Returns the length of the first segment of `text`: either a match or the gap before the next one.
// Returns 0 if the length may depend on a non-ASCII character. `text` must not be empty.
using AsciiMatcher = size_t (*)(absl::string_view text);

// Returns nullptr unless `pattern` is one of the above.
AsciiMatcher FindAsciiMatcher(absl::string_view pattern);

}  // namespace caravan::tokenizer
