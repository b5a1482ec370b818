#include "model/tokenizer/normalizer.h"

#include "base/status.h"
#include "model/tokenizer/components.h"
#include "model/tokenizer/nfc.h"

namespace caravan::tokenizer {
namespace {

struct PrependStep {
  std::string operator()(absl::string_view text) const {
    return text.empty() ? "" : absl::StrCat(prefix, text);
  }

  std::string prefix;
};

absl::StatusOr<Normalizer::Step> ParsePrepend(const JsonNode& component) {
  RETURN_IF_ERROR(component.CheckKeys({"type", "prepend"}));
  ASSIGN_OR_RETURN(const absl::string_view prefix, component["prepend"].GetString());
  return PrependStep{std::string(prefix)};
}

absl::StatusOr<Normalizer::Step> ParseNormalizerStep(const JsonNode& component) {
  const absl::string_view type = GetComponentType(component);
  if (type == "Prepend") return ParsePrepend(component);
  if (type == "Replace") return Replace::Parse(component);
  if (type != "NFC") return component["type"].MakeUnsupportedError();
  RETURN_IF_ERROR(component.CheckKeys({"type"}));
  return &NormalizeNfc;
}

}  // namespace

absl::StatusOr<Normalizer> Normalizer::Parse(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> components, FlattenComponents(node, "normalizers"));
  std::vector<Step> steps;
  for (const JsonNode& component : components) {
    ASSIGN_OR_RETURN(steps.emplace_back(), ParseNormalizerStep(component));
  }
  return Normalizer(std::move(steps));
}

std::string Normalizer::NormalizeText(absl::string_view text, bool is_continuation) const {
  std::string normalized(text);
  for (const Step& step : steps_) {
    if (!is_continuation || step.target<PrependStep>() == nullptr) normalized = step(normalized);
  }
  return normalized;
}

}  // namespace caravan::tokenizer
