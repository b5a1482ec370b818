#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/device.h"
#include "kernels/shard.h"
#include "model/checkpoint/quantization/quantized_module.h"
#include "model/weight_plan.h"

namespace caravan {

// A rectangle of the weights of one of the checkpoint's modules, which has a row for each output.
struct MatrixSlice {
  std::string module_name;
  int num_rows;
  int num_columns;
  Range rows = {0, num_rows};
  Range columns = {0, num_columns};
};

// Loads matrices from a checkpoint to a device, and quantizes or decodes them on the host. Only one
// matrix is in host memory at a time.
class MatrixLoader {
 public:
  // The referenced arguments must outlive the loader.
  MatrixLoader(const Checkpoint& checkpoint, const QuantizationConfig& quantization,
               const WeightPlan& plan, int num_threads, Device& device);

  // Concatenates the rows of `slices`, which have the same columns. See QuantizeMatrix for
  // `input_magnitudes`.
  absl::StatusOr<Matrix> LoadLinear(std::span<const MatrixSlice> slices, MatrixKind kind,
                                    std::span<const float> input_magnitudes = {});

  // With `is_embedding`, the result has a format that Ops::EmbedTokens reads.
  absl::StatusOr<Matrix> LoadVocabMatrix(const MatrixSlice& slice, bool is_embedding);

 private:
  // A slice's module, unless that is stored unquantized.
  using OptionalModule = std::optional<QuantizedModule>;

  absl::StatusOr<OptionalModule> OpenModule(const MatrixSlice& slice) const;
  absl::StatusOr<TensorView> GetUnquantizedView(const MatrixSlice& slice) const;
  absl::StatusOr<std::vector<Bf16>> DequantizeSlice(const MatrixSlice& slice,
                                                    const QuantizedModule& module);

  // Keeps the modules' type if they can share a matrix and `allows_quantized` is true.
  absl::StatusOr<Matrix> LoadSlices(std::span<const MatrixSlice> slices, MatrixKind kind,
                                    bool allows_quantized);
  absl::StatusOr<Matrix> QuantizeSlices(std::span<const MatrixSlice> slices, MatrixKind kind,
                                        DType dtype, std::span<const float> input_magnitudes);

  const Checkpoint& checkpoint_;
  const QuantizationConfig& quantization_;
  const WeightPlan& plan_;
  const bool quantizes_at_load_;
  ThreadPool thread_pool_;
  Device& device_;
};

}  // namespace caravan
