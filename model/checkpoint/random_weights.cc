#include "model/checkpoint/random_weights.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/progress_bar.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/safetensors.h"

namespace caravan {
namespace {

// A matrix's gain is the standard deviation of its outputs for inputs with unit variance.
constexpr float kLogitGain = 2.5;
constexpr float kQueryKeyGain = 1.5;  // Its square is the attention scores' standard deviation.

// The elements are uniformly distributed in [mean - range / 2, mean + range / 2).
struct RandomTensor {
  std::string name;
  std::vector<int> shape;
  float mean;
  float range;
  uint64_t seed;

  int64_t CountElements() const {
    return shape.size() == 1 ? shape[0] : int64_t{shape[0]} * shape[1];
  }

  // Either the multiplication or the addition is always exact, so FMA contraction cannot change
  // the result.
  float GenerateElement(int64_t index) const {
    return mean + (ToUniformFloat(Mix64(seed + index)) - 0.5F) * range;
  }
};

std::vector<RandomTensor> ListTensors(const ModelConfig& config, uint64_t seed) {
  std::vector<RandomTensor> tensors;
  const auto add_tensor = [&](const std::string& name, std::vector<int> shape, float mean,
                              float range) {
    tensors.push_back({name, std::move(shape), mean, range, Mix64(Mix64(seed) + tensors.size())});
  };
  const auto add_norm = [&](const std::string& name, int size) {
    add_tensor(name + ".weight", {size}, 1, 1);
  };
  const auto add_bias = [&](const std::string& name, int size) {
    add_tensor(name + ".bias", {size}, 0, 2);
  };
  const auto add_matrix = [&](const std::string& name, int num_rows, int num_columns,
                              float gain = 1) {
    add_tensor(name + ".weight", {num_rows, num_columns}, 0,
               gain * std::sqrt(12 / static_cast<float>(num_columns)));
  };

  const int hidden_size = config.hidden_size;
  const int query_size = config.GetQuerySize();
  const int kv_size = config.GetKvSize();
  add_matrix("model.embed_tokens", config.vocab_size, hidden_size, kLogitGain);
  for (int i = 0; i < config.num_layers; ++i) {
    const std::string prefix = absl::StrCat("model.layers.", i, ".");
    add_norm(prefix + "input_layernorm", hidden_size);
    if (config.has_fused_projections) {
      add_matrix(prefix + "self_attn.qkv_proj", query_size + 2 * kv_size, hidden_size,
                 kQueryKeyGain);
    } else {
      add_matrix(prefix + "self_attn.q_proj", query_size, hidden_size, kQueryKeyGain);
      add_matrix(prefix + "self_attn.k_proj", kv_size, hidden_size, kQueryKeyGain);
      add_matrix(prefix + "self_attn.v_proj", kv_size, hidden_size);
    }
    if (config.has_qkv_bias) {
      add_bias(prefix + "self_attn.q_proj", query_size);
      add_bias(prefix + "self_attn.k_proj", kv_size);
      add_bias(prefix + "self_attn.v_proj", kv_size);
    }
    if (config.has_qk_norm) {
      add_norm(prefix + "self_attn.q_norm", config.head_size);
      add_norm(prefix + "self_attn.k_norm", config.head_size);
    }
    add_matrix(prefix + "self_attn.o_proj", hidden_size, query_size);
    if (config.has_attention_output_bias) add_bias(prefix + "self_attn.o_proj", hidden_size);
    add_norm(prefix + "post_attention_layernorm", hidden_size);
    if (config.has_fused_projections) {
      add_matrix(prefix + "mlp.gate_up_proj", 2 * config.intermediate_size, hidden_size);
    } else {
      add_matrix(prefix + "mlp.gate_proj", config.intermediate_size, hidden_size);
      add_matrix(prefix + "mlp.up_proj", config.intermediate_size, hidden_size);
    }
    add_matrix(prefix + "mlp.down_proj", hidden_size, config.intermediate_size);
    if (config.has_mlp_bias) {
      add_bias(prefix + "mlp.gate_proj", config.intermediate_size);
      add_bias(prefix + "mlp.up_proj", config.intermediate_size);
      add_bias(prefix + "mlp.down_proj", hidden_size);
    }
  }
  add_norm("model.norm", hidden_size);
  if (!config.has_tied_embeddings)
    add_matrix("lm_head", config.vocab_size, hidden_size, kLogitGain);
  return tensors;
}

// Rounds to nearest, ties to even. `value` must be in the finite range of fp16.
uint16_t ToFp16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::abs(value);
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);  // Subnormal.
  const auto bits = std::bit_cast<uint32_t>(magnitude * 0x1p-112F);
  return sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

template <typename T>
absl::string_view ViewAsBytes(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

class ShardWriter {
 public:
  ShardWriter(DType dtype, int64_t total_bytes) : dtype_(dtype) {
    constexpr int64_t kMinBytesForProgressBar = 100'000'000;
    if (total_bytes > kMinBytesForProgressBar) {
      progress_bar_.emplace("Writing", total_bytes, "MB", 1'000'000);
    }
  }

  absl::Status WriteShard(std::span<const RandomTensor> tensors,
                          const std::filesystem::path& path) {
    ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT | O_EXCL));
    RETURN_IF_ERROR(file.Write(BuildHeader(tensors)));
    for (const RandomTensor& tensor : tensors) RETURN_IF_ERROR(WriteTensor(tensor, file));
    return absl::OkStatus();
  }

 private:
  std::string BuildHeader(std::span<const RandomTensor> tensors) const {
    Json header = {{"__metadata__", {{"format", "pt"}}}};
    int64_t start_offset = 0;
    for (const RandomTensor& tensor : tensors) {
      const int64_t end_offset = start_offset + tensor.CountElements() * GetDTypeSize(dtype_);
      header[tensor.name] = {{"dtype", std::string(GetSafetensorsDTypeName(dtype_))},
                             {"shape", tensor.shape},
                             {"data_offsets", {start_offset, end_offset}}};
      start_offset = end_offset;
    }
    std::string text = header.dump();
    const uint64_t header_bytes = RoundUp(static_cast<int>(text.size()), 8);
    text.resize(header_bytes, ' ');
    return absl::StrCat(ViewAsBytes(std::span(&header_bytes, 1)), text);
  }

  absl::Status WriteTensor(const RandomTensor& tensor, File& file) {
    if (dtype_ == DType::kBf16) {
      return WriteConvertedTensor(tensor, file, [](float x) { return ToBf16(x); });
    }
    if (dtype_ == DType::kFp16) {
      return WriteConvertedTensor(tensor, file, [](float x) { return ToFp16(x); });
    }
    return WriteConvertedTensor(tensor, file, [](float x) { return x; });
  }

  template <typename Convert>
  absl::Status WriteConvertedTensor(const RandomTensor& tensor, File& file, Convert convert) {
    constexpr int64_t kElementsPerChunk = 1 << 18;
    std::vector<decltype(convert(0))> chunk;
    for (int64_t offset = 0; offset < tensor.CountElements(); offset += kElementsPerChunk) {
      chunk.resize(std::min(kElementsPerChunk, tensor.CountElements() - offset));
      for (int i = 0; i < chunk.size(); ++i) chunk[i] = convert(tensor.GenerateElement(offset + i));
      RETURN_IF_ERROR(file.Write(ViewAsBytes(std::span(chunk))));
      written_bytes_ += std::ssize(chunk) * GetDTypeSize(dtype_);
      if (progress_bar_) progress_bar_->Update(written_bytes_);
    }
    return absl::OkStatus();
  }

  const DType dtype_;
  std::optional<ProgressBar> progress_bar_;
  int64_t written_bytes_ = 0;
};

}  // namespace

absl::Status WriteRandomWeights(const ModelConfig& config, const RandomModelOptions& options,
                                const std::filesystem::path& output_directory) {
  const std::vector<RandomTensor> tensors = ListTensors(config, options.seed);
  const int num_shards = options.num_shards;
  if (num_shards < 1 || num_shards > tensors.size()) {
    return InvalidArgument("shards must be from 1 to %d, the number of tensors, not %d",
                           tensors.size(), num_shards);
  }
  int64_t total_bytes = 0;
  for (const RandomTensor& tensor : tensors) {
    total_bytes += tensor.CountElements() * GetDTypeSize(options.dtype);
  }

  RETURN_IF_ERROR(CreateDirectories(output_directory));
  ShardWriter writer(options.dtype, total_bytes);
  if (num_shards == 1) return writer.WriteShard(tensors, output_directory / kWeightsFile);

  Json index = {{"metadata", {{"total_size", total_bytes}}}};
  for (int i = 0; i < num_shards; ++i) {
    const std::span shard_tensors(tensors.data() + tensors.size() * i / num_shards,
                                  tensors.data() + tensors.size() * (i + 1) / num_shards);
    const std::string name = absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, num_shards);
    RETURN_IF_ERROR(writer.WriteShard(shard_tensors, output_directory / name));
    for (const RandomTensor& tensor : shard_tensors) index["weight_map"][tensor.name] = name;
  }
  return WriteFile(output_directory / kShardIndexFile, index.dump(2) + "\n");
}

}  // namespace caravan
