#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace caravan {

struct NumberedLine {
  int line_number;         // 1-based; blank lines are counted.
  absl::string_view text;  // Without a leading byte-order mark or trailing whitespace.
};

// Accepts LF, CRLF and CR line endings. The result points into `text`.
std::vector<NumberedLine> SplitNonBlankLines(absl::string_view text);

// Replaces control characters, Unicode line and paragraph separators, and invalid UTF-8 bytes with
// C escapes, so that the result cannot inject log lines or terminal escape sequences.
std::string EscapeControlCharacters(absl::string_view text);

}  // namespace caravan
