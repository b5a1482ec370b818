#pragma once

#include <span>

#include "kernels/batch.h"
#include "kernels/cpu/runtime/compute_context.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

// Row i of `logits` belongs to batch.samples[first_sample + i], and its result goes to
// results[first_sample + i]. Overwrites the padding of `logits`. `worker_scratch` has one buffer of
// GetSamplingScratchSize floats for each worker.
void SampleTokens(ComputeContext context, Fp32Tensor logits, const Batch& batch, int first_sample,
                  std::span<float* const> worker_scratch, std::span<SampleResult> results);

}  // namespace caravan::cpu
