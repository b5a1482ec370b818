// The fuzz target for quantization configs and the decoders of quantized checkpoints.

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/status.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/quantization/config_parser.h"
#include "model/checkpoint/quantization/matrix_decoder.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

// A model directory whose weights file is the file of WriteMemoryFile.
class MemoryFileModel {
 public:
  MemoryFileModel() {
    std::filesystem::create_directories(path_);
    std::filesystem::create_symlink(WriteMemoryFile(""), path_ / kWeightsFile);
  }
  ~MemoryFileModel() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

 private:
  const std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / absl::StrCat("caravan-fuzz-", getpid());
};

// A shard's inputs must have the same weights as in the whole matrix.
void CheckModuleDecoding(const QuantizedModule& module) {
  ThreadPool thread_pool(1);
  const QuantizedRows part = {&module, {0, module.num_rows}};
  const Range columns = Shard{1, 2}.GetColumnRange(module.num_columns);
  const auto matrix = DecodeMatrix(thread_pool, {&part, 1}, {0, module.num_columns});
  if (!matrix.ok()) return;
  const QuantizedMatrix slice = DecodeMatrix(thread_pool, {&part, 1}, columns).value();
  CheckOrAbort(slice.group_size % kSubgroupSize == 0 && slice.group_size <= slice.num_columns);
  std::vector<float> weights(module.num_columns);
  std::vector<float> slice_weights(columns.length);
  for (int row = 0; row < module.num_rows; ++row) {
    matrix->DequantizeRow(row, weights.data());
    slice.DequantizeRow(row, slice_weights.data());
    CheckOrAbort(std::ranges::equal(std::span(weights).subspan(columns.offset), slice_weights));
  }
}

// `input` is config.json, quantize_config.json and model.safetensors, separated by NUL bytes.
void FuzzQuantization(absl::string_view input) {
  static const MemoryFileModel model;
  std::vector<absl::string_view> files = absl::StrSplit(input, absl::MaxSplits('\0', 2));
  files.resize(3, "");
  absl::StatusOr<ModelConfig> config = ParseModelConfig(files[0]);
  if (!config.ok()) return;
  const QuantizationConfig quantization =
      ParseQuantizationFile(files[1], "gptq", *config).value_or(config->quantization);
  WriteMemoryFile(files[2]);
  const auto checkpoint = Checkpoint::Open(model.path());
  if (!checkpoint.ok()) return;
  for (const auto& [name, num_inputs] :
       {std::pair{"model.layers.0.self_attn.o_proj", config->GetQuerySize()},
        std::pair{"model.layers.0.mlp.down_proj", config->intermediate_size}}) {
    const auto scheme = FindModuleScheme(**checkpoint, quantization, name).value_or(std::nullopt);
    if (!scheme) continue;
    const auto module =
        QuantizedModule::Open(**checkpoint, name, *scheme, config->hidden_size, num_inputs);
    if (module.ok()) CheckModuleDecoding(*module);
  }
}

std::vector<std::string> MakeQuantizationSeeds() {
  std::vector<std::string> seeds;
  for (const auto& directory : std::filesystem::directory_iterator(CARAVAN_QUANTIZED_MODELS)) {
    const auto read_file = [&](const char* name) {
      return ReadFile(directory.path() / name).value_or("");
    };
    seeds.push_back(read_file(kConfigFile) + '\0' + read_file(kQuantizationFiles[0].name) + '\0' +
                    read_file(kWeightsFile));
  }
  return seeds;
}

}  // namespace

FuzzTarget MakeQuantizationTarget() { return {FuzzQuantization, MakeQuantizationSeeds}; }

}  // namespace caravan
