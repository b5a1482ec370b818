#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"

namespace caravan {

// Finds markers in a stream of bytes. It buffers the longest suffix that is a prefix of a marker.
class MarkerMatcher {
 public:
  // Each marker must be non-empty ASCII, and its text must outlive the matcher.
  explicit MarkerMatcher(std::vector<absl::string_view> markers) : markers_(std::move(markers)) {}

  // Returns the marker that `byte` completes, or an empty view. Appends to `released_text` the
  // bytes that can no longer be part of a marker.
  absl::string_view ConsumeByte(char byte, std::string& released_text) {
    buffer_.push_back(byte);
    for (; !buffer_.empty(); buffer_.erase(0, 1)) {
      for (const absl::string_view marker : markers_) {
        if (!absl::StartsWith(marker, buffer_)) continue;
        if (marker.size() > buffer_.size()) return {};
        buffer_.clear();
        return marker;
      }
      released_text.push_back(buffer_.front());
    }
    return {};
  }

  bool has_buffered_text() const { return !buffer_.empty(); }
  std::string TakeBufferedText() { return std::exchange(buffer_, {}); }

 private:
  std::vector<absl::string_view> markers_;
  std::string buffer_;
};

}  // namespace caravan
