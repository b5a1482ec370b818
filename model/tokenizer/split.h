#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json_node.h"
#include "model/tokenizer/regex.h"

namespace caravan::tokenizer {

// What a pre-tokenizer does with each delimiter.
enum class SplitBehavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

absl::StatusOr<SplitBehavior> ParseSplitBehavior(const JsonNode& node);

// Splits `text` at its delimiters: the matches of `regex`, or the gaps between them if `invert` is
// true. Empty segments are omitted.
absl::Status SplitAtDelimiters(const Regex& regex, SplitBehavior behavior, bool invert,
                               absl::string_view text, SegmentCallback on_segment);

}  // namespace caravan::tokenizer
