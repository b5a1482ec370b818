#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "base/ids.h"
#include "base/json_node.h"

namespace caravan::tokenizer {

// The special tokens that are inserted before and after an encoded text.
struct PostProcessor {
  static absl::StatusOr<PostProcessor> Parse(const JsonNode& node, int vocab_size);

  std::vector<TokenId> prefix_ids;
  std::vector<TokenId> suffix_ids;
};

}  // namespace caravan::tokenizer
