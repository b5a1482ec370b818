#include "model/tokenizer/components.h"

#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "base/utf8.h"

namespace caravan::tokenizer {
namespace {

constexpr int kMaxSequenceDepth = 8;

absl::Status AppendComponents(const JsonNode& component, absl::string_view children_key, int depth,
                              std::vector<JsonNode>& components) {
  ASSIGN_OR_RETURN(const absl::string_view type, component["type"].GetString());
  if (type != "Sequence") {
    components.push_back(component);
    return absl::OkStatus();
  }
  if (depth == kMaxSequenceDepth) {
    return component.MakeError("sequences are nested too deeply; the limit is %d levels",
                               kMaxSequenceDepth);
  }
  RETURN_IF_ERROR(component.CheckKeys({"type", children_key}));
  ASSIGN_OR_RETURN(const std::vector<JsonNode> children,
                   component[children_key].GetArrayElements());
  for (const JsonNode& child : children) {
    RETURN_IF_ERROR(AppendComponents(child, children_key, depth + 1, components));
  }
  return absl::OkStatus();
}

absl::StatusOr<Metaspace::PrependScheme> ParsePrependScheme(const JsonNode& node) {
  ASSIGN_OR_RETURN(const absl::string_view name, node.GetString("always"));
  if (name == "never") return Metaspace::PrependScheme::kNever;
  if (name == "first") return Metaspace::PrependScheme::kFirst;
  if (name == "always") return Metaspace::PrependScheme::kAlways;
  return node.MakeUnsupportedError();
}

}  // namespace

absl::string_view GetComponentType(const JsonNode& component) {
  return component["type"].GetString().value_or("");
}

absl::StatusOr<std::vector<JsonNode>> FlattenComponents(const JsonNode& node,
                                                        absl::string_view children_key) {
  std::vector<JsonNode> components;
  if (!node.is_null()) RETURN_IF_ERROR(AppendComponents(node, children_key, 0, components));
  return components;
}

absl::StatusOr<absl::string_view> ReadSingleCharacter(const JsonNode& node) {
  ASSIGN_OR_RETURN(const absl::string_view text, node.GetString());
  if (text.empty() || GetFirstCharacter(text) != text) {
    return node.MakeExpectedError("one character");
  }
  return text;
}

absl::Status CheckByteLevelKeys(const JsonNode& component) {
  return component.CheckKeys({"type", "add_prefix_space", "use_regex", "trim_offsets"});
}

Json BuildSplitComponent(absl::string_view pattern) {
  return {{"type", "Split"},
          {"pattern", {{"Regex", std::string(pattern)}}},
          {"behavior", "Isolated"},
          {"invert", false}};
}

absl::StatusOr<Replace> Replace::Parse(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "pattern", "content"}));
  RETURN_IF_ERROR(component["pattern"].CheckKeys({"String"}));
  const JsonNode pattern_node = component["pattern"]["String"];
  ASSIGN_OR_RETURN(const absl::string_view pattern, pattern_node.GetString());
  if (pattern.empty()) return pattern_node.MakeUnsupportedError();
  ASSIGN_OR_RETURN(const absl::string_view replacement, component["content"].GetString());
  return Replace{std::string(pattern), std::string(replacement)};
}

std::string Replace::operator()(absl::string_view text) const {
  return absl::StrReplaceAll(text, {{pattern, replacement}});
}

absl::StatusOr<Metaspace> Metaspace::Parse(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys(
      {"type", "replacement", "prepend_scheme", "split", "add_prefix_space", "str_rep"}));
  ASSIGN_OR_RETURN(const absl::string_view marker, ReadSingleCharacter(component["replacement"]));
  ASSIGN_OR_RETURN(const PrependScheme prepend_scheme,
                   ParsePrependScheme(component["prepend_scheme"]));
  ASSIGN_OR_RETURN(const bool split_at_marker, component["split"].GetBool(true));
  ASSIGN_OR_RETURN(const bool add_prefix_space, component["add_prefix_space"].GetBool(true));
  if (!add_prefix_space && prepend_scheme != PrependScheme::kNever) {
    return component.MakeError(
        "add_prefix_space is false, but prepend_scheme is \"%s\", expected \"never\"",
        component["prepend_scheme"].GetString().value_or("always"));
  }
  return Metaspace{std::string(marker), prepend_scheme, split_at_marker};
}

}  // namespace caravan::tokenizer
