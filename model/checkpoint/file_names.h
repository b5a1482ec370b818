#pragma once

#include <array>

namespace caravan {

// The file names in a Hugging Face model directory.
inline constexpr char kConfigFile[] = "config.json";
inline constexpr char kGenerationConfigFile[] = "generation_config.json";
inline constexpr char kTokenizerFile[] = "tokenizer.json";
inline constexpr char kTokenizerConfigFile[] = "tokenizer_config.json";
inline constexpr char kSpecialTokensMapFile[] = "special_tokens_map.json";
inline constexpr char kAddedTokensFile[] = "added_tokens.json";
inline constexpr char kAdapterConfigFile[] = "adapter_config.json";
inline constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";
inline constexpr char kWeightsFile[] = "model.safetensors";
inline constexpr char kShardIndexFile[] = "model.safetensors.index.json";

// Older checkpoints declare their quantization in one of these files, and not in config.json.
struct QuantizationFile {
  const char* name;
  const char* default_method;
};
inline constexpr std::array kQuantizationFiles = {QuantizationFile{"quantize_config.json", "gptq"},
                                                  QuantizationFile{"quant_config.json", "awq"}};

// Small files that a model may lack. The last two may contain the chat template, which routers
// request from the server.
inline constexpr std::array kOptionalFiles = {kGenerationConfigFile, kSpecialTokensMapFile,
                                              kAddedTokensFile, kTokenizerConfigFile,
                                              "chat_template.jinja"};

}  // namespace caravan
