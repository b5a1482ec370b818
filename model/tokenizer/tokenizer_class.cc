#include "model/tokenizer/tokenizer_class.h"

#include <algorithm>
#include <array>

#include "absl/strings/strip.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "model/tokenizer/ascii_matchers.h"
#include "model/tokenizer/components.h"

namespace caravan::tokenizer {
namespace {

constexpr char kGenericClassName[] = "TokenizersBackend";
constexpr char kQwen2ClassName[] = "Qwen2Tokenizer";

// transformers resolves these names, with or without "Fast", to the generic class.
constexpr auto kGenericClassAliases =
    std::to_array<absl::string_view>({"PreTrainedTokenizer", "BloomTokenizer", "LLaMATokenizer"});

// For these model types transformers uses the generic class, whichever class the files name.
constexpr auto kGenericModelTypes =
    std::to_array<absl::string_view>({"granite", "ministral", "mistral", "phi3"});

Json BuildSentencePieceComponents(const char* prepend_scheme, bool strips_leading_space) {
  Json decoders = Json::array({
      {{"type", "Replace"}, {"pattern", {{"String", "▁"}}}, {"content", " "}},
      {{"type", "ByteFallback"}},
      {{"type", "Fuse"}},
  });
  if (strips_leading_space) {
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return {{"normalizer", nullptr},
          {"pre_tokenizer",
           {{"type", "Metaspace"},
            {"replacement", "▁"},
            {"prepend_scheme", prepend_scheme},
            {"split", false}}},
          {"model", {{"byte_fallback", true}, {"fuse_unk", true}}},
          {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
}

absl::StatusOr<Json> BuildLlamaComponents(const JsonNode& config) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].GetBool(true));
  ASSIGN_OR_RETURN(const bool is_legacy, config["legacy"].GetBool(false));
  const char* const prepend_scheme = is_legacy ? "always" : "first";
  return BuildSentencePieceComponents(add_prefix_space ? prepend_scheme : "never",
                                      add_prefix_space);
}

absl::StatusOr<Json> BuildCodeLlamaComponents(const JsonNode& config) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].GetBool(true));
  Json components = BuildSentencePieceComponents(add_prefix_space ? "first" : "never",
                                                 /*strips_leading_space=*/true);
  components["model"]["unk_token"] = "<unk>";
  return components;
}

absl::StatusOr<Json> BuildGpt2Components(const JsonNode& config) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].GetBool(false));
  return Json{{"normalizer", nullptr},
              {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", add_prefix_space}}},
              {"model", Json::object()},
              {"decoder", {{"type", "ByteLevel"}}}};
}

absl::StatusOr<Json> BuildGptNeoXComponents(const JsonNode& config) {
  ASSIGN_OR_RETURN(Json components, BuildGpt2Components(config));
  components["normalizer"] = {{"type", "NFC"}};
  return components;
}

absl::StatusOr<Json> BuildQwen2Components(const JsonNode& config) {
  ASSIGN_OR_RETURN(Json components, BuildGptNeoXComponents(config));
  Json byte_level = components["pre_tokenizer"];
  byte_level["use_regex"] = false;
  components["pre_tokenizer"] = {
      {"type", "Sequence"},
      {"pretokenizers", Json::array({BuildSplitComponent(kQwenPattern), byte_level})}};
  return components;
}

// Returns nullptr if the class is not supported.
const TokenizerClass* FindTokenizerClass(absl::string_view name) {
  using enum TokenizerClass::PostProcessorSource;
  constexpr char kEndOfText[] = "<|endoftext|>";
  static const std::array kClasses = {
      TokenizerClass{.name = kGenericClassName},
      TokenizerClass{
          .name = "LlamaTokenizer",
          .build_components = BuildLlamaComponents,
          .default_tokens = {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}}},
      TokenizerClass{.name = "CodeLlamaTokenizer",
                     .build_components = BuildCodeLlamaComponents,
                     .default_tokens = {{"bos_token", "<s>"},
                                        {"eos_token", "</s>"},
                                        {"unk_token", "<unk>"},
                                        {"prefix_token", "▁<PRE>"},
                                        {"middle_token", "▁<MID>"},
                                        {"suffix_token", "▁<SUF>"},
                                        {"eot_token", "▁<EOT>"},
                                        {"fill_token", "<FILL_ME>"}},
                     .post_processor_source = kBosToken,
                     .supports_infilling = true},
      TokenizerClass{.name = "GPT2Tokenizer",
                     .build_components = BuildGpt2Components,
                     .is_byte_level = true,
                     .default_tokens = {{"bos_token", kEndOfText},
                                        {"eos_token", kEndOfText},
                                        {"unk_token", kEndOfText},
                                        {"pad_token", ""}}},
      TokenizerClass{.name = "GPTNeoXTokenizer",
                     .build_components = BuildGptNeoXComponents,
                     .is_byte_level = true,
                     .default_tokens = {{"bos_token", kEndOfText},
                                        {"eos_token", kEndOfText},
                                        {"unk_token", kEndOfText},
                                        {"pad_token", "<|padding|>"}},
                     .post_processor_source = kNoTokens},
      TokenizerClass{.name = kQwen2ClassName,
                     .build_components = BuildQwen2Components,
                     .is_byte_level = true,
                     .default_tokens = {{"eos_token", kEndOfText},
                                        {"unk_token", kEndOfText},
                                        {"pad_token", kEndOfText}},
                     .resets_special_token_flags = true},
  };
  name = absl::StripSuffix(name, "Fast");
  if (std::ranges::contains(kGenericClassAliases, name)) name = kGenericClassName;
  const auto entry = std::ranges::find(kClasses, name, &TokenizerClass::name);
  return entry == kClasses.end() ? nullptr : &*entry;
}

absl::StatusOr<const TokenizerClass*> ParseClassName(const JsonNode& node) {
  ASSIGN_OR_RETURN(const absl::string_view name, node.GetString());
  if (const TokenizerClass* tokenizer_class = FindTokenizerClass(name)) return tokenizer_class;
  return node.MakeError(
      "%s is not supported; set it to \"PreTrainedTokenizerFast\" if %s alone defines the "
      "tokenizer",
      node.FormatValue(), kTokenizerFile);
}

bool IsClassNameSet(const JsonNode& config) {
  const JsonNode name = config["tokenizer_class"];
  return !name.is_null() && name.json() != Json("");
}

absl::StatusOr<const TokenizerClass*> SelectConfiguredClass(const JsonNode& tokenizer_config,
                                                            const JsonNode& model_config) {
  const absl::string_view model_type = model_config["model_type"].GetString().value_or("");
  const JsonNode auto_map = tokenizer_config["auto_map"];
  if (auto_map.json().is_array() || !auto_map["AutoTokenizer"].is_null()) {
    // transformers prefers a built-in class of the same name, and then disregards model_type.
    const TokenizerClass* const built_in_class =
        FindTokenizerClass(tokenizer_config["tokenizer_class"].GetString().value_or(""));
    if (built_in_class != nullptr) return built_in_class;
    return InvalidArgument(
        "%s: auto_map names a tokenizer in Python code, which is not supported; set "
        "tokenizer_class to \"PreTrainedTokenizerFast\" if %s alone defines the tokenizer",
        kTokenizerConfigFile, kTokenizerFile);
  }
  if (std::ranges::contains(kGenericModelTypes, model_type)) {
    return FindTokenizerClass(kGenericClassName);
  }
  if (model_type == "qwen2") return FindTokenizerClass(kQwen2ClassName);
  for (const auto& [file_name, config] :
       {std::pair<const char*, JsonNode>(kTokenizerConfigFile, tokenizer_config),
        std::pair<const char*, JsonNode>(kConfigFile, model_config)}) {
    if (!IsClassNameSet(config)) continue;
    absl::StatusOr<const TokenizerClass*> named_class = ParseClassName(config["tokenizer_class"]);
    RETURN_IF_ERROR(WithContext(file_name, named_class.status()));
    return named_class;
  }
  return FindTokenizerClass(model_type == "qwen3" ? kQwen2ClassName : kGenericClassName);
}

bool HasByteLevelComponent(const JsonNode& node, absl::string_view children_key) {
  return std::ranges::contains(
      FlattenComponents(node, children_key).value_or(std::vector<JsonNode>()), "ByteLevel",
      GetComponentType);
}

}  // namespace

absl::StatusOr<const TokenizerClass*> SelectTokenizerClass(const JsonNode& tokenizer_json,
                                                           const JsonNode& tokenizer_config,
                                                           const JsonNode& model_config) {
  ASSIGN_OR_RETURN(const TokenizerClass* const tokenizer_class,
                   SelectConfiguredClass(tokenizer_config, model_config));
  const bool is_byte_level =
      HasByteLevelComponent(tokenizer_json["pre_tokenizer"], "pretokenizers") ||
      HasByteLevelComponent(tokenizer_json["decoder"], "decoders");
  if (tokenizer_class->build_components == nullptr ||
      tokenizer_class->is_byte_level == is_byte_level) {
    return tokenizer_class;
  }
  // The class would encode a space as a character that the vocabulary lacks. transformers avoids
  // that with a list of repository ids, such as DeepSeek's, for which it uses the generic class.
  spdlog::warn("{} does not match the alphabet of {}, so that file is used unmodified",
               std::string(tokenizer_class->name), kTokenizerFile);
  return FindTokenizerClass(kGenericClassName);
}

}  // namespace caravan::tokenizer
