#include "kernels/cpu/row_ops.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <ranges>

#include "kernels/cpu/gemm/packing.h"

namespace caravan::cpu {

void LookUpEmbeddings(ThreadPool& thread_pool, const Matrix& table, TokenId first_token_id,
                      std::span<const TokenId> tokens, float scale, Fp32Tensor output) {
  ParallelForRows(thread_pool, output.num_rows, [&](int row) {
    float* const embedding = output.GetRow(row);
    std::fill_n(embedding, PadToPanels(output.num_columns), 0.0F);
    const int column = tokens[row] - first_token_id;
    if (column < 0 || column >= table.num_outputs) return;
    UnpackColumn(table, column, embedding);
    for (float& value : std::span(embedding, output.num_columns)) value *= scale;
  });
}

void ApplyRmsNorm(ComputeContext context, Fp32Tensor input, Vector weight, float epsilon,
                  GemmInput output, absl::FunctionRef<int(int output_row)> get_input_row) {
  ParallelForRows(context.thread_pool, output.num_rows, [&](int row) {
    context.kernels.ApplyRmsNorm(input.GetRow(get_input_row(row)), weight.data, epsilon, output,
                                 row);
  });
}

void ApplyQkNorm(ThreadPool& thread_pool, const ModelShape& shape, Vector weights, float epsilon,
                 Fp32Tensor qkv) {
  const int head_size = shape.head_size;
  ParallelForRows(thread_pool, qkv.num_rows, [&](int row) {
    for (int head_index = 0; head_index < shape.num_heads + shape.num_kv_heads; ++head_index) {
      float* const head = qkv.GetRow(row) + head_index * head_size;
      const float sum_of_squares = std::transform_reduce(head, head + head_size, head, 0.0F);
      const float scale = 1 / std::sqrt(sum_of_squares / head_size + epsilon);
      const float* const head_weights =
          weights.data + (head_index < shape.num_heads ? 0 : head_size);
      std::transform(head, head + head_size, head_weights, head,
                     [scale](float value, float weight) { return value * scale * weight; });
    }
  });
}

void AddBias(ThreadPool& thread_pool, Vector bias, Fp32Tensor values) {
  ParallelForRows(thread_pool, values.num_rows, [&](int row) {
    std::transform(bias.data, bias.data + values.num_columns, values.GetRow(row),
                   values.GetRow(row), std::plus());
  });
}

void CompactRows(std::span<const int> source_rows, void* data, size_t stride_bytes) {
  auto* const byte_data = static_cast<std::byte*>(data);
  for (const auto [row, source_row] : std::views::enumerate(source_rows)) {
    if (source_row == row) continue;
    std::copy_n(byte_data + source_row * stride_bytes, stride_bytes,
                byte_data + row * stride_bytes);
  }
}

}  // namespace caravan::cpu
