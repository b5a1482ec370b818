#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "model/tokenizer/tokenizer.h"

namespace caravan {

struct TokenizerZip {
  std::string bytes;
  std::string sha256_hex;
};

// Returns a zip archive of `files`, with which a router applies the chat template and tokenizes.
absl::StatusOr<TokenizerZip> CreateTokenizerZip(const TokenizerFiles& files);

}  // namespace caravan
