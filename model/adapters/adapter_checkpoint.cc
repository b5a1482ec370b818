#include "model/adapters/adapter_checkpoint.h"

#include <fcntl.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/sha256.h"
#include "base/status.h"
#include "base/system_limits.h"
#include "base/text.h"
#include "model/adapters/adapter_config.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/file_names.h"

namespace caravan {
namespace {

constexpr int64_t kMaxAdapterConfigBytes = 1 << 20;
constexpr char kTensorPrefix[] = "base_model.model.";

absl::StatusOr<std::string> ReadRegularFile(const std::filesystem::path& path, int64_t max_bytes) {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY | O_NONBLOCK));
  ASSIGN_OR_RETURN(const int64_t num_bytes, file.GetSizeBytes());
  if (num_bytes <= max_bytes) return ReadFile(path);
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s has %d bytes, but the limit is %d", path.string(), num_bytes, max_bytes));
}

// Removes the matrix `name` from `tensors`.
absl::StatusOr<TensorView> TakeMatrix(const std::string& name, int num_rows, int num_columns,
                                      SafetensorsFile::TensorMap& tensors) {
  const auto node = tensors.extract(name);
  if (node.empty()) {
    return InvalidArgument("tensor %s is missing, but %s targets its module", name,
                           kAdapterConfigFile);
  }
  const StoredTensor& tensor = node.mapped();
  if (!tensor.dtype) {
    return InvalidArgument("tensor %s has dtype %s, but must be F32, F16 or BF16", name,
                           EscapeControlCharacters(tensor.dtype_name));
  }
  if (!std::ranges::equal(tensor.shape,
                          std::vector<uint64_t>{static_cast<uint64_t>(num_rows),
                                                static_cast<uint64_t>(num_columns)})) {
    return InvalidArgument(
        "tensor %s has shape [%s], but the base model and %s imply [%d, %d]; the adapter may be "
        "for another base model",
        name, absl::StrJoin(tensor.shape, ", "), kAdapterConfigFile, num_rows, num_columns);
  }
  const TensorView view = {*tensor.dtype, num_rows, num_columns,
                           reinterpret_cast<const std::byte*>(tensor.bytes.data())};
  std::vector<float> values(num_columns);
  for (int row = 0; row < num_rows; ++row) {
    view.ReadRow(row, values.data());
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      return InvalidArgument("tensor %s has a value that is not finite in row %d", name, row);
    }
  }
  return view;
}

std::string HashMatrix(const TensorView& matrix) {
  return absl::StrCat(GetDTypeName(matrix.dtype), " ",
                      ComputeSha256Hex({reinterpret_cast<const char*>(matrix.data),
                                        static_cast<size_t>(matrix.num_rows) * matrix.num_columns *
                                            GetDTypeSize(matrix.dtype)}));
}

// Compares in bf16, since the adapter may have been trained on a base model of that type.
bool AreMatricesEqual(const TensorView& left, const TensorView& right) {
  std::vector<Bf16> left_row(left.num_columns);
  std::vector<Bf16> right_row(left.num_columns);
  for (int row = 0; row < left.num_rows; ++row) {
    left.ReadRow(row, left_row.data());
    right.ReadRow(row, right_row.data());
    if (left_row != right_row) return false;
  }
  return true;
}

// peft saves copies of the vocabulary's matrices if it targets one or suspects that they were
// resized, and loads them over the base model's. Removes each unchanged copy from `tensors`.
absl::Status TakeBaseWeightCopies(const ModelConfig& model,
                                  const std::filesystem::path& model_directory,
                                  SafetensorsFile::TensorMap& tensors) {
  for (const auto& [module, suffix] : {std::pair{"model.embed_tokens", ".weight"},
                                       {"lm_head", ".weight"},
                                       {"lm_head", ".base_layer.weight"}}) {
    const std::string name = absl::StrCat(kTensorPrefix, module, suffix);
    if (!tensors.contains(name)) continue;
    ASSIGN_OR_RETURN(const TensorView copy,
                     TakeMatrix(name, model.vocab_size, model.hidden_size, tensors));
    ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> base, Checkpoint::Open(model_directory));
    std::string base_name = absl::StrCat(module, ".weight");
    if (model.has_tied_embeddings && !base->HasTensor(base_name)) {
      base_name =
          base->HasTensor("lm_head.weight") ? "lm_head.weight" : "model.embed_tokens.weight";
    }
    const absl::StatusOr<TensorView> original =
        base->GetMatrix(base_name, model.vocab_size, model.hidden_size);
    if (!original.ok() || !AreMatricesEqual(copy, *original)) {
      return InvalidArgument(
          "tensor %s differs from the base model's %s, which an adapter cannot replace", name,
          base_name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<AdapterCheckpoint> AdapterCheckpoint::Read(
    const std::filesystem::path& directory, const ModelConfig& model,
    const std::filesystem::path& model_directory) {
  if (!PathExists(directory / kAdapterConfigFile)) {
    return InvalidArgument(
        "%s has no %s; an adapter must be in the format of PEFT's "
        "save_pretrained()",
        directory.string(), kAdapterConfigFile);
  }
  if (!PathExists(directory / kAdapterWeightsFile)) {
    return InvalidArgument("%s has no %s%s", directory.string(), kAdapterWeightsFile,
                           PathExists(directory / "adapter_model.bin")
                               ? ", and adapter_model.bin is a PyTorch pickle; load the adapter "
                                 "with PEFT and call save_pretrained() to convert it"
                               : "");
  }
  ASSIGN_OR_RETURN(const std::string config_json,
                   ReadRegularFile(directory / kAdapterConfigFile, kMaxAdapterConfigBytes));
  ASSIGN_OR_RETURN(const int64_t available_bytes, GetAvailableMemoryBytes());
  // A growing string briefly needs twice its size.
  ASSIGN_OR_RETURN(std::string safetensors,
                   ReadRegularFile(directory / kAdapterWeightsFile, available_bytes / 2));
  absl::StatusOr<AdapterCheckpoint> adapter =
      Parse(config_json, std::move(safetensors), model, model_directory);
  if (!adapter.ok()) return WithContext(directory.string(), adapter.status());
  return adapter;
}

absl::StatusOr<AdapterCheckpoint> AdapterCheckpoint::Parse(
    absl::string_view config_json, std::string safetensors, const ModelConfig& model,
    const std::filesystem::path& model_directory) {
  const absl::StatusOr<AdapterConfig> config = AdapterConfig::Parse(config_json);
  RETURN_IF_ERROR(WithContext(kAdapterConfigFile, config.status()));
  AdapterCheckpoint adapter;
  adapter.contents_ = std::make_unique<std::string>(std::move(safetensors));
  absl::StatusOr<SafetensorsFile::TensorMap> tensors =
      SafetensorsFile::ParseContents(*adapter.contents_);
  RETURN_IF_ERROR(WithContext(kAdapterWeightsFile, tensors.status()));
  RETURN_IF_ERROR(adapter.ReadUpdates(*config, model, *tensors));
  RETURN_IF_ERROR(TakeBaseWeightCopies(model, model_directory, *tensors));
  if (!tensors->empty()) {
    return InvalidArgument(
        "tensor %s is not the lora_A or lora_B of a linear layer that %s targets in this model",
        EscapeControlCharacters(tensors->begin()->first), kAdapterConfigFile);
  }
  if (adapter.updates_.empty()) {
    return InvalidArgument("target_modules in %s matches no linear layer of this model",
                           kAdapterConfigFile);
  }
  return adapter;
}

absl::Status AdapterCheckpoint::ReadUpdates(const AdapterConfig& config, const ModelConfig& model,
                                            SafetensorsFile::TensorMap& tensors) {
  std::string fingerprint;
  for (const auto& [name, num_parameters, is_embedding] : model.ListMatrixModules()) {
    ASSIGN_OR_RETURN(const auto settings, config.FindModuleSettings(name));
    if (!settings) continue;
    if (is_embedding) {
      return InvalidArgument("%s: target_modules includes %s, but only linear layers are supported",
                             kAdapterConfigFile, name);
    }
    // One dimension of each matrix is the hidden size.
    int num_inputs = model.hidden_size;
    int num_outputs = num_parameters / model.hidden_size;
    if (name.ends_with(".o_proj") || name.ends_with(".down_proj"))
      std::swap(num_inputs, num_outputs);
    LowRankUpdate update = {.scale = settings->scale};
    const std::string prefix = absl::StrCat(kTensorPrefix, name);
    ASSIGN_OR_RETURN(update.a,
                     TakeMatrix(prefix + ".lora_A.weight", settings->rank, num_inputs, tensors));
    ASSIGN_OR_RETURN(update.b,
                     TakeMatrix(prefix + ".lora_B.weight", num_outputs, settings->rank, tensors));
    updates_.emplace(name, update);
    max_rank_ = std::max(max_rank_, settings->rank);
    absl::StrAppendFormat(&fingerprint, "%s %a %s %s\n", name, update.scale, HashMatrix(update.a),
                          HashMatrix(update.b));
  }
  digest_ = ComputeSha256Hex(fingerprint);
  return absl::OkStatus();
}

const LowRankUpdate* AdapterCheckpoint::FindUpdate(const std::string& module_name) const {
  const auto entry = updates_.find(module_name);
  return entry == updates_.end() ? nullptr : &entry->second;
}

}  // namespace caravan
