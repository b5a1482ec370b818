#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "kernels/cuda/runtime/nccl_group.h"

namespace caravan::cuda {

// The NCCL group, barrier and error status shared by a model's shards. Shard i is on GPU i, and has
// a dedicated thread.
class ShardGroup {
 public:
  static absl::StatusOr<std::shared_ptr<ShardGroup>> ConnectShards(int num_shards);

  ShardGroup(int num_shards, std::unique_ptr<NcclGroup> nccl)
      : num_shards_(num_shards), nccl_(std::move(nccl)) {}

  int num_shards() const { return num_shards_; }
  NcclGroup& nccl() const { return *nccl_; }

  // Returns when every shard's thread has called Barrier, or as soon as any shard's `status` is an
  // error.
  //
  // Loading a kernel, instantiating a graph or pinning memory may wait for another GPU. That would
  // deadlock if the other GPU were in a collective that this thread has yet to launch. So the
  // threads synchronize before and after they launch a collective.
  absl::Status Barrier(const absl::Status& status);

  // Like cudaEventSynchronize, but returns as soon as NCCL or another shard reports an error.
  absl::Status WaitForEvent(int shard_index, cudaEvent_t event);

 private:
  absl::Status RecordError(const absl::Status& status);

  const int num_shards_;
  const std::unique_ptr<NcclGroup> nccl_;

  std::mutex mutex_;
  std::condition_variable state_changed_;
  int64_t arrival_count_ = 0;
  absl::Status first_error_;
};

}  // namespace caravan::cuda
