#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "base/json_node.h"

namespace caravan::tokenizer {

// Limits the size of the tables that are indexed by id.
inline constexpr TokenId kMaxTokenId = (1 << 22) - 1;

// Maps between ids and the token strings in tokenizer.json. Ids need not be contiguous.
class Vocabulary {
 public:
  static absl::StatusOr<Vocabulary> Parse(const JsonNode& node);

  Vocabulary(Vocabulary&&) = default;
  Vocabulary& operator=(Vocabulary&&) = default;

  std::optional<TokenId> TokenToId(absl::string_view token) const {
    const auto entry = id_by_token_.find(token);
    return entry == id_by_token_.end() ? std::nullopt : std::optional(entry->second);
  }

  // Returns an empty string if `id` is unassigned.
  absl::string_view IdToToken(TokenId id) const {
    return id >= 0 && id < id_upper_bound() ? token_by_id_[id] : absl::string_view();
  }

  int token_count() const { return id_by_token_.size(); }
  TokenId id_upper_bound() const { return token_by_id_.size(); }

 private:
  Vocabulary() = default;

  std::vector<char> storage_;  // The bytes of all tokens. A move keeps the string_views valid.
  std::vector<absl::string_view> token_by_id_;
  absl::flat_hash_map<absl::string_view, TokenId> id_by_token_;
};

}  // namespace caravan::tokenizer
