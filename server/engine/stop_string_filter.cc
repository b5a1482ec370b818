#include "server/engine/stop_string_filter.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace caravan {

bool StopStringFilter::FilterText(std::string& text, bool allow_stop) {
  if (stop_strings_.empty()) return false;
  const size_t new_text_offset = buffer_.size();
  buffer_ += text;
  const size_t match_offset = allow_stop ? FindFirstMatch(new_text_offset) : std::string::npos;
  if (match_offset != std::string::npos) {
    text.assign(buffer_, 0, match_offset);
    buffer_.clear();
    return true;
  }
  size_t num_emitted_bytes = 0;
  while (num_emitted_bytes < buffer_.size() &&
         !IsStopStringPrefix(buffered_text().substr(num_emitted_bytes))) {
    ++num_emitted_bytes;
  }
  text.assign(buffer_, 0, num_emitted_bytes);
  buffer_.erase(0, num_emitted_bytes);
  return false;
}

// Returns the offset in buffer_ of the first match that ends after `new_text_offset`, or npos.
size_t StopStringFilter::FindFirstMatch(size_t new_text_offset) const {
  size_t match_offset = std::string::npos;
  for (const std::string& stop_string : stop_strings_) {
    const size_t search_offset =
        new_text_offset - std::min(new_text_offset, stop_string.size() - 1);
    match_offset = std::min(match_offset, buffer_.find(stop_string, search_offset));
  }
  return match_offset;
}

bool StopStringFilter::IsStopStringPrefix(absl::string_view text) const {
  return std::ranges::any_of(stop_strings_, [&](const std::string& stop_string) {
    return stop_string.size() > text.size() && absl::StartsWith(stop_string, text);
  });
}

}  // namespace caravan
