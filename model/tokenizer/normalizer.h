#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json_node.h"

namespace caravan::tokenizer {

// Transforms text before pre-tokenization.
class Normalizer {
 public:
  using Step = std::function<std::string(absl::string_view text)>;

  explicit Normalizer(std::vector<Step> steps) : steps_(std::move(steps)) {}

  static absl::StatusOr<Normalizer> Parse(const JsonNode& node);

  // `is_continuation` omits the steps that apply only at the start of a text.
  std::string NormalizeText(absl::string_view text, bool is_continuation = false) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace caravan::tokenizer
