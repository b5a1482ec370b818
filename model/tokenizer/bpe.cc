#include "model/tokenizer/bpe.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/status.h"
#include "base/utf8.h"

namespace caravan::tokenizer {
namespace {

absl::Status CheckSupportedBpeOptions(const JsonNode& model) {
  ASSIGN_OR_RETURN(const absl::string_view type, model["type"].GetString("BPE"));
  if (type != "BPE") return model["type"].MakeUnsupportedError();
  RETURN_IF_ERROR(model.CheckKeys({"type", "vocab", "merges", "unk_token", "fuse_unk",
                                   "byte_fallback", "ignore_merges", "dropout",
                                   "continuing_subword_prefix", "end_of_word_suffix"}));
  if (!model["dropout"].is_null()) return model["dropout"].MakeUnsupportedError();
  for (const absl::string_view key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    ASSIGN_OR_RETURN(const absl::string_view affix, model[key].GetString(""));
    if (!affix.empty()) return model[key].MakeUnsupportedError();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Bpe> Bpe::Parse(const JsonNode& model) {
  RETURN_IF_ERROR(CheckSupportedBpeOptions(model));
  ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Parse(model["vocab"]));
  ASSIGN_OR_RETURN(MergeTable merge_table, MergeTable::Parse(model["merges"], vocabulary));
  Bpe bpe(std::move(vocabulary), std::move(merge_table));

  ASSIGN_OR_RETURN(bpe.fuse_unknown_, model["fuse_unk"].GetBool(false));
  ASSIGN_OR_RETURN(const bool ignore_merges, model["ignore_merges"].GetBool(false));
  ASSIGN_OR_RETURN(const bool byte_fallback, model["byte_fallback"].GetBool(false));
  if (byte_fallback) {
    for (int byte = 0; byte < 256; ++byte) {
      bpe.byte_fallback_ids_[byte] = bpe.vocabulary_.TokenToId(absl::StrFormat("<0x%02X>", byte));
    }
  }
  if (const JsonNode node = model["unk_token"]; !node.is_null()) {
    ASSIGN_OR_RETURN(const absl::string_view token, node.GetString());
    bpe.unknown_id_ = bpe.vocabulary_.TokenToId(token);
    if (!bpe.unknown_id_) return node.MakeError("\"%s\" is not in the vocabulary", token);
  }
  bpe.MarkSingleTokenWords(ignore_merges);
  return bpe;
}

Bpe::Bpe(Vocabulary vocabulary, MergeTable merge_table)
    : vocabulary_(std::move(vocabulary)), merge_table_(std::move(merge_table)) {
  for (TokenId id = 0; id < vocabulary_.id_upper_bound(); ++id) {
    const absl::string_view token = vocabulary_.IdToToken(id);
    if (token.empty() || token != GetFirstCharacter(token)) continue;
    if (DecodeCodePoint(token) < character_ids_.size()) character_ids_[DecodeCodePoint(token)] = id;
  }
}

void Bpe::MarkSingleTokenWords(bool ignore_merges) {
  is_single_token_word_.resize(vocabulary_.id_upper_bound(), ignore_merges);
  if (ignore_merges) return;
  SymbolMerger merger(merge_table_);
  std::vector<TokenId> token_ids;
  for (TokenId id = 0; id < vocabulary_.id_upper_bound(); ++id, token_ids.clear()) {
    MergeWord(vocabulary_.IdToToken(id), merger, token_ids);
    is_single_token_word_[id] = token_ids.size() == 1 && token_ids.front() == id;
  }
}

void Bpe::EncodeWord(absl::string_view word, SymbolMerger& merger,
                     std::vector<TokenId>& token_ids) const {
  const std::optional<TokenId> id = vocabulary_.TokenToId(word);
  if (id && is_single_token_word_[*id]) return token_ids.push_back(*id);
  MergeWord(word, merger, token_ids);
}

void Bpe::MergeWord(absl::string_view word, SymbolMerger& merger,
                    std::vector<TokenId>& token_ids) const {
  // Llama 2 has no pre-tokenizer, so `word` can be the entire text. Flushing at each boundary that
  // no rule crosses keeps the symbol sequences short.
  absl::string_view previous_token;
  const auto add_symbol = [&](TokenId id) {
    const absl::string_view token = vocabulary_.IdToToken(id);
    if (!previous_token.empty() && !merge_table_.CanMergeAcross(previous_token, token)) {
      merger.MergeAndFlush(token_ids);
    }
    merger.AddSymbol(id);
    previous_token = token;
  };

  // As in Hugging Face, an unknown token is deferred until the next in-vocabulary character, so
  // byte-fallback tokens in between are emitted before it.
  bool has_pending_unknown = false;
  while (!word.empty()) {
    const absl::string_view character = GetFirstCharacter(word);
    word.remove_prefix(character.size());
    if (const std::optional<TokenId> id = FindCharacterId(character)) {
      if (std::exchange(has_pending_unknown, false)) add_symbol(*unknown_id_);
      add_symbol(*id);
    } else if (HasByteTokens(character)) {
      for (const uint8_t byte : character) add_symbol(*byte_fallback_ids_[byte]);
    } else if (unknown_id_) {
      if (std::exchange(has_pending_unknown, true) && !fuse_unknown_) add_symbol(*unknown_id_);
    }
  }
  if (has_pending_unknown) add_symbol(*unknown_id_);
  merger.MergeAndFlush(token_ids);
}

std::optional<TokenId> Bpe::FindCharacterId(absl::string_view character) const {
  const char32_t code_point = DecodeCodePoint(character);
  return code_point < character_ids_.size() ? character_ids_[code_point]
                                            : vocabulary_.TokenToId(character);
}

bool Bpe::HasByteTokens(absl::string_view character) const {
  return std::ranges::all_of(character,
                             [&](uint8_t byte) { return byte_fallback_ids_[byte].has_value(); });
}

}  // namespace caravan::tokenizer
