#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/byte_range.h"
#include "base/ids.h"
#include "model/tokenizer/added_vocabulary.h"
#include "model/tokenizer/normalizer.h"

namespace caravan::tokenizer {

// Keeps control tokens out of the untrusted ranges of one text. The control tokens are the special
// tokens and `marker_ids`. A default-constructed guard allows every match.
struct ControlTokenGuard {
  bool IsControlToken(const AddedToken& token) const;

  // False if `token` is a control token whose match at `offset` includes an untrusted byte.
  bool AllowsMatch(const AddedToken& token, size_t offset) const;

  // Returns the untrusted ranges that overlap `range`, unclipped.
  std::span<const ByteRange> FindOverlappingRanges(ByteRange range) const;

  // Normalizes the bytes of `text` in `range`, and sets `normalized_ranges` to the untrusted ranges
  // of the result. Each range is normalized separately, so no character composes across its ends.
  std::string NormalizeRange(const Normalizer& normalizer, absl::string_view text, ByteRange range,
                             std::vector<ByteRange>& normalized_ranges) const;

  std::span<const ByteRange> untrusted_ranges;  // Sorted, disjoint, and of whole characters.
  std::span<const TokenId> marker_ids;
};

}  // namespace caravan::tokenizer
