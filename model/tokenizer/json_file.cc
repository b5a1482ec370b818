#include "model/tokenizer/json_file.h"

#include <tuple>
#include <utility>

#include "base/status.h"
#include "base/utf8.h"

namespace caravan::tokenizer {

absl::StatusOr<JsonFile> JsonFile::Parse(const TokenizerFiles& files, const std::string& name) {
  const auto file = files.find(name);
  const absl::string_view text = file == files.end() ? absl::string_view("{}") : file->second;
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) {
    RETURN_IF_ERROR(CheckUtf8(name, text));
    return WithContext(name, json.status());
  }
  RETURN_IF_ERROR(WithContext(name, JsonNode(*json).CheckIsObject()));
  return JsonFile{.text = text, .json = *std::move(json)};
}

std::vector<std::string> JsonFile::ListKeys(absl::string_view parent_key) const {
  std::vector<std::string> keys;
  std::string root_key;
  const auto record_key = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (event != Json::parse_event_t::key) return true;
    if (depth == 1) root_key = value;
    if (parent_key.empty() ? depth == 1 : depth == 2 && root_key == parent_key) {
      keys.push_back(value);
    }
    return false;  // Discards the member's value.
  };
  std::ignore = Json::parse(text.begin(), text.end(), record_key);
  return keys;
}

}  // namespace caravan::tokenizer
