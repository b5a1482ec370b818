#pragma once

#include <array>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "base/json_node.h"
#include "model/tokenizer/merges.h"
#include "model/tokenizer/vocabulary.h"

namespace caravan::tokenizer {

// The "model" object of tokenizer.json: byte-pair encoding of one pre-tokenized word.
class Bpe {
 public:
  static absl::StatusOr<Bpe> Parse(const JsonNode& model);

  // Appends to `token_ids`. `merger` is scratch memory, and must be constructed from merge_table().
  void EncodeWord(absl::string_view word, SymbolMerger& merger,
                  std::vector<TokenId>& token_ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  const MergeTable& merge_table() const { return merge_table_; }
  std::optional<TokenId> unknown_id() const { return unknown_id_; }

 private:
  Bpe(Vocabulary vocabulary, MergeTable merge_table);

  void MergeWord(absl::string_view word, SymbolMerger& merger,
                 std::vector<TokenId>& token_ids) const;
  void MarkSingleTokenWords(bool ignore_merges);
  std::optional<TokenId> FindCharacterId(absl::string_view character) const;
  bool HasByteTokens(absl::string_view character) const;

  Vocabulary vocabulary_;
  MergeTable merge_table_;
  // Indexed by code point. It avoids a hash lookup for Latin text and the byte-level alphabet.
  std::array<std::optional<TokenId>, 512> character_ids_;
  // The ids of "<0x00>" to "<0xFF>". All unset unless byte_fallback is enabled.
  std::array<std::optional<TokenId>, 256> byte_fallback_ids_;
  // If unset, unknown characters are dropped.
  std::optional<TokenId> unknown_id_;
  bool fuse_unknown_ = false;
  // Indexed by id: true if encoding the token's text yields exactly that token.
  std::vector<bool> is_single_token_word_;
};

}  // namespace caravan::tokenizer
