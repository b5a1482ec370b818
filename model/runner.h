#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "kernels/batch.h"

namespace caravan {

// Executes steps in submission order. An error means that the device has failed.
//
// A step is one SubmitForward, one SubmitSampling and one WaitForResults, in that order. A step's
// sampling is submitted before the next step's forward pass. WaitForResults may be called for step
// N - 1 between the two submissions of step N, so that step N's logit adjustments can depend on
// step N - 1's tokens while the device runs step N's forward pass.
class Runner {
 public:
  virtual ~Runner() = default;

  // 1, or 2 if a step may be submitted before WaitForResults has returned the previous step.
  virtual int max_steps_in_flight() const = 0;

  // Starts a step. Reads all of `batch` except its logit adjustments and each sample's adjustment
  // range, and keeps no reference to `batch`.
  virtual absl::Status SubmitForward(const Batch& batch) = 0;

  // Samples from the logits of the last SubmitForward. `batch` is the same batch with its logit
  // adjustments filled in, and is not used after this returns.
  virtual absl::Status SubmitSampling(const Batch& batch) = 0;

  // Returns one result for each sample of the oldest step whose sampling was submitted. The span is
  // valid until the next call of any method above, or of WaitForResults.
  virtual absl::StatusOr<std::span<const SampleResult>> WaitForResults() = 0;
};

}  // namespace caravan
