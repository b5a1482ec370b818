#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json.h"
#include "base/json_node.h"
#include "model/tokenizer/tokenizer_files.h"

namespace caravan::tokenizer {

// A parsed JSON file whose root is an object.
struct JsonFile {
  // An absent file is an empty object. Errors start with `name`. `files` must outlive the result.
  static absl::StatusOr<JsonFile> Parse(const TokenizerFiles& files, const std::string& name);

  JsonNode GetRoot() const { return JsonNode(json); }

  // Returns the keys of the root, or of its member `parent_key`, in file order. Json sorts them.
  std::vector<std::string> ListKeys(absl::string_view parent_key = "") const;

  absl::string_view text;
  Json json;
};

}  // namespace caravan::tokenizer
