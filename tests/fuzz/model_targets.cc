// Fuzz targets for the checkpoint and tokenizer parsers, and for encoding and decoding text.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/json.h"
#include "base/utf8.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/random_model.h"
#include "model/checkpoint/safetensors.h"
#include "model/checkpoint/synthetic_tokenizer.h"
#include "model/tokenizer/nfc.h"
#include "model/tokenizer/stream_decoder.h"
#include "model/tokenizer/tokenizer.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

void CheckSafetensorsFile(absl::string_view bytes) {
  const auto file = SafetensorsFile::Open(WriteMemoryFile(bytes));
  if (!file.ok()) return;
  for (const auto& [name, tensor] : (*file)->tensors()) {
    CheckOrAbort(bytes.find(tensor.bytes) != absl::string_view::npos);
    if (!tensor.dtype) continue;
    double expected_bytes = GetDTypeSize(*tensor.dtype);
    for (const uint64_t dimension : tensor.shape) expected_bytes *= dimension;
    CheckOrAbort(expected_bytes == tensor.bytes.size());
  }
}

// Parses `input` as a safetensors file, as a shard index, and as a header and data separated by a
// NUL byte. The last form computes the header size, which random mutations rarely keep consistent.
void FuzzSafetensors(absl::string_view input) {
  CheckSafetensorsFile(input);
  for (const std::string& shard_name :
       ReadShardNames(WriteMemoryFile(input)).value_or(std::set<std::string>())) {
    const std::filesystem::path shard_path = std::filesystem::path("/model") / shard_name;
    CheckOrAbort(shard_path.lexically_normal().string().starts_with("/model/"));
  }
  const uint64_t header_bytes = input.find('\0');
  if (header_bytes == absl::string_view::npos) return;
  std::string file(reinterpret_cast<const char*>(&header_bytes), sizeof(header_bytes));
  CheckSafetensorsFile(
      file.append(input.data(), input.size()).erase(sizeof(header_bytes) + header_bytes, 1));
}

std::vector<std::string> MakeSafetensorsSeeds() {
  const std::string header = R"({"__metadata__":{"format":"pt"},
"a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},
"b":{"dtype":"F32","shape":[1],"data_offsets":[8,12]},
"c":{"dtype":"I8","shape":[],"data_offsets":[12,13]}})";
  return {header + '\0' + "thirteen byte", R"({"weight_map":{"a":"one","b":"two.safetensors"}})"};
}

void FuzzConfig(absl::string_view input) {
  const absl::StatusOr<ModelConfig> config = ParseModelConfig(input);
  if (!config.ok()) return;
  CheckOrAbort(config->num_layers > 0 && config->num_heads % config->num_kv_heads == 0);
  CheckOrAbort(config->layer_attention.size() == config->num_layers &&
               config->GetMaxWindowSize() > 0);
  CheckOrAbort(config->rope.num_pairs() > 0 && config->rope.num_pairs() * 2 <= config->head_size);
  CheckOrAbort(std::isfinite(config->rope.attention_factor));
  const RopeView rope = RopeView::FromConfig(config->rope);
  for (int pair_index = 0; pair_index < rope.num_pairs; ++pair_index) {
    for (const int length : {1, config->context_length}) {
      CheckOrAbort(
          std::isfinite(rope.ComputeFrequency(length, pair_index) * config->context_length));
    }
  }
  for (const TokenId token : config->eos_token_ids) {
    CheckOrAbort(token >= 0 && token < config->vocab_size);
  }
}

std::vector<std::string> MakeConfigSeeds() {
  Json v5_config = ParseJson(GetShapeConfigJson("tiny").value()).value();
  v5_config.erase("rope_theta");
  v5_config["rope_parameters"] = {{"rope_type", "linear"}, {"rope_theta", 1e4}, {"factor", 2}};
  v5_config["eos_token_id"] = {1, 2};
  std::vector<std::string> seeds = {GetShapeConfigJson("135M").value(),
                                    GetShapeConfigJson("8B").value(), v5_config.dump()};
  for (const char* patch :
       {R"({"model_type": "mistral", "architectures": ["MistralForCausalLM"],
            "sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]})",
        R"({"model_type": "qwen2", "architectures": null, "use_sliding_window": false})",
        R"({"model_type": "qwen3", "architectures": null, "head_dim": null,
            "layer_types": ["full_attention", "full_attention"]})",
        R"({"model_type": "granite", "attention_multiplier": 0.1, "mlp_bias": true,
            "rope_parameters": {"rope_type": "dynamic"}})",
        R"({"model_type": "smollm3", "no_rope_layers": [1, 0], "use_sliding_window": true,
            "rope_parameters": {"rope_type": "yarn", "beta_fast": 16, "mscale": 1}})",
        R"({"model_type": "phi3", "partial_rotary_factor": 0.125, "rope_parameters":
            {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]}})"}) {
    v5_config.merge_patch(ParseJson(patch).value());
    seeds.push_back(v5_config.dump());
    v5_config.erase("layer_types");
  }
  return seeds;
}

void CheckDecoding(const Tokenizer& tokenizer, std::span<const TokenId> tokens) {
  CheckOrAbort(IsValidUtf8(tokenizer.Decode(tokens, /*skip_special_tokens=*/false)));
  StreamDecoder decoder(tokenizer, tokens.first(tokens.size() / 2));
  for (const TokenId token : tokens) {
    std::string delta;
    decoder.Append(token, delta);
    CheckOrAbort(IsValidUtf8(delta));
  }
}

// `input` is a sequence of files in this order, separated by NUL bytes.
void FuzzTokenizer(absl::string_view input) {
  constexpr std::array kFileNames = {kTokenizerFile, kTokenizerConfigFile, kConfigFile,
                                     kSpecialTokensMapFile, kAddedTokensFile};
  const std::vector<std::string> file_contents = absl::StrSplit(input, '\0');
  TokenizerFiles files;
  for (const auto& [name, contents] : std::views::zip(kFileNames, file_contents)) {
    files[name] = contents;
  }
  const auto tokenizer = Tokenizer::Create(std::move(files));
  if (!tokenizer.ok()) return;
  CheckOrAbort((*tokenizer)->eos_token_id().value_or(0) < (*tokenizer)->vocab_size());
  const auto tokens =
      (*tokenizer)->Encode(" It's 1234<FILL_ME> <s>nai\u0308ve\r\n 砂漠 🐪<|endoftext|>", true);
  if (!tokens.ok()) return;
  for (const TokenId token : *tokens) {
    CheckOrAbort(token >= 0 && token < (*tokenizer)->vocab_size());
  }
  CheckDecoding(**tokenizer, *tokens);
}

// Qwen's tokenizers use the NFC normalizer.
std::string AddNfcNormalizer(const std::string& tokenizer_json) {
  Json json = ParseJson(tokenizer_json).value();
  json["normalizer"] = {{"type", "NFC"}};
  return json.dump();
}

// Returns the seeds that add configuration files to `tokenizer_json`.
std::vector<std::string> MakeDirectorySeeds(const std::string& tokenizer_json) {
  std::vector<std::string> seeds;
  for (const char* tokenizer_config :
       {R"({"tokenizer_class": "LlamaTokenizerFast", "legacy": false, "add_prefix_space": true,
            "eos_token": {"__type": "AddedToken", "content": "</s>", "lstrip": true},
            "added_tokens_decoder": {"6": {"content": "12", "special": true, "normalized": true}},
            "extra_special_tokens": {"image": "<image>"}, "split_special_tokens": true})",
        R"({"tokenizer_class": "CodeLlamaTokenizer", "additional_special_tokens": ["34"],
            "auto_map": {"AutoTokenizer": []}, "fast_tokenizer_files": ["tokenizer.json"]})",
        R"({"fix_mistral_regex": true, "trust_remote_code": false, "tool_token": "<tool>"})"}) {
    const std::array<absl::string_view, 5> files = {
        tokenizer_json, tokenizer_config,
        R"({"model_type": "qwen3", "transformers_version": "4.51.0"})",
        R"({"pad_token": {"content": "<pad>"}, "extra_special_tokens": ["ve"]})",
        R"({"<pad>": 6})"};
    seeds.push_back(absl::StrJoin(files, absl::string_view("\0", 1)));
  }
  return seeds;
}

// Each tokenizer also appears with a minimal vocabulary, so that more mutations hit its components.
std::vector<std::string> MakeTokenizerSeeds() {
  std::vector<std::string> seeds = {BuildSyntheticTokenizerJson(260)};
  for (const char* name : {"llama2", "llama3"}) {
    Json json = ReadJsonFile(GetTestTokenizerPath(name) / kTokenizerFile).value();
    seeds.push_back(json.dump());
    json["model"]["vocab"] = {{"<unk>", 0}, {"<s>", 1}, {"</s>", 2}, {"I", 3}, {"t", 4}, {"It", 5}};
    json["model"]["merges"] = Json::array({"I t"});
    seeds.push_back(json.dump());
    json["added_tokens"] = Json::array();
    json["post_processor"] = nullptr;
    seeds.append_range(MakeDirectorySeeds(json.dump()));
    seeds.push_back(json.dump());
  }
  Json json = ParseJson(AddNfcNormalizer(seeds.back())).value();
  Json& steps = json["pre_tokenizer"]["pretokenizers"];
  steps[0].update({{"pattern", {{"Regex", "[a-z]*"}}}, {"behavior", "MergedWithNext"}});
  steps.push_back({{"type", "Punctuation"}, {"behavior", "Removed"}});
  seeds.push_back(json.dump());
  return seeds;
}

void FuzzText(absl::string_view input) {
  static const std::array tokenizers = {
      Tokenizer::Create({{kTokenizerFile, BuildSyntheticTokenizerJson(600)}}).value(),
      Tokenizer::Create({{kTokenizerFile, AddNfcNormalizer(BuildSyntheticTokenizerJson(600))}})
          .value(),
      Tokenizer::Load(GetTestTokenizerPath("llama3")).value(),
      Tokenizer::Load(GetTestTokenizerPath("llama2")).value()};
  std::vector<TokenId> token_ids;
  for (size_t i = 1; i < input.size(); i += 2) {
    token_ids.push_back(input[i - 1] % 4 * 256 + static_cast<uint8_t>(input[i]));
  }
  for (const std::unique_ptr<Tokenizer>& tokenizer : tokenizers) {
    CheckDecoding(*tokenizer, token_ids);
    const auto tokens = tokenizer->Encode(input, /*add_special_tokens=*/false);
    CheckOrAbort(tokens.ok() == IsValidUtf8(input));
    if (!tokens.ok()) continue;
    CheckDecoding(*tokenizer, *tokens);
    // A byte-level tokenizer without a normalizer round-trips exactly.
    const std::string text = tokenizer->Decode(*tokens, false);
    if (tokenizer == tokenizers[0]) CheckOrAbort(text == input);
    if (tokenizer == tokenizers[1]) {
      CheckOrAbort(tokenizer::NormalizeNfc(text) == tokenizer::NormalizeNfc(input));
    }
  }
}

std::vector<std::string> MakeTextSeeds() {
  return {"The caravan's 40 camels   left at 5:30.\r\n\n\t", "naïve e\u0301 砂漠 🐪 \u00a0٣٤",
          "<s>a</s> <|endoftext|><|begin_of_text|> ▁<0x41>",
          "a\u0315\u0300\u05ae \u1112\u1161\u11ab\uac00\u11a7 \u212b\u0958\u1f82\U0001d160"};
}

}  // namespace

FuzzTarget MakeSafetensorsTarget() { return {FuzzSafetensors, MakeSafetensorsSeeds}; }
FuzzTarget MakeConfigTarget() { return {FuzzConfig, MakeConfigSeeds}; }
FuzzTarget MakeTokenizerTarget() { return {FuzzTokenizer, MakeTokenizerSeeds}; }
FuzzTarget MakeTextTarget() { return {FuzzText, MakeTextSeeds}; }

}  // namespace caravan
