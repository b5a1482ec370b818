#include "kernels/cuda/runtime/shard_group.h"

#include <thread>

#include "kernels/cuda/runtime/resources.h"

namespace caravan::cuda {

absl::StatusOr<std::shared_ptr<ShardGroup>> ShardGroup::ConnectShards(int num_shards) {
  ASSIGN_OR_RETURN(std::unique_ptr<NcclGroup> nccl, NcclGroup::ConnectRanks(num_shards));
  return std::make_shared<ShardGroup>(num_shards, std::move(nccl));
}

absl::Status ShardGroup::Barrier(const absl::Status& status) {
  std::unique_lock lock(mutex_);
  first_error_.Update(status);
  const int64_t target_arrival_count = (arrival_count_++ / num_shards_ + 1) * num_shards_;
  state_changed_.notify_all();
  state_changed_.wait(lock,
                      [&] { return arrival_count_ >= target_arrival_count || !first_error_.ok(); });
  return first_error_;
}

absl::Status ShardGroup::WaitForEvent(int shard_index, cudaEvent_t event) {
  cudaError_t error = cudaSuccess;
  while ((error = cudaEventQuery(event)) == cudaErrorNotReady) {
    RETURN_IF_ERROR(RecordError(nccl_->GetAsyncError(shard_index)));
    std::this_thread::yield();
  }
  // A collective that NCCL aborts may also finish, with a wrong result.
  absl::Status status = CheckCuda(error, "running a step");
  status.Update(nccl_->GetAsyncError(shard_index));
  return RecordError(status);
}

// Returns the first error of any shard.
absl::Status ShardGroup::RecordError(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  first_error_.Update(status);
  if (!status.ok()) state_changed_.notify_all();
  return first_error_;
}

}  // namespace caravan::cuda
