#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "model/tokenizer/bpe.h"
#include "model/tokenizer/pre_tokenizer.h"

namespace caravan::tokenizer {

// Encodes the words of one text into `token_ids`, and caches the result for repeated words. The
// cache is not shared between texts, so it cannot be a timing side channel between requests.
class WordEncoder {
 public:
  WordEncoder(const PreTokenizer& pre_tokenizer, const Bpe& model, size_t text_bytes,
              std::vector<TokenId>& token_ids);

  // `word` must not be empty. Its tokens may be buffered until Flush.
  void AddWord(absl::string_view word);
  void Flush();

 private:
  static constexpr size_t kLookupBatchSize = 64;

  // Up to 15 bytes of text, zero padding, and the length in the last byte.
  using ShortWord = std::array<char, 16>;

  // A word's tokens in `token_ids_`.
  struct TokenRange {
    uint32_t offset;
    uint32_t num_tokens;     // 0 if the word is not cached.
    TokenId first_token_id;  // Most words are one token, so this copy avoids a memory access.
  };

  struct CacheEntry {
    ShortWord word;
    TokenRange range;
  };

  void AddLongWord(absl::string_view word);
  // Copies the tokens in `range`. If range.num_tokens is 0, encodes `word` and sets `range`.
  void AppendTokens(absl::string_view word, TokenRange& range);
  TokenRange EncodeWord(absl::string_view word);

  const PreTokenizer& pre_tokenizer_;
  const Bpe& model_;
  std::vector<TokenId>& token_ids_;
  SymbolMerger merger_;

  // Short words are looked up in batches, so that their CPU cache misses overlap.
  std::array<ShortWord, kLookupBatchSize> pending_words_;
  size_t num_pending_words_ = 0;
  // Two-way set-associative, with the most recently used entry first in each set. A hash collision
  // therefore costs no more than a miss.
  std::vector<CacheEntry> short_word_cache_;
  absl::flat_hash_map<std::string, TokenRange> long_word_cache_;
};

}  // namespace caravan::tokenizer
