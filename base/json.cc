#include "base/json.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/status.h"

namespace caravan {
namespace {

bool ExceedsDepth(const Json& json, int max_depth) {
  if (!json.is_structured()) return false;
  return max_depth == 0 || std::any_of(json.begin(), json.end(), [max_depth](const Json& child) {
           return ExceedsDepth(child, max_depth - 1);
         });
}

}  // namespace

absl::StatusOr<Json> ParseJson(absl::string_view text) {
  // The parser is iterative, but copying or serializing a value recurses and could overflow the
  // stack.
  constexpr int kMaxDepth = 100;
  try {
    Json json = Json::parse(text.begin(), text.end());
    if (ExceedsDepth(json, kMaxDepth)) {
      return InvalidArgument("nested more than %d levels deep", kMaxDepth);
    }
    return json;
  } catch (const Json::exception& error) {
    // Strip the exception id, such as "[json.exception.parse_error.101] ".
    const absl::string_view message = error.what();
    return InvalidArgument("not valid JSON: %s", message.substr(message.find("] ") + 2));
  }
}

absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return WithContext(path.string(), json.status());
  return json;
}

const Json& GetMemberOrNull(const Json& object, absl::string_view key) {
  static const Json kNull;
  const auto member = object.find(std::string_view(key.data(), key.size()));
  return member == object.end() ? kNull : *member;
}

}  // namespace caravan
