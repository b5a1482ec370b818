#pragma once

#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/batch.h"
#include "kernels/ops.h"

namespace caravan {

// The memory of one model's KV cache.
class KvPool {
 public:
  virtual ~KvPool() = default;

  // Must be called once, before the first step.
  virtual absl::Status AllocateDeviceTier(int num_blocks) = 0;

  // Each copies the Device::GetKvBlockBytes of one block, and returns when the copy is complete.
  // Unlike all other methods of a device, any thread may call them while steps run, provided that
  // no step in flight writes the block or, for WriteBlock, uses it. A step may compute a slot of
  // the block again, because either result is valid. Only ReadBlock accepts a block of the host
  // tier.
  virtual absl::Status ReadBlock(BlockId block, char* bytes) = 0;
  virtual absl::Status WriteBlock(BlockId block, const char* bytes) = 0;
};

// Runs the steps of one model, in order. An error means that the device has failed.
class StepExecutor {
 public:
  // Issues the operations of one phase of a step.
  using Phase = absl::FunctionRef<void(StepContext& step)>;

  virtual ~StepExecutor() = default;

  // Runs the lazy initialization and allocation that would otherwise delay the first steps. It
  // needs no KV pool. Returns a summary for the log, which is empty if the warm-up was a no-op.
  virtual absl::StatusOr<std::string> WarmUp(Phase forward, Phase sampling) = 0;

  // Copies an adapter to the device, for the sequences whose `adapter` is `slot`. The slot must be
  // empty, and `matrices` has ModelShape::adapters.num_matrices elements. Running out of memory
  // leaves the device usable.
  virtual absl::Status LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices) = 0;
  // Frees the slot's adapter, if any, after the submitted steps have run.
  virtual absl::Status UnloadAdapter(AdapterSlot slot) = 0;

  // Executes `copies` as a batch would, and waits for them. No step may be in flight.
  virtual absl::Status CopyBlocks(std::span<const BlockCopy> copies, KvPool& pool) = 0;

  // Starts a step, and reads all of `batch` except its logit adjustments. `forward` must issue the
  // same operations for the same token counts, since a captured graph may be replayed instead.
  virtual absl::Status SubmitForward(const Batch& batch, KvPool& pool, Phase forward) = 0;

  // Follows each SubmitForward, with the same batch. WaitForResults may be called between
  // SubmitForward and SubmitSampling.
  virtual absl::Status SubmitSampling(const Batch& batch, Phase sampling) = 0;

  // One result for each sample of the oldest step in flight. Valid until the next SubmitForward.
  virtual absl::StatusOr<std::span<const SampleResult>> WaitForResults() = 0;
};

}  // namespace caravan
