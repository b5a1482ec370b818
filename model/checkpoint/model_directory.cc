#include "model/checkpoint/model_directory.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/json.h"
#include "base/json_node.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "base/text.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/safetensors.h"

namespace caravan {
namespace {

struct UnsupportedWeightsFormat {
  const char* file_pattern;  // For fnmatch(3).
  const char* description;
  const char* remedy;
};

constexpr char kServeAdapterRemedy[] =
    "pass it to `adapters`, with its base model as `model`; or merge the two with PEFT's "
    "merge_and_unload(), and save the result and the tokenizer to a new directory";
constexpr char kResaveRemedy[] =
    "convert it to safetensors with transformers: "
    "AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(DIRECTORY)";
constexpr char kUseOriginalRemedy[] = "use the safetensors model that it was converted from";
constexpr char kUseTransformersReleaseRemedy[] =
    "use the model's release for transformers, which has config.json and model.safetensors or its "
    "shards";
constexpr char kPickleDescription[] = "a PyTorch pickle";

// The first match is reported.
constexpr auto kUnsupportedWeightsFormats = std::to_array<UnsupportedWeightsFormat>({
    {"pytorch_model*.bin*", kPickleDescription, kResaveRemedy},
    {"adapter_*", "a PEFT adapter", kServeAdapterRemedy},
    {"params.json", "Mistral's or Meta's native format", kUseTransformersReleaseRemedy},
    {"consolidated*.safetensors", "Mistral's native format", kUseTransformersReleaseRemedy},
    {"*.gguf", "a GGUF file", kUseOriginalRemedy},
    {"*.onnx", "an ONNX model", kUseOriginalRemedy},
    {"tf_model*.h5", "a TensorFlow checkpoint", kUseOriginalRemedy},
    {"flax_model*.msgpack", "a Flax checkpoint", kUseOriginalRemedy},
    {"model*.bin", kPickleDescription, kUseTransformersReleaseRemedy},
    {"model*.pt", kPickleDescription, kUseTransformersReleaseRemedy},
    {"model*.pth", kPickleDescription, kUseTransformersReleaseRemedy},
});

constexpr char kShardPattern[] = "model*-[0-9]*-of-[0-9]*.safetensors";

bool MatchesPattern(const std::string& file_name, const char* pattern) {
  return fnmatch(pattern, file_name.c_str(), FNM_PERIOD) == 0;
}

// Returns the first of `file_names` that matches `pattern`, escaped for an error message.
std::optional<std::string> FindMatchingFile(std::span<const std::string> file_names,
                                            const char* pattern) {
  for (const std::string& file_name : file_names) {
    if (MatchesPattern(file_name, pattern)) return EscapeControlCharacters(file_name);
  }
  return std::nullopt;
}

bool IsShardIndex(const std::string& file_name) { return file_name.ends_with(".json"); }

// save_pretrained(variant="fp16") inserts ".fp16" before a file's last extension.
bool IsVariantFile(const std::string& file_name) {
  return MatchesPattern(file_name, "model.safetensors.index.*.json") ||
         (MatchesPattern(file_name, "model.*.safetensors") &&
          !MatchesPattern(file_name, kShardPattern));
}

class LocalFileSource : public ModelFileSource {
 public:
  explicit LocalFileSource(std::filesystem::path directory) : directory_(std::move(directory)) {}

  std::filesystem::path GetDirectory() const override { return directory_; }
  std::string GetDisplayName() const override { return directory_.string(); }

  absl::StatusOr<bool> FetchFile(const std::string& file_name) override {
    const std::filesystem::path path = directory_ / file_name;
    std::error_code error;
    if (std::filesystem::exists(path, error)) return true;
    if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + path.string());
    const std::filesystem::path target = std::filesystem::read_symlink(path, error);
    if (error) return false;
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is a symlink to %s, which does not exist; copy a cached snapshot with `cp -rL`, or "
        "mount the entire cache",
        path.string(), target.string()));
  }

  absl::StatusOr<std::vector<std::string>> ListFiles() override {
    return ListDirectory(directory_);
  }

 private:
  const std::filesystem::path directory_;
};

absl::Status MakeMissingWeightsError(absl::string_view display_name,
                                     std::span<const std::string> file_names) {
  const std::string cause =
      absl::StrFormat("%s has neither %s nor %s", display_name, kWeightsFile, kShardIndexFile);
  if (const auto shard_name = FindMatchingFile(file_names, kShardPattern)) {
    return absl::NotFoundError(absl::StrFormat(
        "%s; it has the shard %s, so copy or download the index too", cause, *shard_name));
  }
  if (const auto description = DescribeUnsupportedFormat(file_names)) {
    return InvalidArgument("%s; it has %s", cause, *description);
  }
  if (const auto file_name = FindMatchingFile(file_names, "*.safetensors")) {
    return absl::NotFoundError(
        absl::StrFormat("%s; to load %s, rename it to %s", cause, *file_name, kWeightsFile));
  }
  return absl::NotFoundError(cause);
}

// Returns the value of `transformers_weights` in config.json, if there is one.
absl::StatusOr<std::optional<std::string>> ReadConfiguredWeightsName(ModelFileSource& source) {
  ASSIGN_OR_RETURN(const bool has_config, source.FetchFile(kConfigFile));
  if (!has_config) return std::nullopt;
  const std::filesystem::path config_path = source.GetDirectory() / kConfigFile;
  ASSIGN_OR_RETURN(const Json config, ReadJsonFile(config_path));
  const JsonNode node = JsonNode(config)["transformers_weights"];
  if (node.is_null()) return std::nullopt;
  std::string file_name(node.GetString().value_or(""));
  if (IsContainedPath(file_name) &&
      (file_name.ends_with(".safetensors") || file_name.ends_with(".safetensors.index.json"))) {
    return file_name;
  }
  return WithContext(config_path.string(),
                     node.MakeExpectedError("a .safetensors or .safetensors.index.json file inside "
                                            "the model directory"));
}

absl::StatusOr<std::string> SelectOnlyVariant(ModelFileSource& source) {
  ASSIGN_OR_RETURN(const std::vector<std::string> file_names, source.ListFiles());
  std::vector<std::string> variant_names = file_names;
  std::erase_if(variant_names, [](const std::string& name) { return !IsVariantFile(name); });
  // transformers would load the PyTorch weights, and a variant may have different values.
  if (variant_names.empty() || std::ranges::contains(file_names, "pytorch_model.bin") ||
      std::ranges::contains(file_names, "pytorch_model.bin.index.json")) {
    return MakeMissingWeightsError(source.GetDisplayName(), file_names);
  }
  if (variant_names.size() == 1) return variant_names.front();
  return InvalidArgument("%s has several variants of the weights (%s); rename one to %s or %s",
                         source.GetDisplayName(),
                         EscapeControlCharacters(absl::StrJoin(variant_names, ", ")), kWeightsFile,
                         kShardIndexFile);
}

// Returns the name of a safetensors file or of a shard index.
absl::StatusOr<std::string> SelectWeightsName(ModelFileSource& source) {
  ASSIGN_OR_RETURN(const std::optional<std::string> configured_name,
                   ReadConfiguredWeightsName(source));
  if (configured_name) return *configured_name;
  for (const char* file_name : {kWeightsFile, kShardIndexFile}) {
    ASSIGN_OR_RETURN(const bool has_file, source.FetchFile(file_name));
    if (has_file) return file_name;
  }
  return SelectOnlyVariant(source);
}

// `referrer` is the file or config key that refers to `file_name`.
absl::StatusOr<std::filesystem::path> FetchReferencedFile(ModelFileSource& source,
                                                          const std::string& file_name,
                                                          absl::string_view referrer) {
  ASSIGN_OR_RETURN(const bool has_file, source.FetchFile(file_name));
  if (has_file) return source.GetDirectory() / file_name;
  return absl::NotFoundError(absl::StrFormat("%s has no %s, which %s refers to",
                                             source.GetDisplayName(), file_name, referrer));
}

}  // namespace

absl::Status FetchModelConfig(ModelFileSource& source) {
  ASSIGN_OR_RETURN(const bool has_config, source.FetchFile(kConfigFile));
  if (!has_config) {
    ASSIGN_OR_RETURN(const std::vector<std::string> file_names, source.ListFiles());
    return MakeMissingConfigError(source.GetDisplayName(), file_names);
  }
  ASSIGN_OR_RETURN(const bool has_adapter, source.FetchFile(kAdapterConfigFile));
  if (!has_adapter) return absl::OkStatus();
  return InvalidArgument(
      "%s has %s, which is a PEFT adapter that transformers would apply; %s. The base model's "
      "directory must not contain %s",
      source.GetDisplayName(), kAdapterConfigFile, kServeAdapterRemedy, kAdapterConfigFile);
}

absl::StatusOr<std::vector<std::filesystem::path>> FetchWeightFiles(ModelFileSource& source) {
  ASSIGN_OR_RETURN(const std::string weights_name, SelectWeightsName(source));
  ASSIGN_OR_RETURN(
      const std::filesystem::path weights_path,
      FetchReferencedFile(source, weights_name, "transformers_weights in config.json"));
  if (!IsShardIndex(weights_name)) return std::vector{weights_path};
  ASSIGN_OR_RETURN(const std::set<std::string> shard_names, ReadShardNames(weights_path));
  std::vector<std::filesystem::path> shard_paths;
  for (const std::string& shard_name : shard_names) {
    ASSIGN_OR_RETURN(shard_paths.emplace_back(),
                     FetchReferencedFile(source, shard_name, weights_name));
  }
  return shard_paths;
}

absl::StatusOr<std::vector<std::filesystem::path>> FindWeightFiles(
    const std::filesystem::path& model_directory) {
  LocalFileSource source(model_directory);
  return FetchWeightFiles(source);
}

absl::Status CheckModelDirectory(const std::filesystem::path& model_directory) {
  LocalFileSource source(model_directory);
  RETURN_IF_ERROR(FetchModelConfig(source));
  // The readers of the files below would treat a dangling symlink as an absent file.
  RETURN_IF_ERROR(source.FetchFile(kTokenizerFile).status());
  for (const char* file_name : kOptionalFiles)
    RETURN_IF_ERROR(source.FetchFile(file_name).status());
  ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> paths, FetchWeightFiles(source));
  // save_pretrained() does not delete the previous layout's file when the sharding changes.
  if (paths.front().filename() == kWeightsFile && PathExists(model_directory / kShardIndexFile) &&
      ReadShardNames(model_directory / kShardIndexFile).value_or(std::set<std::string>()).size() >
          1) {
    spdlog::warn("{} has both {} and {}; as in transformers, the index is ignored",
                 model_directory.string(), kWeightsFile, kShardIndexFile);
  }
  return absl::OkStatus();
}

absl::Status MakeMissingConfigError(absl::string_view display_name,
                                    std::span<const std::string> file_names) {
  const std::string cause = absl::StrCat(display_name, " has no ", kConfigFile);
  const bool has_weights = std::ranges::contains(file_names, kWeightsFile) ||
                           std::ranges::contains(file_names, kShardIndexFile);
  if (const auto description = DescribeUnsupportedFormat(file_names); description && !has_weights) {
    return InvalidArgument("%s; it has %s", cause, *description);
  }
  return InvalidArgument("%s; a model must be in the format of transformers' save_pretrained()",
                         cause);
}

std::optional<std::string> DescribeUnsupportedFormat(std::span<const std::string> file_names) {
  for (const auto& [file_pattern, description, remedy] : kUnsupportedWeightsFormats) {
    if (const auto file_name = FindMatchingFile(file_names, file_pattern)) {
      return absl::StrFormat("%s, which is %s; %s", *file_name, description, remedy);
    }
  }
  return std::nullopt;
}

}  // namespace caravan
