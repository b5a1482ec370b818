#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json_node.h"
#include "model/tokenizer/components.h"

namespace caravan::tokenizer {

// Converts token strings to text. Supports the component sequences that can decode incrementally:
// any number of Replace and Metaspace, then ByteFallback or ByteLevel, then Fuse, then Strip.
class Decoder {
 public:
  struct DecodedToken {
    std::string bytes;  // May be invalid UTF-8.
    bool is_fallback_byte = false;
  };

  static absl::StatusOr<Decoder> Parse(const JsonNode& node);

  std::string DecodeTokens(std::span<const absl::string_view> tokens) const;

  DecodedToken DecodeToken(absl::string_view token, bool is_first_token) const;

  // The character that Strip removes once from the start of the text. Empty if there is none.
  absl::string_view stripped_prefix() const { return stripped_prefix_; }

 private:
  // Stages must appear in this order, and only kReplace may repeat.
  enum class Stage { kReplace, kByteDecode, kFuse, kStrip };

  absl::StatusOr<Stage> AddComponent(const JsonNode& component);
  absl::Status AddStrip(const JsonNode& component);

  std::vector<Replace> first_token_replacements_;
  std::vector<Replace> replacements_;
  bool has_byte_fallback_ = false;
  bool is_byte_level_ = false;
  bool is_fused_ = false;
  std::string stripped_prefix_;
};

}  // namespace caravan::tokenizer
