#pragma once

#include <array>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "model/tokenizer/added_vocabulary.h"
#include "model/tokenizer/control_token_guard.h"
#include "model/tokenizer/regex.h"

namespace caravan::tokenizer {

class AddedTokenMatcher {
 public:
  // Matches the subset of `tokens` for which IsNormalized() equals `normalized`. If
  // `split_special_tokens` is true, a match of a special token is left in the text.
  AddedTokenMatcher(const std::vector<AddedToken>& tokens, bool normalized,
                    bool split_special_tokens);

  // Scans `text` for the leftmost-longest matches that `guard` allows. In text order, appends each
  // match to `token_ids` and passes each non-empty gap to `on_segment` as a view of `text`.
  absl::Status SplitText(absl::string_view text, const ControlTokenGuard& guard,
                         std::vector<TokenId>& token_ids, SegmentCallback on_segment) const;

  bool HasControlToken(const ControlTokenGuard& guard) const;

 private:
  const AddedToken* MatchLongestToken(absl::string_view text, size_t offset,
                                      const ControlTokenGuard& guard) const;

  // A byte trie whose root is node 0. Maps (parent node, byte) to the child node.
  absl::flat_hash_map<std::pair<int, char>, int> trie_edges_;
  absl::flat_hash_map<int, AddedToken> token_by_node_;
  std::array<bool, 256> is_first_byte_{};
  bool split_special_tokens_;
};

}  // namespace caravan::tokenizer
