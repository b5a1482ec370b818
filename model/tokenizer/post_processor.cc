#include "model/tokenizer/post_processor.h"

#include <utility>

#include "base/status.h"
#include "model/tokenizer/components.h"

namespace caravan::tokenizer {
namespace {

absl::StatusOr<PostProcessor> ParseTemplate(const JsonNode& component, int vocab_size) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "single", "pair", "special_tokens"}));
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, component["single"].GetArrayElements());
  PostProcessor processor;
  int sequence_count = 0;
  for (const JsonNode& item : items) {
    RETURN_IF_ERROR(item.CheckKeys({"Sequence", "SpecialToken"}));
    if (const JsonNode sequence = item["Sequence"]; !sequence.is_null()) {
      ASSIGN_OR_RETURN(const absl::string_view name, sequence["id"].GetString());
      if (name != "A") return sequence["id"].MakeUnsupportedError();
      ++sequence_count;
      continue;
    }
    ASSIGN_OR_RETURN(const absl::string_view name, item["SpecialToken"]["id"].GetString());
    ASSIGN_OR_RETURN(const std::vector<JsonNode> ids,
                     component["special_tokens"][name]["ids"].GetArrayElements());
    std::vector<TokenId>& output_ids =
        sequence_count == 0 ? processor.prefix_ids : processor.suffix_ids;
    for (const JsonNode& id : ids) {
      ASSIGN_OR_RETURN(output_ids.emplace_back(), id.GetInt(0, vocab_size - 1));
    }
  }
  if (sequence_count != 1) {
    return component["single"].MakeError("expected exactly one Sequence item, found %d",
                                         sequence_count);
  }
  return processor;
}

}  // namespace

absl::StatusOr<PostProcessor> PostProcessor::Parse(const JsonNode& node, int vocab_size) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> components, FlattenComponents(node, "processors"));
  PostProcessor processor;
  bool has_template = false;
  for (const JsonNode& component : components) {
    if (GetComponentType(component) == "TemplateProcessing") {
      if (std::exchange(has_template, true)) {
        return component.MakeError("a second TemplateProcessing is not supported");
      }
      ASSIGN_OR_RETURN(processor, ParseTemplate(component, vocab_size));
    } else if (GetComponentType(component) == "ByteLevel") {
      // ByteLevel affects only token offsets, which Caravan does not report.
      RETURN_IF_ERROR(CheckByteLevelKeys(component));
    } else {
      return component["type"].MakeUnsupportedError();
    }
  }
  return processor;
}

}  // namespace caravan::tokenizer
