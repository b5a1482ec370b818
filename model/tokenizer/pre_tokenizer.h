#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json_node.h"
#include "model/tokenizer/regex.h"

namespace caravan::tokenizer {

// Splits text into words, the units of BPE. No token spans two words.
class PreTokenizer {
 public:
  // A step splits or rewrites each segment from the previous step. Segments are never empty.
  using Step =
      std::function<absl::Status(absl::string_view segment, bool is_text_start, SegmentCallback)>;

  static absl::StatusOr<PreTokenizer> Parse(const JsonNode& node);

  // `is_text_start` is true if neither text nor an added token precedes `segment`.
  absl::Status SplitIntoWords(absl::string_view segment, bool is_text_start,
                              SegmentCallback on_word) const {
    return RunSteps(0, segment, is_text_start, on_word);
  }

  // Applies the byte mapping of a final ByteLevel step to a word from SplitIntoWords. The mapping
  // is deferred so that a word cache hit skips it.
  std::string MapToVocabularyAlphabet(absl::string_view word) const;

 private:
  absl::Status RunSteps(int step_index, absl::string_view segment, bool is_text_start,
                        SegmentCallback on_segment) const;

  std::vector<Step> steps_;
  bool ends_with_byte_level_ = false;
};

}  // namespace caravan::tokenizer
