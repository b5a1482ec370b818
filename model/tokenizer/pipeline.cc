#include "model/tokenizer/pipeline.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/utf8.h"
#include "model/tokenizer/word_encoder.h"

namespace caravan::tokenizer {
namespace {

// True if BPE produced `id` by merging the characters of a control token, which is possible if the
// token is also in the model's vocabulary.
bool IsMergedControlToken(const Pipeline& pipeline, const ControlTokenGuard& guard, TokenId id) {
  const auto token = pipeline.added_tokens.find(id);
  if (token == pipeline.added_tokens.end() || !guard.IsControlToken(token->second) ||
      id == pipeline.model.unknown_id()) {
    return false;
  }
  const std::string bytes =
      pipeline.decoder.DecodeToken(token->second.decoder_input, /*is_first_token=*/false).bytes;
  return !bytes.empty() && bytes.size() > GetUtf8CharacterLength(bytes.front());
}

// Replaces the token at each of the ascending `indices` with the tokens of its characters.
void SplitIntoCharacters(const Bpe& model, std::span<const size_t> indices,
                         std::vector<TokenId>& token_ids) {
  if (indices.empty()) return;
  SymbolMerger merger(model.merge_table());
  for (size_t index = 0; const TokenId id : std::exchange(token_ids, {})) {
    if (!std::ranges::binary_search(indices, index++)) {
      token_ids.push_back(id);
      continue;
    }
    for (absl::string_view token = model.vocabulary().IdToToken(id); !token.empty();) {
      model.EncodeWord(GetFirstCharacter(token), merger, token_ids);
      token.remove_prefix(GetFirstCharacter(token).size());
    }
  }
}

absl::Status RunEncodingStages(const Pipeline& pipeline, const Normalizer& normalizer,
                               const AddedTokenMatcher& normalized_matcher, absl::string_view text,
                               std::vector<TokenId>& token_ids,
                               const ControlTokenGuard& guard = {}) {
  WordEncoder word_encoder(pipeline.pre_tokenizer, pipeline.model, text.size(), token_ids);
  const auto add_word = [&](absl::string_view word) {
    word_encoder.AddWord(word);
    return absl::OkStatus();
  };
  const bool guards_normalized_text =
      !guard.untrusted_ranges.empty() && normalized_matcher.HasControlToken(guard);
  std::vector<size_t> merged_control_token_indices;
  const auto encode_raw_segment = [&](absl::string_view raw_segment) {
    const size_t offset = raw_segment.data() - text.data();
    const ByteRange range = {offset, offset + raw_segment.size()};
    const bool has_untrusted_bytes = !guard.FindOverlappingRanges(range).empty();
    std::vector<ByteRange> normalized_ranges;
    const std::string normalized =
        guards_normalized_text ? guard.NormalizeRange(normalizer, text, range, normalized_ranges)
                               : normalizer.NormalizeText(raw_segment);
    const auto encode_segment = [&](absl::string_view segment) {
      const size_t first_index = token_ids.size();
      const bool is_text_start = offset == 0 && segment.data() == normalized.data();
      const absl::Status status =
          pipeline.pre_tokenizer.SplitIntoWords(segment, is_text_start, add_word);
      word_encoder.Flush();
      for (size_t i = first_index; has_untrusted_bytes && i < token_ids.size(); ++i) {
        if (IsMergedControlToken(pipeline, guard, token_ids[i]))
          merged_control_token_indices.push_back(i);
      }
      return status;
    };
    return normalized_matcher.SplitText(normalized, {normalized_ranges, guard.marker_ids},
                                        token_ids, encode_segment);
  };
  RETURN_IF_ERROR(pipeline.raw_matcher.SplitText(text, guard, token_ids, encode_raw_segment));
  // `word_encoder` caches offsets into `token_ids`, so tokens can be replaced only at the end.
  SplitIntoCharacters(pipeline.model, merged_control_token_indices, token_ids);
  return absl::OkStatus();
}

}  // namespace

absl::Status Pipeline::EncodeText(absl::string_view text, std::vector<TokenId>& token_ids) const {
  if (!infilling_format || !absl::StrContains(text, infilling_format->fill_marker)) {
    return RunEncodingStages(*this, normalizer, normalized_matcher, text, token_ids);
  }
  const InfillingFormat& format = *infilling_format;
  const absl::string_view prefix = text.substr(0, text.find(format.fill_marker));
  const absl::string_view suffix = text.substr(prefix.size() + format.fill_marker.size());
  if (absl::StrContains(suffix, format.fill_marker)) {
    return InvalidArgument("the text contains the infilling marker %s more than once",
                           format.fill_marker);
  }
  if (suffix.empty()) return EncodeText(prefix, token_ids);
  const auto encode_part = [&](TokenId leading_id, absl::string_view part) {
    token_ids.push_back(leading_id);
    return RunEncodingStages(*this, format.normalizer, format.normalized_matcher, part, token_ids);
  };
  RETURN_IF_ERROR(encode_part(format.prefix_id, absl::StrCat(" ", prefix)));
  RETURN_IF_ERROR(encode_part(format.suffix_id, suffix));
  return encode_part(format.middle_id, "");
}

absl::Status Pipeline::EncodeGuardedText(absl::string_view text, const ControlTokenGuard& guard,
                                         std::vector<TokenId>& token_ids) const {
  return RunEncodingStages(*this, normalizer, normalized_matcher, text, token_ids, guard);
}

absl::string_view Pipeline::IdToToken(TokenId id, bool skip_special_tokens) const {
  const auto entry = added_tokens.find(id);
  if (entry == added_tokens.end()) return model.vocabulary().IdToToken(id);
  if (skip_special_tokens && entry->second.is_skippable) return {};
  return entry->second.decoder_input;
}

}  // namespace caravan::tokenizer
