#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "model/tokenizer/tokenizer_files.h"

namespace caravan {

struct ChatTemplateSource {
  std::string name;  // Where the template is from, for error messages.
  std::string text;
};

// transformers selects only these two of a model's named templates.
struct ChatTemplateSources {
  std::optional<ChatTemplateSource> default_template;
  std::optional<ChatTemplateSource> tool_use_template;
};

// The .jinja files take precedence over tokenizer_config.json, as in transformers, and that over
// chat_template.json. Errors start with the name of a file.
absl::StatusOr<ChatTemplateSources> FindChatTemplates(const TokenizerFiles& files);

// Reads a Jinja file, or the "chat_template" member of a file whose name ends with ".json". Errors
// include `path`.
absl::StatusOr<ChatTemplateSources> ReadChatTemplates(const std::filesystem::path& path);

}  // namespace caravan
