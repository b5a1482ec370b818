#include "model/tokenizer/pipeline_builder.h"

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "model/tokenizer/components.h"
#include "model/tokenizer/json_file.h"
#include "model/tokenizer/tokenizer_config.h"

namespace caravan::tokenizer {
namespace {

// An element of "added_tokens" in tokenizer.json.
struct FileToken {
  JsonNode node;
  TokenId declared_id;
  TokenSpec spec;
};

absl::StatusOr<std::vector<FileToken>> ParseFileTokens(const JsonNode& array) {
  std::vector<FileToken> tokens;
  if (array.is_null()) return tokens;
  ASSIGN_OR_RETURN(const std::vector<JsonNode> entries, array.GetArrayElements());
  absl::flat_hash_set<std::string> seen_contents;
  for (const JsonNode& entry : entries) {
    RETURN_IF_ERROR(entry.CheckKeys(
        {"id", "content", "normalized", "single_word", "lstrip", "rstrip", "special"}));
    ASSIGN_OR_RETURN(const TokenId id, entry["id"].GetInt(0, kMaxTokenId));
    ASSIGN_OR_RETURN(TokenSpec spec, TokenSpec::Parse(entry));
    if (spec.content.empty()) return entry.MakeError("content is empty");
    if (!seen_contents.insert(spec.content).second) {
      return entry.MakeError("%s is listed twice", entry["content"].FormatValue());
    }
    tokens.push_back({.node = entry, .declared_id = id, .spec = std::move(spec)});
  }
  return tokens;
}

absl::Status AddFileTokens(const std::vector<FileToken>& tokens, AddedVocabulary& vocabulary) {
  std::vector<TokenSpec> specs;
  specs.reserve(tokens.size());
  for (const FileToken& token : tokens) specs.push_back(token.spec);
  RETURN_IF_ERROR(vocabulary.AddTokens(specs));
  // Hugging Face ignores the "id" field and assigns ids sequentially, so a mismatch is ambiguous.
  for (const auto& [node, declared_id, spec] : tokens) {
    const TokenId id = vocabulary.FindId(spec.content).value_or(declared_id);
    if (id == declared_id) continue;
    return node.MakeError("%s has id %d, but its index implies id %d",
                          node["content"].FormatValue(), declared_id, id);
  }
  return absl::OkStatus();
}

absl::Status AddAllTokens(const JsonNode& root, const TokenizerConfig& config,
                          AddedVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const std::vector<FileToken> file_tokens, ParseFileTokens(root["added_tokens"]));
  if (config.class_components.is_null()) RETURN_IF_ERROR(AddFileTokens(file_tokens, vocabulary));
  std::map<TokenId, TokenSpec> file_tokens_by_id;
  for (const FileToken& token : file_tokens) file_tokens_by_id[token.declared_id] = token.spec;
  RETURN_IF_ERROR(config.declarations.AddToVocabulary(file_tokens_by_id, vocabulary));

  if (!config.tokenizer_class->resets_special_token_flags) return absl::OkStatus();
  std::vector<TokenSpec> special_tokens = config.declarations.ListSpecialTokens();
  for (TokenSpec& spec : special_tokens) spec = TokenSpec::FromString(spec.content);
  return vocabulary.AddTokens(special_tokens);
}

std::optional<TokenId> FindNamedTokenId(absl::string_view name, const TokenizerConfig& config,
                                        const AddedVocabulary& vocabulary) {
  return vocabulary.FindId(config.declarations.named_tokens.GetContent(name));
}

absl::StatusOr<PostProcessor> BuildPostProcessor(const JsonNode& node,
                                                 const TokenizerConfig& config,
                                                 const AddedVocabulary& vocabulary) {
  using enum TokenizerClass::PostProcessorSource;
  const auto source = config.tokenizer_class->post_processor_source;
  if (source == kFile) return PostProcessor::Parse(node, vocabulary.GetIdUpperBound());
  const std::optional<TokenId> bos_id = FindNamedTokenId("bos_token", config, vocabulary);
  return source == kBosToken && bos_id ? PostProcessor{.prefix_ids = {*bos_id}} : PostProcessor{};
}

std::optional<InfillingFormat> BuildInfillingFormat(const TokenizerConfig& config,
                                                    const AddedVocabulary& vocabulary) {
  const absl::string_view fill_marker = config.declarations.named_tokens.GetContent("fill_token");
  const std::optional<TokenId> prefix_id = FindNamedTokenId("prefix_token", config, vocabulary);
  const std::optional<TokenId> suffix_id = FindNamedTokenId("suffix_token", config, vocabulary);
  const std::optional<TokenId> middle_id = FindNamedTokenId("middle_token", config, vocabulary);
  if (!config.tokenizer_class->supports_infilling || fill_marker.empty() || !prefix_id ||
      !suffix_id || !middle_id) {
    return std::nullopt;
  }
  const Normalizer normalizer({Replace{.pattern = " ", .replacement = "▁"}});
  std::vector<AddedToken> tokens = vocabulary.ListTokens();
  for (AddedToken& token : tokens) token.pattern = normalizer.NormalizeText(token.spec.content);
  return InfillingFormat{.fill_marker = std::string(fill_marker),
                         .prefix_id = *prefix_id,
                         .suffix_id = *suffix_id,
                         .middle_id = *middle_id,
                         .normalizer = normalizer,
                         .normalized_matcher = AddedTokenMatcher(tokens, /*normalized=*/true,
                                                                 config.split_special_tokens)};
}

absl::StatusOr<Pipeline> ParsePipeline(const JsonNode& root, const TokenizerConfig& config) {
  // Like transformers, this neither truncates nor pads.
  RETURN_IF_ERROR(root.CheckKeys({"version", "truncation", "padding", "added_tokens", "normalizer",
                                  "pre_tokenizer", "model", "post_processor", "decoder"}));
  ASSIGN_OR_RETURN(const absl::string_view version, root["version"].GetString("1.0"));
  if (version != "1.0") return root["version"].MakeUnsupportedError();

  ASSIGN_OR_RETURN(Bpe model, Bpe::Parse(root["model"]));
  ASSIGN_OR_RETURN(Normalizer normalizer, Normalizer::Parse(root["normalizer"]));
  ASSIGN_OR_RETURN(Decoder decoder, Decoder::Parse(root["decoder"]));
  AddedVocabulary vocabulary(model.vocabulary(), normalizer);
  RETURN_IF_ERROR(AddAllTokens(root, config, vocabulary));
  const int vocab_size = vocabulary.GetIdUpperBound();

  Json pre_tokenizer_json = root["pre_tokenizer"].json();
  if (config.fix_mistral_regex) {
    pre_tokenizer_json = FixMistralPreTokenizer(std::move(pre_tokenizer_json), vocab_size);
  }
  ASSIGN_OR_RETURN(PreTokenizer pre_tokenizer,
                   PreTokenizer::Parse(JsonNode(pre_tokenizer_json, "pre_tokenizer")));
  ASSIGN_OR_RETURN(PostProcessor post_processor,
                   BuildPostProcessor(root["post_processor"], config, vocabulary));

  // `vocabulary` refers to `model` and `normalizer`, so it is invalid once they are moved.
  const std::optional<TokenId> eos_token_id = FindNamedTokenId("eos_token", config, vocabulary);
  std::optional<InfillingFormat> infilling_format = BuildInfillingFormat(config, vocabulary);
  const std::vector<AddedToken> added_tokens = vocabulary.ListTokens();
  absl::flat_hash_map<TokenId, AddedToken> added_tokens_by_id;
  for (const AddedToken& token : added_tokens) added_tokens_by_id.emplace(token.id, token);
  std::map<std::string, std::string> named_tokens;
  for (const auto& [name, spec] : config.declarations.named_tokens.entries()) {
    if (!spec.content.empty()) named_tokens[name] = spec.content;
  }

  return Pipeline{.raw_matcher = AddedTokenMatcher(added_tokens, /*normalized=*/false,
                                                   config.split_special_tokens),
                  .normalizer = std::move(normalizer),
                  .normalized_matcher = AddedTokenMatcher(added_tokens, /*normalized=*/true,
                                                          config.split_special_tokens),
                  .pre_tokenizer = std::move(pre_tokenizer),
                  .model = std::move(model),
                  .post_processor = std::move(post_processor),
                  .decoder = std::move(decoder),
                  .added_tokens = std::move(added_tokens_by_id),
                  .vocab_size = vocab_size,
                  .eos_token_id = eos_token_id,
                  .infilling_format = std::move(infilling_format),
                  .named_tokens = std::move(named_tokens)};
}

}  // namespace

absl::StatusOr<Pipeline> BuildPipeline(const TokenizerFiles& files) {
  ASSIGN_OR_RETURN(JsonFile tokenizer_file, JsonFile::Parse(files, kTokenizerFile));
  ASSIGN_OR_RETURN(const TokenizerConfig config,
                   TokenizerConfig::Parse(files, tokenizer_file.GetRoot()));
  config.ReplaceComponents(tokenizer_file.json);
  absl::StatusOr<Pipeline> pipeline = ParsePipeline(tokenizer_file.GetRoot(), config);
  RETURN_IF_ERROR(WithContext(kTokenizerFile, pipeline.status()));
  return pipeline;
}

}  // namespace caravan::tokenizer
