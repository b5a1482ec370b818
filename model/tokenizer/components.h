#pragma once

// A component is an object with a "type" in tokenizer.json: a normalizer, pre-tokenizer,
// post-processor or decoder. This header has the parsing code that those stages share.

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json_node.h"

namespace caravan::tokenizer {

// Returns an empty string if `component` has no "type".
absl::string_view GetComponentType(const JsonNode& component);

// Returns the components of `node` in order. Null has none, and a Sequence is replaced by the
// components under `children_key`, recursively.
absl::StatusOr<std::vector<JsonNode>> FlattenComponents(const JsonNode& node,
                                                        absl::string_view children_key);

// Fails unless `node` is a string of exactly one code point.
absl::StatusOr<absl::string_view> ReadSingleCharacter(const JsonNode& node);

// ByteLevel has the same keys as a pre-tokenizer, a post-processor and a decoder.
absl::Status CheckByteLevelKeys(const JsonNode& component);

// Returns a Split pre-tokenizer that isolates each match of the regular expression `pattern`.
nlohmann::json BuildSplitComponent(absl::string_view pattern);

// A normalizer or a decoder that replaces every occurrence of `pattern`.
struct Replace {
  static absl::StatusOr<Replace> Parse(const JsonNode& component);

  std::string operator()(absl::string_view text) const;

  std::string pattern;
  std::string replacement;
};

// A pre-tokenizer or a decoder. It encodes each space as `marker`, and may prepend one to the text.
struct Metaspace {
  enum class PrependScheme { kNever, kFirst, kAlways };

  static absl::StatusOr<Metaspace> Parse(const JsonNode& component);

  std::string marker;
  PrependScheme prepend_scheme;
  bool split_at_marker;
};

}  // namespace caravan::tokenizer
