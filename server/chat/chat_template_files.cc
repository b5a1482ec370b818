#include "server/chat/chat_template_files.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/json.h"
#include "base/json_node.h"
#include "base/status.h"
#include "base/utf8.h"
#include "model/checkpoint/file_names.h"

namespace caravan {
namespace {

constexpr char kDefaultTemplateFile[] = "chat_template.jinja";

absl::StatusOr<ChatTemplateSource> ParseJinjaFile(const std::string& name,
                                                  absl::string_view contents) {
  RETURN_IF_ERROR(CheckUtf8(name, contents));
  if (contents.find('\0') != absl::string_view::npos) {
    return InvalidArgument("%s has a NUL byte, as UTF-16 text does; convert it to UTF-8", name);
  }
  absl::ConsumePrefix(&contents, kUtf8ByteOrderMark);
  if (absl::StripAsciiWhitespace(contents).empty()) return InvalidArgument("%s is empty", name);
  return ChatTemplateSource{name, std::string(contents)};
}

// `node` is null, a template, an object of templates, or an array of {"name", "template"} objects.
absl::StatusOr<ChatTemplateSources> ParseTemplateMember(const std::string& file_name,
                                                        const JsonNode& node) {
  ChatTemplateSources sources;
  const auto add_template = [&](absl::string_view name, const JsonNode& text_node) {
    if (name != "default" && name != "tool_use") return absl::OkStatus();
    ASSIGN_OR_RETURN(const absl::string_view text, text_node.GetString());
    (name == "default" ? sources.default_template : sources.tool_use_template) = ChatTemplateSource{
        name == "default" ? file_name : absl::StrCat(file_name, " (tool_use)"), std::string(text)};
    return absl::OkStatus();
  };
  if (node.json().is_array()) {
    ASSIGN_OR_RETURN(const std::vector<JsonNode> entries, node.GetArrayElements());
    for (const JsonNode& entry : entries) {
      ASSIGN_OR_RETURN(const absl::string_view name, entry["name"].GetString());
      RETURN_IF_ERROR(add_template(name, entry["template"]));
    }
  } else if (node.json().is_object()) {
    for (const auto& [name, text] : node.json().get_ref<const Json::object_t&>()) {
      RETURN_IF_ERROR(add_template(name, node[name]));
    }
  } else if (!node.is_null()) {
    RETURN_IF_ERROR(add_template("default", node));
  }
  return sources;
}

absl::StatusOr<ChatTemplateSources> ParseJsonFile(const std::string& name,
                                                  absl::string_view contents) {
  RETURN_IF_ERROR(CheckUtf8(name, contents));
  const absl::StatusOr<Json> json = ParseJson(contents);
  RETURN_IF_ERROR(WithContext(name, json.status()));
  absl::StatusOr<ChatTemplateSources> sources =
      ParseTemplateMember(name, JsonNode(*json)["chat_template"]);
  RETURN_IF_ERROR(WithContext(name, sources.status()));
  return sources;
}

bool HasTemplate(const ChatTemplateSources& sources) {
  return sources.default_template || sources.tool_use_template;
}

}  // namespace

absl::StatusOr<ChatTemplateSources> FindChatTemplates(const TokenizerFiles& files) {
  ChatTemplateSources sources;
  if (const auto file = files.find(kDefaultTemplateFile); file != files.end()) {
    ASSIGN_OR_RETURN(sources.default_template, ParseJinjaFile(file->first, file->second));
  }
  if (const auto file = files.find(kToolUseTemplateFile); file != files.end()) {
    ASSIGN_OR_RETURN(sources.tool_use_template, ParseJinjaFile(file->first, file->second));
  }
  for (const char* const name : {kTokenizerConfigFile, kChatTemplateJsonFile}) {
    if (HasTemplate(sources) || !files.contains(name)) continue;
    ASSIGN_OR_RETURN(sources, ParseJsonFile(name, files.at(name)));
  }
  return sources;
}

absl::StatusOr<ChatTemplateSources> ReadChatTemplates(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string contents, ReadFile(path));
  ChatTemplateSources sources;
  if (path.extension() == ".json") {
    ASSIGN_OR_RETURN(sources, ParseJsonFile(path, contents));
    if (!HasTemplate(sources)) return InvalidArgument("%s has no chat_template", path.string());
  } else {
    ASSIGN_OR_RETURN(sources.default_template, ParseJinjaFile(path, contents));
  }
  return sources;
}

}  // namespace caravan
