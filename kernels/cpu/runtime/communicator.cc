#include "kernels/cpu/runtime/communicator.h"

#include <algorithm>

#include "hwy/cache_control.h"

namespace caravan::cpu {

// Each shard reduces one range of columns, always in shard order, and writes it to every buffer.
void SharedMemoryCommunicator::AllReduce(int shard_index, Fp32Tensor values,
                                         ThreadPool& thread_pool) {
  buffers_[shard_index] = values;
  Barrier();
  const Range columns =
      Shard{shard_index, static_cast<int>(buffers_.size())}.GetColumnRange(values.num_columns);
  thread_pool.ParallelFor(values.num_rows, [&](int row, int) {
    float* const sums = buffers_.front().GetRow(row) + columns.offset;
    const std::span other_buffers = std::span(buffers_).subspan(1);
    for (const Fp32Tensor& buffer : other_buffers) {
      std::transform(sums, sums + columns.length, buffer.GetRow(row) + columns.offset, sums,
                     std::plus());
    }
    for (const Fp32Tensor& buffer : other_buffers) {
      std::copy_n(sums, columns.length, buffer.GetRow(row) + columns.offset);
    }
  });
  Barrier();
}

void SharedMemoryCommunicator::AllGather(int shard_index, Fp32Tensor input, Fp32Tensor output,
                                         ThreadPool& thread_pool) {
  buffers_[shard_index] = input;
  Barrier();
  thread_pool.ParallelFor(output.num_rows, [&](int row, int) {
    float* destination = output.GetRow(row);
    for (const Fp32Tensor& buffer : buffers_) {
      destination = std::copy_n(buffer.GetRow(row), buffer.num_columns, destination);
    }
  });
  Barrier();
}

// The shards have equal work, so the wait is short unless the OS has descheduled a shard. The
// barrier then blocks, because further spinning would keep that shard from running on this core.
void SharedMemoryCommunicator::Barrier() {
  constexpr int kMaxSpinCount = 4096;
  const size_t num_shards = buffers_.size();
  uint64_t num_arrivals = ++arrival_count_;
  const uint64_t target_arrival_count = (num_arrivals + num_shards - 1) / num_shards * num_shards;
  if (num_arrivals == target_arrival_count) return arrival_count_.notify_all();
  for (int spin_count = 0; (num_arrivals = arrival_count_) < target_arrival_count; ++spin_count) {
    spin_count < kMaxSpinCount ? hwy::Pause() : arrival_count_.wait(num_arrivals);
  }
}

}  // namespace caravan::cpu
