#include "model/checkpoint/checkpoint.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <initializer_list>
#include <mutex>
#include <ranges>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "model/checkpoint/model_directory.h"
#include "model/checkpoint/safetensors.h"

namespace caravan {
namespace {

bool HasAnyPrefix(absl::string_view name, std::initializer_list<absl::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return absl::StartsWith(name, prefix); });
}

// A base model is saved without the "model." prefix, and a wrapped causal LM with an extra prefix.
std::string CanonicalizeTensorName(absl::string_view stored_name) {
  if (HasAnyPrefix(stored_name, {"model.model.", "model.lm_head."})) {
    return std::string(absl::StripPrefix(stored_name, "model."));
  }
  const bool is_base_model_name = HasAnyPrefix(stored_name, {"embed_tokens.", "layers.", "norm."});
  return absl::StrCat(is_base_model_name ? "model." : "", stored_name);
}

// True for the buffers that older versions of transformers saved and that the config determines,
// and for the value head that TRL adds in training.
bool IsIgnorableTensor(absl::string_view name) {
  const std::initializer_list<absl::string_view> suffixes = {
      "rotary_emb.inv_freq", "rotary_emb.original_inv_freq", "rotary_emb.cos_cached",
      "rotary_emb.sin_cached", "position_ids"};
  return absl::StartsWith(name, "v_head.") ||
         std::ranges::any_of(suffixes, [&](auto suffix) { return absl::EndsWith(name, suffix); });
}

std::vector<float> ConvertFp64ToFp32(absl::string_view bytes) {
  std::vector<float> values(bytes.size() / sizeof(double));
  for (size_t index = 0; index < values.size(); ++index) {
    double value;
    std::memcpy(&value, bytes.data() + index * sizeof(value), sizeof(value));
    values[index] = static_cast<float>(value);
  }
  return values;
}

}  // namespace

struct Checkpoint::TensorEntry {
  absl::string_view stored_name;  // Points into files_, as does `tensor`.
  const StoredTensor* tensor;
  std::atomic<bool> is_used = false;
  std::once_flag conversion_flag;
  std::vector<float> converted_values;  // For an F64 tensor, after its first use.
};

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::Open(
    const std::filesystem::path& model_directory) {
  ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> paths,
                   FindWeightFiles(model_directory));
  std::unique_ptr<Checkpoint> checkpoint(new Checkpoint(model_directory));
  for (const std::filesystem::path& path : paths) RETURN_IF_ERROR(checkpoint->AddFile(path));
  return checkpoint;
}

Checkpoint::Checkpoint(std::filesystem::path model_directory)
    : model_directory_(std::move(model_directory)) {}

Checkpoint::~Checkpoint() = default;

// As in transformers, a shard contributes all of its tensors, whichever the index maps to it, and
// overrides earlier shards.
absl::Status Checkpoint::AddFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(files_.emplace_back(), SafetensorsFile::Open(path));
  for (const auto& [stored_name, tensor] : files_.back()->tensors()) {
    if (absl::StrContains(stored_name, ".lora_A.")) {
      return InvalidArgument(
          "%s: tensor %s belongs to a LoRA adapter; merge it with PEFT's merge_and_unload(), and "
          "save the result",
          path.string(), EscapeControlCharacters(stored_name));
    }
    std::unique_ptr<TensorEntry>& entry = tensors_[CanonicalizeTensorName(stored_name)];
    if (entry != nullptr && entry->stored_name != stored_name) {
      return InvalidArgument("%s: tensors %s and %s are the same parameter; remove one",
                             path.string(), EscapeControlCharacters(entry->stored_name),
                             EscapeControlCharacters(stored_name));
    }
    entry = std::make_unique<TensorEntry>(stored_name, &tensor);
  }
  return absl::OkStatus();
}

std::vector<std::string> Checkpoint::ListTensorNames() const {
  return {std::from_range, std::views::keys(tensors_)};
}

bool Checkpoint::HasTensor(const std::string& name) const { return tensors_.contains(name); }

const StoredTensor* Checkpoint::FindTensor(const std::string& name) const {
  return HasTensor(name) ? tensors_.at(name)->tensor : nullptr;
}

absl::StatusOr<TensorView> Checkpoint::GetMatrix(const std::string& name, int num_rows,
                                                 int num_columns) const {
  return GetTensor(name, {num_rows, num_columns});
}

absl::StatusOr<TensorView> Checkpoint::GetVector(const std::string& name, int num_elements) const {
  return GetTensor(name, {num_elements});
}

absl::StatusOr<TensorView> Checkpoint::GetTensor(const std::string& name,
                                                 const std::vector<int>& expected_shape) const {
  if (!HasTensor(name)) return MakeMissingTensorError(name);
  TensorEntry& entry = *tensors_.at(name);
  const StoredTensor& tensor = *entry.tensor;
  if (!tensor.dtype && !tensor.is_fp64()) {
    return InvalidArgument("%s: tensor %s has dtype %s, but must be BF16, F16, F32 or F64",
                           model_directory_.string(), name,
                           EscapeControlCharacters(tensor.dtype_name));
  }
  RETURN_IF_ERROR(CheckShapeAndMarkUsed(name, expected_shape));
  const void* data = tensor.bytes.data();
  if (tensor.is_fp64()) {
    std::call_once(entry.conversion_flag,
                   [&] { entry.converted_values = ConvertFp64ToFp32(tensor.bytes); });
    data = entry.converted_values.data();
  }
  return TensorView{.dtype = tensor.dtype.value_or(DType::kFp32),
                    .num_rows = expected_shape.size() == 2 ? expected_shape.front() : 1,
                    .num_columns = expected_shape.empty() ? 1 : expected_shape.back(),
                    .data = static_cast<const std::byte*>(data)};
}

absl::StatusOr<const std::byte*> Checkpoint::GetTensorBytes(
    const std::string& name, absl::string_view dtype_name,
    const std::vector<int>& expected_shape) const {
  const StoredTensor* tensor = FindTensor(name);
  if (tensor == nullptr) return MakeMissingTensorError(name);
  if (tensor->dtype_name != dtype_name) {
    return InvalidArgument("%s: tensor %s has dtype %s, but the config requires %s",
                           model_directory_.string(), name,
                           EscapeControlCharacters(tensor->dtype_name), dtype_name);
  }
  RETURN_IF_ERROR(CheckShapeAndMarkUsed(name, expected_shape));
  return reinterpret_cast<const std::byte*>(tensor->bytes.data());
}

void Checkpoint::MarkTensorUsed(const std::string& name) const {
  if (HasTensor(name)) tensors_.at(name)->is_used = true;
}

absl::Status Checkpoint::CheckShapeAndMarkUsed(const std::string& name,
                                               const std::vector<int>& expected_shape) const {
  const std::vector<uint64_t>& shape = tensors_.at(name)->tensor->shape;
  if (!std::ranges::equal(shape, expected_shape)) {
    return InvalidArgument("%s: tensor %s has shape [%s], but the config requires [%s]",
                           model_directory_.string(), name, absl::StrJoin(shape, ", "),
                           absl::StrJoin(expected_shape, ", "));
  }
  MarkTensorUsed(name);
  return absl::OkStatus();
}

absl::Status Checkpoint::MakeMissingTensorError(const std::string& name) const {
  std::string message = absl::StrCat(model_directory_.string(), ": tensor ", name, " is missing");
  // A wrapper module, such as torch.compile's "_orig_mod", prefixes every name.
  for (const auto& [other_name, entry] : tensors_) {
    if (!other_name.ends_with("." + name)) continue;
    absl::StrAppend(&message, ", but ", EscapeControlCharacters(entry->stored_name),
                    " exists; save the unwrapped model");
    break;
  }
  return absl::NotFoundError(message);
}

absl::Status Checkpoint::CheckAllTensorsUsed() const {
  constexpr size_t kMaxListedTensors = 16;
  std::vector<absl::string_view> unused_names;
  for (const auto& [name, entry] : tensors_) {
    if (!entry->is_used && !IsIgnorableTensor(name)) unused_names.push_back(entry->stored_name);
  }
  const size_t num_unused = unused_names.size();
  if (num_unused == 0) return absl::OkStatus();
  if (num_unused > kMaxListedTensors) {
    unused_names.resize(kMaxListedTensors);
    unused_names.emplace_back("...");
  }
  return InvalidArgument(
      "%s: the model that config.json describes leaves %d %s unused: %s; correct config.json, or "
      "save the model again without %s",
      model_directory_.string(), num_unused, num_unused == 1 ? "tensor" : "tensors",
      EscapeControlCharacters(absl::StrJoin(unused_names, ", ")), num_unused == 1 ? "it" : "them");
}

absl::Status Checkpoint::CheckFilesUnmodified() const {
  for (const auto& file : files_) RETURN_IF_ERROR(file->mapped_file().CheckUnmodified());
  return absl::OkStatus();
}

void Checkpoint::ReleasePages() const {
  for (const auto& file : files_) file->mapped_file().ReleasePages();
}

}  // namespace caravan
