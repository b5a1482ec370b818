#pragma once

#include <span>

#include "absl/time/time.h"
#include "kernels/cuda/gemm/dispatcher.h"

namespace caravan::cuda {

struct AutotuneSummary {
  int num_cases = 0;  // Pairs of a shape and a bucket of row counts.
  int num_measured_cases = 0;
  int num_skinny_cases = 0;
};

// Times the skinny GEMM and cuBLASLt's best algorithms for each shape in `calls` and each bucket up
// to the shape's row count in `calls`, and sets the fastest in `dispatcher`. Small buckets come
// first, and no measurement starts after `time_limit`. Overwrites the outputs of `calls`.
//
// For a deterministic dispatcher, accepts only algorithms whose results on the calls' inputs are
// bitwise identical to those of kReferenceChoice.
absl::StatusOr<AutotuneSummary> AutotuneGemms(cudaStream_t stream, std::span<const GemmArgs> calls,
                                              absl::Duration time_limit,
                                              GemmDispatcher& dispatcher);

}  // namespace caravan::cuda
