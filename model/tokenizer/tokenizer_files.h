#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace caravan {

// Maps a file name in a model directory to the file's contents.
using TokenizerFiles = std::map<std::string, std::string>;

// Chat templates that only some models have. transformers selects the named template "tool_use"
// for a conversation with tools, and only its processors read chat_template.json.
inline constexpr char kToolUseTemplateFile[] = "additional_chat_templates/tool_use.jinja";
inline constexpr char kChatTemplateJsonFile[] = "chat_template.json";

// Reads tokenizer.json, and each configuration file or chat template that exists beside it. If
// tokenizer.json is missing, the error is NOT_FOUND and names any other tokenizer format present.
absl::StatusOr<TokenizerFiles> ReadTokenizerFiles(const std::filesystem::path& model_directory);

}  // namespace caravan
