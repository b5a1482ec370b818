#include "model/tokenizer/tokenizer_files.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/files.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"

namespace caravan {
namespace {

struct UnsupportedFormat {
  const char* file_name;
  const char* description;
};

constexpr std::array kUnsupportedFormats = {
    UnsupportedFormat{"tekken.json", "Mistral's Tekken format"},
    UnsupportedFormat{"tokenizer.model", "a SentencePiece or tiktoken model"},
    UnsupportedFormat{"tiktoken.model", "a tiktoken model"},
    UnsupportedFormat{"vocab.json", "GPT-2's format, with merges.txt"},
};

absl::Status MakeMissingTokenizerError(const std::filesystem::path& model_directory) {
  const std::string cause = absl::StrCat(model_directory.string(), " has no ", kTokenizerFile);
  for (const auto& [file_name, description] : kUnsupportedFormats) {
    if (!PathExists(model_directory / file_name)) continue;
    return absl::NotFoundError(
        absl::StrFormat("%s, and its %s (%s) is not supported; convert it with transformers: "
                        "AutoTokenizer.from_pretrained(DIRECTORY).save_pretrained(DIRECTORY)",
                        cause, file_name, description));
  }
  return absl::NotFoundError(absl::StrCat(cause, "; copy the tokenizer files of the base model"));
}

}  // namespace

absl::StatusOr<TokenizerFiles> ReadTokenizerFiles(const std::filesystem::path& model_directory) {
  // A listing includes a dangling symlink, which must be an error and not an absent file.
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(model_directory));
  if (!std::ranges::contains(names, kTokenizerFile)) {
    return MakeMissingTokenizerError(model_directory);
  }
  TokenizerFiles files;
  for (const std::string& name : names) {
    if (name == kTokenizerFile || name == kConfigFile || name == kChatTemplateJsonFile ||
        std::ranges::contains(kOptionalFiles, name)) {
      ASSIGN_OR_RETURN(files[name], ReadFile(model_directory / name));
    }
  }
  if (PathExists(model_directory / kToolUseTemplateFile)) {
    ASSIGN_OR_RETURN(files[kToolUseTemplateFile], ReadFile(model_directory / kToolUseTemplateFile));
  }
  return files;
}

}  // namespace caravan
