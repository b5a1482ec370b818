#pragma once

// Writes JSON without building a tree.

#include <generator>
#include <span>
#include <string>

#include "absl/strings/string_view.h"
#include "base/ids.h"

namespace caravan {

// Short strings that concatenate to the output. A large response is produced on demand, so it is
// never entirely in memory, and never occupies the listener's thread for long.
using JsonFragments = std::generator<std::string>;

// Returns the contents of a JSON string, without quotes. Invalid UTF-8 becomes U+FFFD. Unicode line
// separators are escaped, because some clients split an event stream into lines at them.
std::string EscapeJsonText(absl::string_view text);

std::string QuoteJsonText(absl::string_view text);

// Like EscapeJsonText, for valid UTF-8 of any length. `text` must outlive the result.
JsonFragments GenerateEscapedText(absl::string_view text);

JsonFragments GenerateTokenIdArray(std::span<const TokenId> token_ids);

}  // namespace caravan
