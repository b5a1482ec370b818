#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan::tokenizer {

// GPT-2's byte-level alphabet: maps each byte to one printable code point, such as a space to "Ġ".
std::string BytesToUnicode(absl::string_view bytes);

// The inverse mapping. Returns nullopt if `text` has a code point outside the alphabet.
std::optional<std::string> UnicodeToBytes(absl::string_view text);

}  // namespace caravan::tokenizer
