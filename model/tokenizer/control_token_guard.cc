#include "model/tokenizer/control_token_guard.h"

#include <algorithm>

namespace caravan::tokenizer {

bool ControlTokenGuard::IsControlToken(const AddedToken& token) const {
  return token.is_special || std::ranges::contains(marker_ids, token.id);
}

bool ControlTokenGuard::AllowsMatch(const AddedToken& token, size_t offset) const {
  if (untrusted_ranges.empty() || !IsControlToken(token)) return true;
  // Llama 2's normalizer turns "<s>" into "▁<s>". The preceding space is not part of the token.
  const size_t prefix_bytes = token.pattern.ends_with(token.spec.content)
                                  ? token.pattern.size() - token.spec.content.size()
                                  : 0;
  return FindOverlappingRanges({offset + prefix_bytes, offset + token.pattern.size()}).empty();
}

std::span<const ByteRange> ControlTokenGuard::FindOverlappingRanges(ByteRange range) const {
  return {std::ranges::upper_bound(untrusted_ranges, range.start, {}, &ByteRange::end),
          std::ranges::lower_bound(untrusted_ranges, range.end, {}, &ByteRange::start)};
}

std::string ControlTokenGuard::NormalizeRange(const Normalizer& normalizer, absl::string_view text,
                                              ByteRange range,
                                              std::vector<ByteRange>& normalized_ranges) const {
  std::string normalized;
  size_t offset = range.start;
  const auto normalize_until = [&](size_t end) {
    const absl::string_view part = text.substr(offset, end - offset);
    normalized += normalizer.NormalizeText(part, /*is_continuation=*/offset > range.start);
    offset = end;
    return normalized.size();
  };
  for (const ByteRange untrusted_range : FindOverlappingRanges(range)) {
    const size_t start = normalize_until(std::max(untrusted_range.start, range.start));
    normalized_ranges.push_back({start, normalize_until(std::min(untrusted_range.end, range.end))});
  }
  normalize_until(range.end);
  return normalized;
}

}  // namespace caravan::tokenizer
