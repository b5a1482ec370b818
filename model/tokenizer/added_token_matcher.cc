#include "model/tokenizer/added_token_matcher.h"

#include <algorithm>
#include <cstdint>

#include "base/status.h"
#include "base/utf8.h"

namespace caravan::tokenizer {
namespace {

bool IsWhitespace(absl::string_view character) {
  static const Regex kWhitespace = *Regex::Compile(R"(\s)");
  return kWhitespace.HasMatch(character);
}

bool IsWordCharacter(absl::string_view character) {
  static const Regex kWord = *Regex::Compile(R"([\p{L}\p{M}\d\p{Pc}\p{Alpha}\p{Join_Control}])");
  return kWord.HasMatch(character);
}

bool IsAdjacentToWord(absl::string_view preceding_text, absl::string_view following_text) {
  return (!preceding_text.empty() && IsWordCharacter(GetLastCharacter(preceding_text))) ||
         (!following_text.empty() && IsWordCharacter(GetFirstCharacter(following_text)));
}

size_t SkipWhitespaceForward(absl::string_view text, size_t position) {
  while (position < text.size() && IsWhitespace(GetFirstCharacter(text.substr(position)))) {
    position += GetUtf8CharacterLength(text[position]);
  }
  return position;
}

size_t SkipWhitespaceBackward(absl::string_view text, size_t position, size_t min_position) {
  while (position > min_position && IsWhitespace(GetLastCharacter(text.substr(0, position)))) {
    position -= GetLastCharacter(text.substr(0, position)).size();
  }
  return std::max(position, min_position);
}

}  // namespace

AddedTokenMatcher::AddedTokenMatcher(const std::vector<AddedToken>& tokens, bool normalized,
                                     bool split_special_tokens)
    : split_special_tokens_(split_special_tokens) {
  for (const AddedToken& token : tokens) {
    if (token.spec.IsNormalized() != normalized) continue;
    int node = 0;
    for (const char byte : token.pattern) {
      node = trie_edges_.try_emplace({node, byte}, trie_edges_.size() + 1).first->second;
    }
    token_by_node_.emplace(node, token);
    is_first_byte_[static_cast<uint8_t>(token.pattern.front())] = true;
  }
}

absl::Status AddedTokenMatcher::SplitText(absl::string_view text, const ControlTokenGuard& guard,
                                          std::vector<TokenId>& token_ids,
                                          SegmentCallback on_segment) const {
  // As in Hugging Face, the scan continues inside whitespace that strip_right consumed, so
  // `emitted_end` may exceed `position`.
  size_t emitted_end = 0;
  size_t stripped_end = 0;
  for (size_t position = 0; position < text.size() && !trie_edges_.empty();) {
    const auto can_start_match = [this](uint8_t byte) { return is_first_byte_[byte]; };
    position = std::find_if(text.begin() + position, text.end(), can_start_match) - text.begin();
    const AddedToken* token = MatchLongestToken(text, position, guard);
    if (token == nullptr) {
      ++position;
      continue;
    }
    size_t start = position;
    position += token->pattern.size();
    size_t end = position;
    if (split_special_tokens_ && token->is_special) continue;
    const TokenSpec& spec = token->spec;
    if (spec.single_word && IsAdjacentToWord(text.substr(0, start), text.substr(end))) continue;
    if (spec.strip_left) start = SkipWhitespaceBackward(text, start, emitted_end);
    if (spec.strip_right) {
      end = stripped_end = SkipWhitespaceForward(text, std::max(end, stripped_end));
    }
    if (emitted_end < start) {
      RETURN_IF_ERROR(on_segment(text.substr(emitted_end, start - emitted_end)));
    }
    if (start < end) token_ids.push_back(token->id);
    emitted_end = end;
  }
  return emitted_end < text.size() ? on_segment(text.substr(emitted_end)) : absl::OkStatus();
}

bool AddedTokenMatcher::HasControlToken(const ControlTokenGuard& guard) const {
  return std::ranges::any_of(token_by_node_,
                             [&](const auto& entry) { return guard.IsControlToken(entry.second); });
}

const AddedToken* AddedTokenMatcher::MatchLongestToken(absl::string_view text, size_t offset,
                                                       const ControlTokenGuard& guard) const {
  const AddedToken* longest_match = nullptr;
  int node = 0;
  for (const char byte : text.substr(offset)) {
    const auto edge = trie_edges_.find({node, byte});
    if (edge == trie_edges_.end()) break;
    node = edge->second;
    const auto token = token_by_node_.find(node);
    if (token != token_by_node_.end() && guard.AllowsMatch(token->second, offset)) {
      longest_match = &token->second;
    }
  }
  return longest_match;
}

}  // namespace caravan::tokenizer
