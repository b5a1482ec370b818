#include "model/tokenizer/split.h"

#include <utility>

#include "base/status.h"

namespace caravan::tokenizer {
namespace {

// True if two adjacent spans, each a match or a gap, belong to one segment.
bool AreSpansMerged(SplitBehavior behavior, bool is_left_delimiter, bool is_right_delimiter) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return !is_left_delimiter && is_right_delimiter;
    case SplitBehavior::kMergedWithNext:
      return is_left_delimiter && !is_right_delimiter;
    case SplitBehavior::kContiguous:
      return is_left_delimiter == is_right_delimiter;
    default:
      return false;
  }
}

}  // namespace

absl::StatusOr<SplitBehavior> ParseSplitBehavior(const JsonNode& node) {
  ASSIGN_OR_RETURN(const absl::string_view name, node.GetString());
  if (name == "Isolated") return SplitBehavior::kIsolated;
  if (name == "Removed") return SplitBehavior::kRemoved;
  if (name == "MergedWithPrevious") return SplitBehavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return SplitBehavior::kMergedWithNext;
  if (name == "Contiguous") return SplitBehavior::kContiguous;
  return node.MakeUnsupportedError();
}

absl::Status SplitAtDelimiters(const Regex& regex, SplitBehavior behavior, bool invert,
                               absl::string_view text, SegmentCallback on_segment) {
  // The pending segment is [segment_start, segment_end), and `is_delimiter` describes its last
  // span.
  size_t segment_start = 0;
  size_t segment_end = 0;
  bool is_delimiter = false;
  const auto flush_segment = [&] {
    const size_t start = std::exchange(segment_start, segment_end);
    const bool is_omitted =
        start == segment_end || (is_delimiter && behavior == SplitBehavior::kRemoved);
    return is_omitted ? absl::OkStatus() : on_segment(text.substr(start, segment_end - start));
  };
  const auto add_span = [&](size_t end, bool is_match) {
    if (!AreSpansMerged(behavior, is_delimiter, is_match != invert)) {
      RETURN_IF_ERROR(flush_segment());
    }
    segment_end = end;
    is_delimiter = is_match != invert;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(regex.ForEachMatch(text, [&](size_t start, size_t end) {
    if (segment_end < start) RETURN_IF_ERROR(add_span(start, /*is_match=*/false));
    return add_span(end, /*is_match=*/true);
  }));
  if (segment_end < text.size()) RETURN_IF_ERROR(add_span(text.size(), /*is_match=*/false));
  return flush_segment();
}

}  // namespace caravan::tokenizer
