#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/batch.h"
#include "kernels/model_shape.h"
#include "kernels/shard.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

// Collectives for shards in one address space. Every shard must make the same calls in the same
// order, each from its own thread and with its own thread pool.
class SharedMemoryCommunicator {
 public:
  explicit SharedMemoryCommunicator(int num_shards) : buffers_(num_shards) {}

  // Replaces `values` with the sum over all shards, which is bitwise identical on every shard.
  void AllReduce(int shard_index, Fp32Tensor values, ThreadPool& thread_pool);

  // Concatenates the columns of every shard's `input` into `output`, in shard order.
  void AllGather(int shard_index, Fp32Tensor input, Fp32Tensor output, ThreadPool& thread_pool);

 private:
  void Barrier();

  std::vector<Fp32Tensor> buffers_;  // Each shard's input to the current collective.
  alignas(64) std::atomic<uint64_t> arrival_count_ = 0;  // Cumulative over all barriers.
};

}  // namespace caravan::cpu
