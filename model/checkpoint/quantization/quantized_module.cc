#include "model/checkpoint/quantization/quantized_module.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>

#include "base/numbers.h"
#include "base/status.h"
#include "kernels/quantization/quantized_matrix.h"
#include "model/checkpoint/quantization/code_unpacking.h"
#include "model/checkpoint/safetensors.h"

namespace caravan {
namespace {

bool IsAllZeroBytes(const StoredTensor& tensor) {
  return tensor.bytes.find_first_not_of('\0') == absl::string_view::npos;
}

class ModuleReader {
 public:
  ModuleReader(const Checkpoint& checkpoint, QuantizedModule& module)
      : checkpoint_(checkpoint),
        module_(module),
        scheme_(module.scheme),
        num_bits_(GetDTypeBits(scheme_.dtype)),
        group_size_(scheme_.group_size == 0 ? module.num_columns : scheme_.group_size),
        num_groups_(CeilDiv(module.num_columns, group_size_)) {}

  // The scales are [groups][outputs].
  absl::Status ReadGptqOrAwqTensors() {
    const int num_rows = module_.num_rows;
    const bool is_awq = scheme_.packing == WeightPacking::kAwq;
    ASSIGN_OR_RETURN(
        module_.codes,
        GetWords(".qweight", is_awq ? std::vector{module_.num_columns, CountWords(num_rows)}
                                    : std::vector{CountWords(module_.num_columns), num_rows}));
    RETURN_IF_ERROR(ReadScales(".scales", {num_groups_, num_rows}));
    module_.scale_row_stride = 1;
    module_.scale_group_stride = num_rows;
    RETURN_IF_ERROR(ReadGroupIndices(".g_idx"));

    ASSIGN_OR_RETURN(const std::byte* words,
                     GetWords(".qzeros", {num_groups_, CountWords(num_rows)}));
    for (size_t group = 0; group < static_cast<size_t>(num_groups_); ++group) {
      int carry = 0;
      for (int row = 0; row < num_rows; ++row) {
        if (!scheme_.carries_zero_point_offset || row * num_bits_ % 32 == 0) carry = 0;
        const int stored_index = is_awq ? row / 8 * 8 + GetAwqNibbleIndex(row % 8) : row;
        const int sum = GetPackedValue(words + group * CountWords(num_rows) * 4, stored_index) +
                        scheme_.zero_point_offset + carry;
        module_.zero_points[group * num_rows + row] = sum & ((1 << num_bits_) - 1);
        carry = sum >> num_bits_;
      }
    }
    // Some symmetric checkpoints declare the other zero-point convention. Their zero point is the
    // middle code by definition, which is what vLLM and GPTQModel use.
    if (scheme_.is_symmetric &&
        std::ranges::adjacent_find(module_.zero_points, std::not_equal_to()) ==
            module_.zero_points.end()) {
      std::ranges::fill(module_.zero_points, GetSymmetricZeroPoint(scheme_.dtype));
    }
    // AutoGPTQ saved a bias of zeros for a module that has none.
    if (const StoredTensor* bias = FindTensor(".bias"); bias != nullptr && IsAllZeroBytes(*bias)) {
      checkpoint_.MarkTensorUsed(module_.name + ".bias");
    }
    return absl::OkStatus();
  }

  // For compressed-tensors and fp8. The scales are [blocks of outputs][groups].
  absl::Status ReadRowMajorTensors() {
    RETURN_IF_ERROR(ReadRowMajorCodes());
    // Despite its name, weight_scale_inv multiplies the codes too.
    const char* scale_suffix =
        FindTensor(".weight_scale_inv") != nullptr ? ".weight_scale_inv" : ".weight_scale";
    const std::vector<int> scale_shape = ResolveScaleShape(FindTensor(scale_suffix));
    RETURN_IF_ERROR(ReadScales(scale_suffix, scale_shape));
    module_.scale_row_stride = module_.scales.size() == 1 ? 0 : num_groups_;
    module_.scale_group_stride = 1;
    RETURN_IF_ERROR(ReadGroupIndices(".weight_g_idx"));
    if (scheme_.quantizes_activations) {
      // A device computes each token's scale, which replaces the static one.
      for (const char* suffix : {".input_scale", ".input_zero_point", ".activation_scale"}) {
        checkpoint_.MarkTensorUsed(module_.name + suffix);
      }
    }
    if (!scheme_.is_symmetric) return ReadRowMajorZeroPoints(scale_shape);
    const StoredTensor* zero_points = FindTensor(".weight_zero_point");
    if (zero_points != nullptr && IsAllZeroBytes(*zero_points)) {
      checkpoint_.MarkTensorUsed(module_.name + ".weight_zero_point");
    }
    return absl::OkStatus();
  }

 private:
  int CountWords(int num_values) const { return CeilDiv(num_values, 32 / num_bits_); }

  int GetPackedValue(const std::byte* words, int index) const {
    if (num_bits_ == 8) return std::to_integer<int>(words[index]);
    return std::to_integer<int>(words[index / 2]) >> (index % 2 * 4) & 15;
  }

  const StoredTensor* FindTensor(const char* suffix) const {
    return checkpoint_.FindTensor(module_.name + suffix);
  }

  absl::StatusOr<const std::byte*> GetWords(const char* suffix,
                                            const std::vector<int>& shape) const {
    return checkpoint_.GetTensorBytes(module_.name + suffix, "I32", shape);
  }

  absl::Status ReadRowMajorCodes() {
    const std::vector shape = {module_.num_rows, module_.num_columns};
    if (scheme_.packing == WeightPacking::kUnpacked) {
      ASSIGN_OR_RETURN(module_.codes, checkpoint_.GetTensorBytes(
                                          module_.name + ".weight",
                                          scheme_.dtype == DType::kFp8 ? "F8_E4M3" : "I8", shape));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(module_.codes, GetWords(".weight_packed", {shape[0], CountWords(shape[1])}));
    const StoredTensor* tensor = FindTensor(".weight_shape");
    const bool is_int32 = tensor != nullptr && tensor->dtype_name == "I32";
    ASSIGN_OR_RETURN(
        const std::byte* bytes,
        checkpoint_.GetTensorBytes(module_.name + ".weight_shape", is_int32 ? "I32" : "I64", {2}));
    const size_t element_size = is_int32 ? 4 : 8;
    std::array<int64_t, 2> stored_shape{};
    std::memcpy(stored_shape.data(), bytes, element_size);
    std::memcpy(&stored_shape[1], bytes + element_size, element_size);
    if (std::ranges::equal(stored_shape, shape)) return absl::OkStatus();
    return InvalidArgument("tensor %s.weight_shape is [%d, %d], but the config requires [%d, %d]",
                           module_.name, stored_shape[0], stored_shape[1], shape[0], shape[1]);
  }

  // A tensor's or a channel's scale has several shapes, and the fp8 method does not declare which.
  std::vector<int> ResolveScaleShape(const StoredTensor* scales) const {
    if (scales != nullptr && scheme_.group_size == 0 && scheme_.block_rows == 1) {
      for (const auto& shape : std::vector<std::vector<int>>{{}, {1}, {1, 1}, {module_.num_rows}}) {
        if (std::ranges::equal(scales->shape, shape)) return shape;
      }
    }
    return {CeilDiv(module_.num_rows, scheme_.block_rows), num_groups_};
  }

  // Also sets the zero points of a symmetric scheme.
  absl::Status ReadScales(const char* suffix, const std::vector<int>& shape) {
    ASSIGN_OR_RETURN(const TensorView view, checkpoint_.GetTensor(module_.name + suffix, shape));
    std::vector<float>& scales = module_.scales;
    scales.resize(static_cast<size_t>(view.num_rows) * view.num_columns);
    for (int row = 0; row < view.num_rows; ++row) {
      view.ReadRow(row, &scales[static_cast<size_t>(row) * view.num_columns]);
    }
    const auto invalid_scale =
        std::ranges::find_if(scales, [](float scale) { return !std::isfinite(scale); });
    if (invalid_scale != scales.end()) {
      return InvalidArgument("element %d of tensor %s%s is %f, but a scale must be finite",
                             invalid_scale - scales.begin(), module_.name, suffix, *invalid_scale);
    }
    module_.zero_points.assign(scales.size(), GetSymmetricZeroPoint(scheme_.dtype));
    return absl::OkStatus();
  }

  absl::Status ReadGroupIndices(const char* suffix) {
    std::vector<int32_t>& indices = module_.group_indices;
    indices.assign(module_.num_columns, -1);
    if (FindTensor(suffix) != nullptr) {
      ASSIGN_OR_RETURN(const std::byte* words, GetWords(suffix, {module_.num_columns}));
      std::memcpy(indices.data(), words, indices.size() * sizeof(int32_t));
    }
    // compressed-tensors leaves an unused weight_g_idx at -1.
    const bool is_unset = std::ranges::count(indices, -1) == module_.num_columns;
    for (int column = 0; column < module_.num_columns; ++column) {
      if (is_unset) indices[column] = column / group_size_;
      if (indices[column] >= 0 && indices[column] < num_groups_) continue;
      return InvalidArgument("element %d of tensor %s%s is %d, but must be a group from 0 to %d",
                             column, module_.name, suffix, indices[column], num_groups_ - 1);
    }
    return absl::OkStatus();
  }

  // They are signed int8, or else unsigned and packed along the outputs.
  absl::Status ReadRowMajorZeroPoints(const std::vector<int>& scale_shape) {
    constexpr char kSuffix[] = ".weight_zero_point";
    std::vector<uint8_t>& zero_points = module_.zero_points;
    const StoredTensor* tensor = FindTensor(kSuffix);
    if (tensor != nullptr && tensor->dtype_name == "I32") {
      const int num_scale_rows = static_cast<int>(zero_points.size() / num_groups_);
      ASSIGN_OR_RETURN(const std::byte* words,
                       GetWords(kSuffix, {CountWords(num_scale_rows), num_groups_}));
      const int values_per_word = 32 / num_bits_;
      for (int row = 0; row < num_scale_rows; ++row) {
        const std::byte* row_words = words + size_t{4} * (row / values_per_word) * num_groups_;
        for (int group = 0; group < num_groups_; ++group) {
          zero_points[module_.scale_row_stride * row + group] =
              GetPackedValue(row_words, group * values_per_word + row % values_per_word);
        }
      }
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::byte* bytes,
                     checkpoint_.GetTensorBytes(module_.name + kSuffix, "I8", scale_shape));
    if (ConvertUnpackedCodes(scheme_.dtype, bytes, zero_points)) return absl::OkStatus();
    return InvalidArgument("tensor %s%s has a value outside the range of int4", module_.name,
                           kSuffix);
  }

  const Checkpoint& checkpoint_;
  QuantizedModule& module_;
  const QuantizationScheme& scheme_;
  const int num_bits_;
  const int group_size_;
  const int num_groups_;
};

}  // namespace

bool IsStoredQuantized(const Checkpoint& checkpoint, const std::string& module_name) {
  if (const StoredTensor* weight = checkpoint.FindTensor(module_name + ".weight")) {
    return weight->dtype_name == "I8" || weight->dtype_name == "F8_E4M3";
  }
  return checkpoint.HasTensor(module_name + ".qweight") ||
         checkpoint.HasTensor(module_name + ".weight_packed");
}

absl::StatusOr<std::optional<QuantizationScheme>> FindModuleScheme(const Checkpoint& checkpoint,
                                                                   const QuantizationConfig& config,
                                                                   const std::string& module_name) {
  if (!IsStoredQuantized(checkpoint, module_name)) return std::nullopt;
  if (config.schemes.contains(module_name)) return config.schemes.at(module_name);
  return InvalidArgument("module %s is stored quantized, but %s", module_name,
                         config.method.empty() ? "config.json has no quantization_config"
                                               : "the quantization config excludes it");
}

absl::StatusOr<QuantizedModule> QuantizedModule::Open(const Checkpoint& checkpoint,
                                                      const std::string& name,
                                                      const QuantizationScheme& scheme,
                                                      int num_rows, int num_columns) {
  QuantizedModule module = {
      .name = name, .scheme = scheme, .num_rows = num_rows, .num_columns = num_columns};
  ModuleReader reader(checkpoint, module);
  const bool is_gptq_or_awq =
      scheme.packing == WeightPacking::kGptq || scheme.packing == WeightPacking::kAwq;
  RETURN_IF_ERROR(is_gptq_or_awq ? reader.ReadGptqOrAwqTensors() : reader.ReadRowMajorTensors());
  return module;
}

}  // namespace caravan
