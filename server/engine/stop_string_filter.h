#pragma once

#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

// Detects stop strings in a stream of text. It buffers any suffix that is a prefix of a stop
// string, so that no part of a match is ever emitted.
class StopStringFilter {
 public:
  // Each of `stop_strings` must be non-empty UTF-8, and must outlive the filter.
  explicit StopStringFilter(std::span<const std::string> stop_strings)
      : stop_strings_(stop_strings) {}

  // Consumes `text`, which must be whole characters, and replaces it with the text that can be
  // emitted. Returns true if a stop string matches; `text` then ends before the match. Unless
  // `allow_stop`, a match that ends in `text` is treated as ordinary text.
  bool FilterText(std::string& text, bool allow_stop);

  // The text to emit if the stream ends without a match.
  absl::string_view buffered_text() const { return buffer_; }

 private:
  size_t FindFirstMatch(size_t new_text_offset) const;
  bool IsStopStringPrefix(absl::string_view text) const;

  std::span<const std::string> stop_strings_;
  std::string buffer_;
};

}  // namespace caravan
