#include "model/tokenizer/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "model/tokenizer/components.h"
#include "model/tokenizer/json_file.h"

namespace caravan::tokenizer {
namespace {

absl::Status CheckSupportedConfigOptions(const JsonNode& config) {
  // Without this key, transformers ignores clean_up_tokenization_spaces for a BPE model.
  const JsonNode forces_clean_up =
      config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"];
  if (forces_clean_up.json() == true && config["clean_up_tokenization_spaces"].json() == true) {
    return forces_clean_up.MakeError("true is not supported; remove the key");
  }
  const JsonNode versioned_files = config["fast_tokenizer_files"];
  if (versioned_files.is_null()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<JsonNode> file_names, versioned_files.GetArrayElements());
  for (const JsonNode& file_name : file_names) {
    if (file_name.json() == kTokenizerFile) continue;
    return file_name.MakeError(
        "%s is not supported; copy the newest listed file to %s, and remove the key",
        file_name.FormatValue(), kTokenizerFile);
  }
  return absl::OkStatus();
}

// Only Mistral's checkpoints from before transformers 5 have the incorrect pattern.
bool MayHaveIncorrectMistralRegex(const JsonNode& model_config) {
  constexpr auto kMistralModelTypes = std::to_array<absl::string_view>({"ministral", "mistral"});
  const absl::string_view version = model_config["transformers_version"].GetString().value_or("");
  int major_version = 0;
  if (!absl::SimpleAtoi(version.substr(0, version.find('.')), &major_version)) return true;
  // A pre-release, such as 5.0.0rc1 or 5.0.0.dev0, precedes 5.0.0.
  const bool is_before_version_5 = major_version < 5 || absl::StartsWith(version, "5.0.0rc") ||
                                   absl::StartsWith(version, "5.0.0.dev");
  return is_before_version_5 &&
         std::ranges::contains(kMistralModelTypes,
                               model_config["model_type"].GetString().value_or("mistral"));
}

absl::Status ParseConfigOptions(const JsonNode& root, TokenizerConfig& config) {
  RETURN_IF_ERROR(CheckSupportedConfigOptions(root));
  ASSIGN_OR_RETURN(config.split_special_tokens, root["split_special_tokens"].GetBool(false));
  ASSIGN_OR_RETURN(config.fix_mistral_regex, root["fix_mistral_regex"].GetBool(false));
  // transformers 4 sometimes saved trust_remote_code, and transformers 5 then keeps all of
  // tokenizer.json.
  ASSIGN_OR_RETURN(const bool trust_remote_code, root["trust_remote_code"].GetBool(false));
  if (config.tokenizer_class->build_components != nullptr && !trust_remote_code) {
    ASSIGN_OR_RETURN(config.class_components, config.tokenizer_class->build_components(root));
  }
  return absl::OkStatus();
}

NamedTokens GetDefaultTokens(const TokenizerClass& tokenizer_class,
                             const JsonNode& tokenizer_json) {
  NamedTokens tokens;
  const absl::string_view pad_token =
      tokenizer_json["padding"]["pad_token"].GetString().value_or("");
  tokens.SetToken("pad_token", TokenSpec::FromString(pad_token));
  for (const auto& [name, content] : tokenizer_class.default_tokens) {
    tokens.SetToken(name, TokenSpec::FromString(content));
  }
  return tokens;
}

}  // namespace

absl::StatusOr<TokenizerConfig> TokenizerConfig::Parse(const TokenizerFiles& files,
                                                       const JsonNode& tokenizer_json) {
  ASSIGN_OR_RETURN(const JsonFile file, JsonFile::Parse(files, kTokenizerConfigFile));
  ASSIGN_OR_RETURN(const JsonFile model_config, JsonFile::Parse(files, kConfigFile));
  TokenizerConfig config;
  ASSIGN_OR_RETURN(config.tokenizer_class,
                   SelectTokenizerClass(tokenizer_json, file.GetRoot(), model_config.GetRoot()));
  RETURN_IF_ERROR(WithContext(kTokenizerConfigFile, ParseConfigOptions(file.GetRoot(), config)));
  config.fix_mistral_regex &=
      files.contains(kConfigFile) && MayHaveIncorrectMistralRegex(model_config.GetRoot());
  ASSIGN_OR_RETURN(config.declarations,
                   TokenDeclarations::Parse(
                       files, file, GetDefaultTokens(*config.tokenizer_class, tokenizer_json)));
  return config;
}

void TokenizerConfig::ReplaceComponents(Json& tokenizer_json) const {
  Json& file_model = tokenizer_json["model"];
  if (class_components.is_null() || !file_model.is_object()) return;
  Json components = class_components;
  for (const char* key : {"type", "vocab", "merges"}) {
    components["model"][key] = std::move(file_model[key]);
  }
  for (auto& [key, component] : components.get_ref<Json::object_t&>()) {
    tokenizer_json[key] = std::move(component);
  }
}

Json FixMistralPreTokenizer(Json pre_tokenizer, int vocab_size) {
  constexpr int kMaxUnaffectedVocabSize = 100'000;
  constexpr absl::string_view kTekkenPattern =
      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
      R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
      R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  if (vocab_size <= kMaxUnaffectedVocabSize || pre_tokenizer.is_null()) return pre_tokenizer;
  const Json split = BuildSplitComponent(kTekkenPattern);
  if (GetMemberOrNull(pre_tokenizer, "pretokenizers").is_array()) {
    pre_tokenizer["pretokenizers"][0] = split;
    return pre_tokenizer;
  }
  if (GetComponentType(JsonNode(pre_tokenizer)) == "Metaspace") {
    pre_tokenizer = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  }
  return {{"type", "Sequence"}, {"pretokenizers", Json::array({split, pre_tokenizer})}};
}

}  // namespace caravan::tokenizer
