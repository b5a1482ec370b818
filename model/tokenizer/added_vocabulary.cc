#include "model/tokenizer/added_vocabulary.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace caravan::tokenizer {

absl::Status AddedVocabulary::AddTokens(std::span<const TokenSpec> specs) {
  TokenId next_id = std::max(vocabulary_.token_count(), GetAddedIdUpperBound());
  for (const TokenSpec& spec : specs) {
    if (spec.content.empty()) continue;
    const std::optional<TokenId> existing_id = FindId(spec.content);
    const TokenId id = existing_id ? *existing_id : next_id++;
    if (spec.IsNormalized()) {
      std::string normalized_content = normalizer_.NormalizeText(spec.content);
      if (normalized_content.empty()) {
        return InvalidArgument("the normalizer deletes the added token \"%s\"", spec.content);
      }
      normalized_content_by_id_[id] = std::move(normalized_content);
    }
    if (spec.special) special_contents_.insert(spec.content);
    id_by_content_[spec.content] = id;
    spec_by_id_[id] = spec;
  }
  return absl::OkStatus();
}

std::optional<TokenId> AddedVocabulary::FindId(absl::string_view content) const {
  const auto entry = id_by_content_.find(content);
  return entry == id_by_content_.end() ? vocabulary_.TokenToId(content) : entry->second;
}

const TokenSpec* AddedVocabulary::FindSpec(absl::string_view content) const {
  const auto entry = id_by_content_.find(content);
  return entry == id_by_content_.end() ? nullptr : &spec_by_id_.at(entry->second);
}

std::vector<AddedToken> AddedVocabulary::ListTokens() const {
  std::vector<AddedToken> tokens;
  tokens.reserve(spec_by_id_.size());
  for (const auto& [id, spec] : spec_by_id_) {
    const auto entry = normalized_content_by_id_.find(id);
    const std::string& decoder_input =
        entry == normalized_content_by_id_.end() ? spec.content : entry->second;
    tokens.push_back({.id = id,
                      .spec = spec,
                      .pattern = spec.IsNormalized() ? decoder_input : spec.content,
                      .decoder_input = decoder_input,
                      .is_special = special_contents_.contains(spec.content),
                      // A special token whose text the normalizer changed is not skipped.
                      .is_skippable = special_contents_.contains(decoder_input)});
  }
  return tokens;
}

TokenId AddedVocabulary::GetIdUpperBound() const {
  return std::max(vocabulary_.id_upper_bound(), GetAddedIdUpperBound());
}

TokenId AddedVocabulary::GetAddedIdUpperBound() const {
  return spec_by_id_.empty() ? 0 : spec_by_id_.rbegin()->first + 1;
}

}  // namespace caravan::tokenizer
