#include "model/tokenizer/vocabulary.h"

#include "base/json.h"

namespace caravan::tokenizer {

absl::StatusOr<Vocabulary> Vocabulary::Parse(const JsonNode& node) {
  if (!node.json().is_object() || node.json().empty()) {
    return node.MakeError("expected a non-empty object that maps tokens to ids");
  }
  const auto& entries = node.json().get_ref<const Json::object_t&>();

  Vocabulary vocabulary;
  for (const auto& [token, id] : entries) {
    vocabulary.storage_.append_range(token);
  }
  vocabulary.id_by_token_.reserve(entries.size());
  vocabulary.token_by_id_.reserve(entries.size());

  const char* stored_token = vocabulary.storage_.data();
  for (const auto& [token, value] : entries) {
    const absl::StatusOr<TokenId> id = JsonNode(value).GetInt(0, kMaxTokenId);
    if (!id.ok()) return node.MakeError("the id of \"%s\": %s", token, id.status().message());
    if (token.empty()) return node.MakeError("the token with id %d is empty", *id);
    if (const absl::string_view existing_token = vocabulary.IdToToken(*id);
        !existing_token.empty()) {
      return node.MakeError("\"%s\" and \"%s\" both have id %d", existing_token, token, *id);
    }
    if (*id >= vocabulary.id_upper_bound()) vocabulary.token_by_id_.resize(*id + 1);
    vocabulary.token_by_id_[*id] = {stored_token, token.size()};
    vocabulary.id_by_token_.emplace(vocabulary.token_by_id_[*id], *id);
    stored_token += token.size();
  }
  return vocabulary;
}

}  // namespace caravan::tokenizer
