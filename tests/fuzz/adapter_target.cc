// A fuzz target for PEFT adapters. An input is adapter_config.json, a zero byte and the weights.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "model/adapters/adapter_checkpoint.h"
#include "tests/fuzz/fuzz.h"
#include "tests/model/adapters/adapter_files.h"

namespace caravan {
namespace {

ModelConfig MakeAdaptedModelConfig() {
  return {.vocab_size = 8,
          .hidden_size = 8,
          .intermediate_size = 8,
          .num_layers = 2,
          .num_heads = 1,
          .num_kv_heads = 1,
          .head_size = 16};
}

void FuzzAdapter(absl::string_view input) {
  const std::pair<std::string, std::string> files = absl::StrSplit(input, absl::MaxSplits('\0', 1));
  const ModelConfig model = MakeAdaptedModelConfig();
  const auto adapter = AdapterCheckpoint::Parse(files.first, files.second, model, "/nonexistent");
  if (!adapter.ok()) return;
  CheckOrAbort(adapter->max_rank() >= 1 && adapter->max_rank() <= kMaxAdapterRank);
  for (const MatrixModule& module : model.ListMatrixModules()) {
    const LowRankUpdate* const update = adapter->FindUpdate(module.name);
    if (update == nullptr) continue;
    CheckOrAbort(update->a.num_rows == update->b.num_columns &&
                 update->a.num_columns * update->b.num_rows == module.num_parameters);
  }
}

std::vector<std::string> MakeAdapterSeeds() {
  AdapterFiles files =
      AdapterFiles::MakeRandom(MakeAdaptedModelConfig(), {"o_proj", "lm_head"}, 1, /*seed=*/0);
  std::vector<std::string> seeds;
  for (const char* patch :
       {R"({"use_rslora": true, "rank_pattern": {"o_proj": 1}, "alpha_pattern": {"1\\..*": 2}})",
        R"({"layers_to_transform": [0, 1], "layers_pattern": "layers", "bias": "none"})",
        R"({"target_modules": ".*o_proj|lm_head", "exclude_modules": ["x"],
            "layers_to_transform": null, "init_lora_weights": "eva"})"}) {
    files.config.merge_patch(Json::parse(patch));
    seeds.push_back(files.config.dump() + '\0' + files.SerializeTensors());
  }
  return seeds;
}

}  // namespace

FuzzTarget MakeAdapterTarget() { return {FuzzAdapter, MakeAdapterSeeds}; }

}  // namespace caravan
