#pragma once

// Operations that process each row of an activation tensor independently.

#include <span>

#include "absl/functional/function_ref.h"
#include "base/ids.h"
#include "kernels/batch.h"
#include "kernels/cpu/gemm/layout.h"
#include "kernels/cpu/runtime/compute_context.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

// Writes `scale` times the embedding of tokens[i] to row i of `output`. `table` starts at
// `first_token_id`; a token outside `table` belongs to another shard, and produces zeros.
void LookUpEmbeddings(ThreadPool& thread_pool, const Matrix& table, TokenId first_token_id,
                      std::span<const TokenId> tokens, float scale, Fp32Tensor output);

// Row i of `output` is the normalized row `get_input_row(i)` of `input`.
void ApplyRmsNorm(ComputeContext context, Fp32Tensor input, Vector weight, float epsilon,
                  GemmInput output, absl::FunctionRef<int(int output_row)> get_input_row);

// Normalizes each query head of `qkv` in place with the first half of `weights`, and each key head
// with the second half.
void ApplyQkNorm(ThreadPool& thread_pool, const ModelShape& shape, Vector weights, float epsilon,
                 Fp32Tensor qkv);

void AddBias(ThreadPool& thread_pool, Vector bias, Fp32Tensor values);

// Moves row source_rows[i] to row i, in place. `source_rows` must be strictly increasing.
void CompactRows(std::span<const int> source_rows, void* data, size_t stride_bytes);

}  // namespace caravan::cpu
