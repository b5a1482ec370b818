#pragma once

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "base/numbers.h"
#include "base/thread_pool.h"
#include "kernels/cpu/kernels.h"

namespace caravan::cpu {

// The device resources that an operation runs on. The resources have no per-model state, so
// several models can share them, provided that only one thread at a time runs operations.
struct ComputeContext {
  const Kernels& kernels;
  ThreadPool& thread_pool;
};

// For low-cost per-row work. A task has 16 rows, so a small batch runs on the calling thread only.
inline void ParallelForRows(ThreadPool& thread_pool, int num_rows,
                            absl::FunctionRef<void(int row)> process_row) {
  constexpr int kRowsPerTask = 16;
  thread_pool.ParallelFor(CeilDiv(num_rows, kRowsPerTask), [&](int task_index, int) {
    const int end_row = std::min(num_rows, (task_index + 1) * kRowsPerTask);
    for (int row = task_index * kRowsPerTask; row < end_row; ++row) process_row(row);
  });
}

}  // namespace caravan::cpu
