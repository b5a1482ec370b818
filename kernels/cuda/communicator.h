#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/runtime/shard_group.h"
#include "kernels/ops.h"

namespace caravan::cuda {

// One shard's collectives, on NCCL, for a CudaStepContext.
class CudaCommunicator final : public Communicator {
 public:
  CudaCommunicator(std::shared_ptr<ShardGroup> group, int shard_index, cudaStream_t stream)
      : group_(std::move(group)), shard_index_(shard_index), stream_(stream) {}

  void AllReduce(StepContext& step, Fp32Tensor values) override;
  void AllGather(StepContext& step, Fp32Tensor input, Fp32Tensor output) override;

  // The number of floats in StepWorkspace::all_gather_staging for an output of
  // [num_rows][num_columns].
  size_t GetStagingSize(int num_rows, int num_columns) const;

  // Barrier and WaitForEvent forward to ShardGroup.
  absl::Status Barrier(const absl::Status& status) { return group_->Barrier(status); }
  absl::Status WaitForEvent(cudaEvent_t event) { return group_->WaitForEvent(shard_index_, event); }

 private:
  void LaunchCollective(StepContext& step, absl::FunctionRef<absl::Status()> launch);
  size_t GetStagingStride(int num_columns) const;

  const std::shared_ptr<ShardGroup> group_;
  const int shard_index_;
  cudaStream_t stream_;
};

}  // namespace caravan::cuda
