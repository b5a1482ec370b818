#include "model/tokenizer/token_spec.h"

#include "base/json.h"
#include "base/status.h"

namespace caravan::tokenizer {

absl::StatusOr<TokenSpec> TokenSpec::Parse(const JsonNode& node) {
  if (node.json().is_string()) return FromString(node.json().get_ref<const std::string&>());
  if (!node.json().is_object()) return node.MakeExpectedError("a string or an object");
  ASSIGN_OR_RETURN(const absl::string_view content, node["content"].GetString());
  TokenSpec spec = {.content = std::string(content)};
  ASSIGN_OR_RETURN(spec.special, node["special"].GetBool(false));
  if (!node["normalized"].is_null()) {
    ASSIGN_OR_RETURN(spec.normalized, node["normalized"].GetBool());
  }
  ASSIGN_OR_RETURN(spec.single_word, node["single_word"].GetBool(false));
  ASSIGN_OR_RETURN(spec.strip_left, node["lstrip"].GetBool(false));
  ASSIGN_OR_RETURN(spec.strip_right, node["rstrip"].GetBool(false));
  return spec;
}

bool TokenSpec::operator==(const TokenSpec& other) const {
  return content == other.content && special == other.special &&
         IsNormalized() == other.IsNormalized() && single_word == other.single_word &&
         strip_left == other.strip_left && strip_right == other.strip_right;
}

}  // namespace caravan::tokenizer
