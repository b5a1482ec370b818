#include "model/tokenizer/token_declarations.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "base/text.h"
#include "model/checkpoint/file_names.h"

namespace caravan::tokenizer {
namespace {

constexpr std::array kStandardTokenNames = {"bos_token", "eos_token", "unk_token", "sep_token",
                                            "pad_token", "cls_token", "mask_token"};
constexpr char kAddedTokensDecoderKey[] = "added_tokens_decoder";
constexpr char kExtraTokensKey[] = "extra_special_tokens";
constexpr char kAdditionalTokensKey[] = "additional_special_tokens";  // transformers 4
constexpr char kModelSpecificTokensKey[] = "model_specific_special_tokens";

// Merges the files' special tokens with the precedence that transformers gives them.
class DeclarationParser {
 public:
  explicit DeclarationParser(const NamedTokens& default_tokens) {
    for (const char* name : kStandardTokenNames) named_tokens_.SetToken(name, {});
    for (const auto& [name, spec] : default_tokens.entries()) named_tokens_.SetToken(name, spec);
  }

  absl::Status ParseTokenizerConfig(const JsonFile& file) {
    const JsonNode root = file.GetRoot();
    for (const std::string& key : file.ListKeys()) {
      if (!key.ends_with("_token")) continue;
      const JsonNode value = root[key];
      if (std::ranges::contains(kStandardTokenNames, key) || value.is_null() ||
          value["__type"].json() == "AddedToken") {
        RETURN_IF_ERROR(ParseNamedToken(root, key, named_tokens_));
        if (value.json().is_string()) explicit_token_names_.insert(key);
      } else if (value.json().is_string()) {
        RETURN_IF_ERROR(ParseNamedToken(root, key, model_specific_tokens_));
      }
    }
    // kExtraTokensKey overrides kAdditionalTokensKey even if its value is empty.
    const char* const extra_key =
        file.json.contains(kExtraTokensKey) ? kExtraTokensKey : kAdditionalTokensKey;
    if (file.json.contains(extra_key)) RETURN_IF_ERROR(ParseExtraTokens(file, extra_key));
    if (model_specific_tokens_.entries().empty()) {
      RETURN_IF_ERROR(ParseModelSpecificTokens(file, kModelSpecificTokensKey));
    }
    if (!file.json.contains(kAddedTokensDecoderKey)) return absl::OkStatus();
    return ParseAddedTokensDecoder(root[kAddedTokensDecoderKey]);
  }

  absl::Status ParseSpecialTokensMap(const JsonFile& file) {
    const JsonNode root = file.GetRoot();
    for (const std::string& key : file.ListKeys()) {
      if (key.ends_with("_token")) {
        RETURN_IF_ERROR(ParseNamedToken(root, key, named_tokens_, /*forces_special=*/true));
        explicit_token_names_.insert(key);
      } else if (key == kExtraTokensKey) {
        RETURN_IF_ERROR(ParseExtraTokens(file, key, /*forces_special=*/true));
      } else if (key == kAdditionalTokensKey) {
        RETURN_IF_ERROR(AppendTokens(root[key], /*forces_special=*/true, fallback_extra_tokens_));
      } else {
        return root.MakeError("the key %s is not supported; move it to %s",
                              JsonNode(Json(key)).FormatValue(), kTokenizerConfigFile);
      }
    }
    return absl::OkStatus();
  }

  absl::Status ParseAddedTokensFile(const JsonFile& file) {
    absl::flat_hash_set<absl::string_view> special_contents;
    for (const char* name : kStandardTokenNames) {
      if (explicit_token_names_.contains(name))
        special_contents.insert(named_tokens_.GetContent(name));
    }
    if (extra_tokens_) {
      for (const TokenSpec& spec : *extra_tokens_) special_contents.insert(spec.content);
    }
    for (const std::string& content : file.ListKeys()) {
      ASSIGN_OR_RETURN(const TokenId id, file.GetRoot()[content].GetInt(0, kMaxTokenId));
      const bool is_special = special_contents.contains(content);
      tokens_by_id_[id] = {.content = content, .special = is_special, .normalized = !is_special};
    }
    return absl::OkStatus();
  }

  TokenDeclarations BuildDeclarations(bool has_added_tokens_decoder) && {
    for (const auto& [name, spec] : model_specific_tokens_.entries()) {
      named_tokens_.SetToken(name, spec);
    }
    return {.tokens_by_id = std::move(tokens_by_id_),
            .has_added_tokens_decoder = has_added_tokens_decoder,
            .named_tokens = std::move(named_tokens_),
            .extra_tokens = extra_tokens_.value_or(fallback_extra_tokens_)};
  }

 private:
  static absl::Status ParseNamedToken(const JsonNode& parent, const std::string& name,
                                      NamedTokens& tokens, bool forces_special = false) {
    TokenSpec spec;
    if (!parent[name].is_null()) {
      ASSIGN_OR_RETURN(spec, TokenSpec::Parse(parent[name]));
    }
    spec.special |= forces_special;
    tokens.SetToken(name, std::move(spec));
    return absl::OkStatus();
  }

  static absl::Status AppendTokens(const JsonNode& array, bool forces_special,
                                   std::vector<TokenSpec>& tokens) {
    if (array.is_null()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<JsonNode> elements, array.GetArrayElements());
    for (const JsonNode& element : elements) {
      ASSIGN_OR_RETURN(tokens.emplace_back(), TokenSpec::Parse(element));
      tokens.back().special |= forces_special;
    }
    return absl::OkStatus();
  }

  absl::Status ParseModelSpecificTokens(const JsonFile& file, const std::string& key) {
    const JsonNode object = file.GetRoot()[key];
    if (object.is_null()) return absl::OkStatus();
    RETURN_IF_ERROR(object.CheckIsObject());
    for (const std::string& name : file.ListKeys(key)) {
      RETURN_IF_ERROR(ParseNamedToken(object, name, model_specific_tokens_));
    }
    return absl::OkStatus();
  }

  // The value is an array of tokens, or an object of named tokens.
  absl::Status ParseExtraTokens(const JsonFile& file, const std::string& key,
                                bool forces_special = false) {
    const JsonNode value = file.GetRoot()[key];
    if (value.json().is_object()) {
      extra_tokens_.reset();
      return ParseModelSpecificTokens(file, key);
    }
    if (!extra_tokens_ || value.is_null()) extra_tokens_.emplace();
    return AppendTokens(value, forces_special, *extra_tokens_);
  }

  absl::Status ParseAddedTokensDecoder(const JsonNode& object) {
    RETURN_IF_ERROR(object.CheckIsObject());
    for (const auto& [key, value] : object.json().get_ref<const Json::object_t&>()) {
      TokenId id = 0;
      if (!absl::SimpleAtoi(key, &id)) {
        return object.MakeError("the key %s is not a token id", JsonNode(Json(key)).FormatValue());
      }
      RETURN_IF_ERROR(object[key].CheckIsObject());
      ASSIGN_OR_RETURN(tokens_by_id_[id], TokenSpec::Parse(object[key]));
    }
    return absl::OkStatus();
  }

  std::map<TokenId, TokenSpec> tokens_by_id_;
  NamedTokens named_tokens_;
  // The names that are set by special_tokens_map.json, or by a string in tokenizer_config.json.
  // Only these tokens make an entry of added_tokens.json special.
  absl::flat_hash_set<std::string> explicit_token_names_;
  NamedTokens model_specific_tokens_;  // These override `named_tokens_`.
  std::optional<std::vector<TokenSpec>> extra_tokens_;
  std::vector<TokenSpec> fallback_extra_tokens_;  // Used if `extra_tokens_` is unset.
};

void WarnOfReassignedId(const std::map<TokenId, TokenSpec>& tokens_by_id,
                        const AddedVocabulary& vocabulary) {
  for (const auto& [declared_id, spec] : tokens_by_id) {
    const TokenId id = vocabulary.FindId(spec.content).value_or(declared_id);
    if (id == declared_id) continue;
    spdlog::warn("The added token \"{}\" is declared with id {}, but has id {}, as in transformers",
                 EscapeControlCharacters(spec.content), declared_id, id);
    return;
  }
}

}  // namespace

void NamedTokens::SetToken(const std::string& name, TokenSpec spec) {
  const auto entry = std::ranges::find(entries_, name, &decltype(entries_)::value_type::first);
  if (entry == entries_.end()) {
    entries_.emplace_back(name, std::move(spec));
  } else {
    entry->second = std::move(spec);
  }
}

absl::string_view NamedTokens::GetContent(absl::string_view name) const {
  for (const auto& [entry_name, spec] : entries_) {
    if (entry_name == name) return spec.content;
  }
  return "";
}

absl::StatusOr<TokenDeclarations> TokenDeclarations::Parse(const TokenizerFiles& files,
                                                           const JsonFile& tokenizer_config,
                                                           const NamedTokens& default_tokens) {
  DeclarationParser parser(default_tokens);
  RETURN_IF_ERROR(WithContext(kTokenizerConfigFile, parser.ParseTokenizerConfig(tokenizer_config)));
  const bool has_added_tokens_decoder = tokenizer_config.json.contains(kAddedTokensDecoderKey);
  if (!has_added_tokens_decoder) {
    ASSIGN_OR_RETURN(const JsonFile special_tokens_map,
                     JsonFile::Parse(files, kSpecialTokensMapFile));
    RETURN_IF_ERROR(
        WithContext(kSpecialTokensMapFile, parser.ParseSpecialTokensMap(special_tokens_map)));
    ASSIGN_OR_RETURN(const JsonFile added_tokens, JsonFile::Parse(files, kAddedTokensFile));
    RETURN_IF_ERROR(WithContext(kAddedTokensFile, parser.ParseAddedTokensFile(added_tokens)));
  }
  return std::move(parser).BuildDeclarations(has_added_tokens_decoder);
}

absl::Status TokenDeclarations::AddToVocabulary(const std::map<TokenId, TokenSpec>& file_tokens,
                                                AddedVocabulary& vocabulary) const {
  std::map<TokenId, TokenSpec> numbered_tokens;
  if (!has_added_tokens_decoder) numbered_tokens = file_tokens;
  numbered_tokens.insert_range(tokens_by_id);

  std::vector<TokenSpec> new_tokens;
  absl::flat_hash_set<absl::string_view> numbered_contents;
  for (const auto& [id, spec] : numbered_tokens) {
    numbered_contents.insert(spec.content);
    const TokenSpec* const existing_spec = vocabulary.FindSpec(spec.content);
    if (existing_spec == nullptr || *existing_spec != spec) new_tokens.push_back(spec);
  }
  // A special token that is already an added token keeps its flags.
  for (const TokenSpec& spec : ListSpecialTokens()) {
    const auto is_duplicate = [&](const TokenSpec& other) {
      return other == spec && other.is_string == spec.is_string;
    };
    if (vocabulary.FindSpec(spec.content) == nullptr && !numbered_contents.contains(spec.content) &&
        std::ranges::none_of(new_tokens, is_duplicate)) {
      new_tokens.push_back(spec);
    }
  }
  absl::flat_hash_set<absl::string_view> named_contents;
  for (const auto& [name, spec] : named_tokens.entries()) named_contents.insert(spec.content);
  for (TokenSpec& spec : new_tokens) spec.special |= named_contents.contains(spec.content);

  RETURN_IF_ERROR(vocabulary.AddTokens(new_tokens));
  WarnOfReassignedId(numbered_tokens, vocabulary);
  return absl::OkStatus();
}

std::vector<TokenSpec> TokenDeclarations::ListSpecialTokens() const {
  std::vector<TokenSpec> specs;
  for (const auto& [name, spec] : named_tokens.entries()) specs.push_back(spec);
  specs.append_range(extra_tokens);
  return specs;
}

}  // namespace caravan::tokenizer
