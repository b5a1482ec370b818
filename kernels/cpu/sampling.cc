#include "kernels/cpu/sampling.h"

namespace caravan::cpu {

void SampleTokens(ComputeContext context, Fp32Tensor logits, const Batch& batch, int first_sample,
                  std::span<float* const> worker_scratch, std::span<SampleResult> results) {
  context.thread_pool.ParallelFor(logits.num_rows, [&](int row, int worker_index) {
    const int sample_index = first_sample + row;
    context.kernels.SampleToken(logits.GetRow(row), logits.num_columns, batch.samples[sample_index],
                                batch, worker_scratch[worker_index], results[sample_index]);
  });
}

}  // namespace caravan::cpu
