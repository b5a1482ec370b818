#include "model/tokenizer/word_encoder.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/hash/hash.h"

namespace caravan::tokenizer {
namespace {

constexpr size_t kMaxCachedWordBytes = 128;
constexpr size_t kMaxCachedWords = 1 << 15;

// Overlapping copies need one size-dependent branch, whereas memcpy has three.
void CopyUpTo16Bytes(absl::string_view source, char* destination) {
  const size_t size = source.size();
  if (size < 4) {
    destination[0] = source[0];
    destination[size / 2] = source[size / 2];
    destination[size - 1] = source[size - 1];
    return;
  }
  const size_t inner_offset = std::min<size_t>(size - 4, 4);
  const auto copy_four_bytes = [&](size_t offset) {
    std::memcpy(destination + offset, source.data() + offset, 4);
  };
  copy_four_bytes(0);
  copy_four_bytes(inner_offset);
  copy_four_bytes(size - 4 - inner_offset);
  copy_four_bytes(size - 4);
}

}  // namespace

WordEncoder::WordEncoder(const PreTokenizer& pre_tokenizer, const Bpe& model, size_t text_bytes,
                         std::vector<TokenId>& token_ids)
    : pre_tokenizer_(pre_tokenizer),
      model_(model),
      token_ids_(token_ids),
      merger_(model.merge_table()),
      short_word_cache_(std::bit_ceil(std::min(text_bytes / 4 + 2, kMaxCachedWords))) {}

void WordEncoder::AddWord(absl::string_view word) {
  if (word.size() >= sizeof(ShortWord)) return AddLongWord(word);
  ShortWord& pending_word = pending_words_[num_pending_words_++] = {};
  CopyUpTo16Bytes(word, pending_word.data());
  pending_word.back() = static_cast<char>(word.size());
  if (num_pending_words_ == kLookupBatchSize) Flush();
}

inline void WordEncoder::AppendTokens(absl::string_view word, TokenRange& range) {
  if (range.num_tokens == 0) {
    range = EncodeWord(word);
    return;
  }
  token_ids_.push_back(range.first_token_id);
  for (size_t i = 1; i < range.num_tokens; ++i) token_ids_.push_back(token_ids_[range.offset + i]);
}

void WordEncoder::Flush() {
  const size_t num_words = std::exchange(num_pending_words_, 0);
  std::array<CacheEntry*, kLookupBatchSize> cache_sets;
  for (size_t i = 0; i < num_words; ++i) {
    const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(pending_words_[i]);
    cache_sets[i] = &short_word_cache_[absl::HashOf(low, high) & (short_word_cache_.size() - 2)];
    __builtin_prefetch(cache_sets[i]);
  }
  for (size_t i = 0; i < num_words; ++i) {
    const ShortWord& word = pending_words_[i];
    CacheEntry* const cache_set = cache_sets[i];
    const auto matches_word = [&](const CacheEntry& entry) {
      return std::memcmp(&entry.word, &word, sizeof(word)) == 0;
    };
    if (!matches_word(cache_set[0])) {
      std::swap(cache_set[0], cache_set[1]);
      if (!matches_word(cache_set[0])) cache_set[0] = {word};
    }
    AppendTokens({word.data(), static_cast<uint8_t>(word.back())}, cache_set[0].range);
  }
}

void WordEncoder::AddLongWord(absl::string_view word) {
  Flush();
  if (long_word_cache_.size() == kMaxCachedWords) long_word_cache_.clear();
  TokenRange uncached_range = {};
  AppendTokens(word, word.size() > kMaxCachedWordBytes ? uncached_range : long_word_cache_[word]);
}

WordEncoder::TokenRange WordEncoder::EncodeWord(absl::string_view word) {
  const uint32_t offset = token_ids_.size();
  model_.EncodeWord(pre_tokenizer_.MapToVocabularyAlphabet(word), merger_, token_ids_);
  const uint32_t num_tokens = token_ids_.size() - offset;
  return {offset, num_tokens, num_tokens == 0 ? 0 : token_ids_[offset]};
}

}  // namespace caravan::tokenizer
