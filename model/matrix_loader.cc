#include "model/matrix_loader.h"

#include <algorithm>

#include "base/spdlog.h"
#include "base/status.h"
#include "kernels/quantization/quantizer.h"
#include "model/checkpoint/quantization/matrix_decoder.h"

namespace caravan {

MatrixLoader::MatrixLoader(const Checkpoint& checkpoint, const QuantizationConfig& quantization,
                           const WeightPlan& plan, int num_threads, Device& device)
    : checkpoint_(checkpoint),
      quantization_(quantization),
      plan_(plan),
      quantizes_at_load_(plan.dtype != DType::kBf16 && !plan.keeps_quantized_modules),
      thread_pool_(quantizes_at_load_ || !quantization.schemes.empty() ? num_threads : 1),
      device_(device) {}

absl::StatusOr<Matrix> MatrixLoader::LoadLinear(std::span<const MatrixSlice> slices,
                                                MatrixKind kind,
                                                std::span<const float> input_magnitudes) {
  if (quantizes_at_load_) return QuantizeSlices(slices, kind, plan_.dtype, input_magnitudes);
  return LoadSlices(slices, kind, plan_.keeps_quantized_modules);
}

absl::StatusOr<Matrix> MatrixLoader::LoadVocabMatrix(const MatrixSlice& slice, bool is_embedding) {
  if (quantizes_at_load_)
    return QuantizeSlices({&slice, 1}, MatrixKind::kLinear, plan_.GetVocabDType(), {});
  ASSIGN_OR_RETURN(const auto scheme,
                   FindModuleScheme(checkpoint_, quantization_, slice.module_name));
  const bool is_readable = !is_embedding || !scheme || IsSupportedEmbeddingScheme(*scheme);
  return LoadSlices({&slice, 1}, MatrixKind::kLinear, plan_.keeps_quantized_modules && is_readable);
}

absl::StatusOr<MatrixLoader::OptionalModule> MatrixLoader::OpenModule(
    const MatrixSlice& slice) const {
  ASSIGN_OR_RETURN(const auto scheme,
                   FindModuleScheme(checkpoint_, quantization_, slice.module_name));
  if (!scheme) return std::nullopt;
  ASSIGN_OR_RETURN(QuantizedModule module,
                   QuantizedModule::Open(checkpoint_, slice.module_name, *scheme, slice.num_rows,
                                         slice.num_columns));
  return module;
}

absl::StatusOr<TensorView> MatrixLoader::GetUnquantizedView(const MatrixSlice& slice) const {
  const auto& [name, num_rows, num_columns, rows, columns] = slice;
  ASSIGN_OR_RETURN(const TensorView view,
                   checkpoint_.GetMatrix(name + ".weight", num_rows, num_columns));
  return view.SliceRows(rows.offset, rows.length).SliceColumns(columns.offset, columns.length);
}

absl::StatusOr<std::vector<Bf16>> MatrixLoader::DequantizeSlice(const MatrixSlice& slice,
                                                                const QuantizedModule& module) {
  const QuantizedRows part = {&module, slice.rows};
  ASSIGN_OR_RETURN(const QuantizedMatrix matrix,
                   DecodeMatrix(thread_pool_, {&part, 1}, slice.columns));
  const size_t num_inputs = matrix.num_inputs;
  std::vector<Bf16> weights(matrix.num_rows * num_inputs);
  std::vector row_buffers(thread_pool_.num_threads(), std::vector<float>(num_inputs));
  thread_pool_.ParallelFor(matrix.num_rows, [&](int row, int worker_index) {
    matrix.DequantizeRow(row, row_buffers[worker_index].data());
    std::ranges::transform(row_buffers[worker_index], &weights[row * num_inputs], ToBf16);
  });
  return weights;
}

absl::StatusOr<Matrix> MatrixLoader::LoadSlices(std::span<const MatrixSlice> slices,
                                                MatrixKind kind, bool allows_quantized) {
  checkpoint_.ReleasePages();
  std::vector<OptionalModule> modules(slices.size());
  std::vector<QuantizedRows> parts;
  for (size_t index = 0; index < slices.size(); ++index) {
    OptionalModule& module = modules[index];
    ASSIGN_OR_RETURN(module, OpenModule(slices[index]));
    if (module) parts.push_back({&*module, slices[index].rows});
  }
  if (allows_quantized && parts.size() == slices.size() && CanShareMatrix(parts)) {
    ASSIGN_OR_RETURN(const QuantizedMatrix matrix,
                     DecodeMatrix(thread_pool_, parts, slices.front().columns));
    checkpoint_.ReleasePages();
    return device_.LoadMatrix(matrix, kind);
  }

  if (plan_.keeps_quantized_modules && !parts.empty()) {
    spdlog::warn("no quantized layout fits the matrix of {}, so it is dequantized to bf16",
                 slices.front().module_name);
  }
  std::vector<std::vector<Bf16>> dequantized_slices(slices.size());
  std::vector<TensorView> views;
  for (size_t index = 0; index < slices.size(); ++index) {
    const MatrixSlice& slice = slices[index];
    if (const OptionalModule& module = modules[index]) {
      ASSIGN_OR_RETURN(dequantized_slices[index], DequantizeSlice(slice, *module));
      views.push_back({DType::kBf16, slice.rows.length, slice.columns.length,
                       std::as_bytes(std::span(dequantized_slices[index])).data()});
    } else {
      ASSIGN_OR_RETURN(views.emplace_back(), GetUnquantizedView(slice));
    }
  }
  return device_.LoadMatrix(views, kind);
}

absl::StatusOr<Matrix> MatrixLoader::QuantizeSlices(std::span<const MatrixSlice> slices,
                                                    MatrixKind kind, DType dtype,
                                                    std::span<const float> input_magnitudes) {
  std::vector<TensorView> views;
  for (const MatrixSlice& slice : slices) {
    ASSIGN_OR_RETURN(views.emplace_back(), GetUnquantizedView(slice));
  }
  const QuantizedMatrix matrix = QuantizeMatrix(thread_pool_, views, dtype, input_magnitudes);
  checkpoint_.ReleasePages();
  return device_.LoadMatrix(matrix, kind);
}

}  // namespace caravan
