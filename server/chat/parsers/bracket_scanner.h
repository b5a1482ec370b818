#pragma once

#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace caravan {

// Finds the end of a bracketed JSON value or Python expression, one byte at a time. It checks only
// enough syntax to reject other text early. The first byte must be an opening bracket.
class BracketScanner {
 public:
  enum class Result : uint8_t { kIncomplete, kComplete, kInvalid };

  // Below the limit of ParseOrderedJson, so that a client can send any call back.
  static constexpr int kMaxDepth = 64;

  Result ConsumeByte(char byte) {
    if (is_in_string()) return ConsumeStringByte(byte);
    if (absl::StrContains("{[(", byte)) {
      return ++depth_ > kMaxDepth ? Result::kInvalid : Result::kIncomplete;
    }
    if (absl::StrContains("}])", byte)) {
      return --depth_ == 0 ? Result::kComplete : Result::kIncomplete;
    }
    if (byte == '"' || byte == '\'') quote_ = byte;
    const bool is_valid = is_in_string() || absl::ascii_isalnum(byte) ||
                          absl::ascii_isspace(byte) || absl::StrContains(",:=+-._/", byte);
    return is_valid ? Result::kIncomplete : Result::kInvalid;
  }

  int depth() const { return depth_; }
  bool is_in_string() const { return quote_ != '\0'; }

 private:
  Result ConsumeStringByte(char byte) {
    if (byte == '\n') return Result::kInvalid;
    if (byte == quote_ && !is_escaped_) quote_ = '\0';
    is_escaped_ = byte == '\\' && !is_escaped_;
    return Result::kIncomplete;
  }

  int depth_ = 0;
  char quote_ = '\0';
  bool is_escaped_ = false;
};

}  // namespace caravan
