#include "scheduler/bad_words/vocabulary_index.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

namespace caravan {
namespace {

// The categories of letters, marks and numbers are consecutive.
bool IsWordCharacter(utf8proc_int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NO;
}

}  // namespace

std::vector<bool> FindWordBoundaries(absl::string_view text) {
  std::vector<bool> is_boundary(text.size());
  bool follows_word_character = false;
  for (size_t offset = 0; offset < text.size();) {
    utf8proc_int32_t code_point = 0;
    const utf8proc_ssize_t num_bytes =  // Negative for an invalid or incomplete character.
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + offset),
                         text.size() - offset, &code_point);
    const bool is_word_character = num_bytes > 0 && IsWordCharacter(code_point);
    is_boundary[offset] = !follows_word_character || !is_word_character;
    follows_word_character = is_word_character;
    offset += std::max<utf8proc_ssize_t>(num_bytes, 1);
  }
  return is_boundary;
}

VocabularyIndex::VocabularyIndex(std::span<const VocabularyToken> tokens) : token_offsets_{0} {
  for (const VocabularyToken& token : tokens) {
    if (token.is_special) special_tokens_.push_back(vocab_size());
    bytes_ += token.bytes;
    is_word_boundary_.append_range(FindWordBoundaries(token.bytes));
    token_offsets_.push_back(std::ssize(bytes_));
    max_token_bytes_ = std::max<int>(max_token_bytes_, token.bytes.size());
  }
  IndexSubstrings(tokens);
  BuildPrefixBitmasks();
}

void VocabularyIndex::IndexSubstrings(std::span<const VocabularyToken> tokens) {
  std::vector<CsrLists::Entry> prefix_entries;
  std::vector<CsrLists::Entry> infix_entries;
  std::vector<TokenId> last_token_by_substring;  // Lists a token once for a repeated substring.
  std::vector<int> boundaries;
  substring_ids_.reserve(tokens.size());
  for (TokenId token = 0; token < vocab_size(); ++token) {
    const absl::string_view bytes = GetTokenBytes(token);
    boundaries.clear();
    for (int offset = 0; offset < bytes.size(); ++offset) {
      if (offset == 0 || (!tokens[token].is_special && IsWordBoundary(token, offset))) {
        boundaries.push_back(offset);
      }
    }
    boundaries.push_back(bytes.size());
    for (auto start = boundaries.begin(); start != boundaries.end(); ++start) {
      for (const int end : std::span(start + 1, boundaries.end())) {
        const auto [entry, is_new] =
            substring_ids_.try_emplace(bytes.substr(*start, end - *start), num_substrings());
        const SubstringId id = entry->second;
        if (is_new) {
          last_token_by_substring.push_back(token);
        } else if (std::exchange(last_token_by_substring[id], token) == token) {
          continue;
        }
        (*start == 0 ? prefix_entries : infix_entries).push_back({id, token});
      }
    }
  }
  tokens_by_prefix_ = CsrLists(num_substrings(), prefix_entries);
  tokens_by_infix_ = CsrLists(num_substrings(), infix_entries);
}

// A vector instruction clears four words in the time that it takes to erase one token.
bool VocabularyIndex::UsesBitmask(SubstringId prefix) const {
  return std::ssize(tokens_by_prefix_[prefix]) > CeilDiv(GetBitmaskWordCount(vocab_size()), 4);
}

void VocabularyIndex::BuildPrefixBitmasks() {
  for (SubstringId prefix = 0; prefix < num_substrings(); ++prefix) {
    if (!UsesBitmask(prefix)) continue;
    std::vector<BitmaskWord>& bitmask = bitmasks_by_prefix_[prefix];
    bitmask.resize(GetBitmaskWordCount(vocab_size()));
    for (const TokenId token : tokens_by_prefix_[prefix]) InsertToken(bitmask.data(), token);
  }
}

std::optional<VocabularyIndex::SubstringId> VocabularyIndex::FindPrefix(
    absl::string_view prefix) const {
  const auto entry = substring_ids_.find(prefix);
  if (entry == substring_ids_.end() || tokens_by_prefix_[entry->second].empty()) {
    return std::nullopt;
  }
  return entry->second;
}

void VocabularyIndex::EraseTokensWithPrefix(SubstringId prefix,
                                            std::span<BitmaskWord> bitmask) const {
  if (UsesBitmask(prefix)) {
    std::ranges::transform(bitmask, bitmasks_by_prefix_.at(prefix), bitmask.begin(),
                           [](BitmaskWord word, BitmaskWord erased) { return word & ~erased; });
  } else {
    for (const TokenId token : tokens_by_prefix_[prefix]) EraseToken(bitmask.data(), token);
  }
}

void VocabularyIndex::EraseTokensContaining(absl::string_view substring,
                                            std::span<BitmaskWord> bitmask) const {
  const auto entry = substring_ids_.find(substring);
  if (entry == substring_ids_.end()) return;
  EraseTokensWithPrefix(entry->second, bitmask);
  for (const TokenId token : tokens_by_infix_[entry->second]) EraseToken(bitmask.data(), token);
}

}  // namespace caravan
