#pragma once

#include <cstddef>

#include "kernels/batch.h"
#include "kernels/cuda/attention/task.h"

// The device-side representation of a batch. Per-step data is in device memory and not in the
// kernels' arguments, so that a captured graph serves every step of its size.

namespace caravan::cuda {

inline constexpr int kNoSlot = -1;

// The defaults make a padding token.
struct StepToken {
  TokenId token = 0;  // As in Batch::tokens.
  int position = 0;
  int slot = kNoSlot;
  int rope_length = 0;  // As in BatchSequence.
};

struct StepHeader {
  std::byte* kv_pool;
  const BlockId* block_tables;
  int num_decode_tasks;
  int num_prefill_tasks;
  // GatherRows moves row sampled_token_indices[i] to row i, for each i in
  // [first_moved_row, num_sampled_tokens).
  int first_moved_row;
  int num_sampled_tokens;
};

// These pointers depend only on the padded number of tokens.
struct DeviceStep {
  const StepHeader* header;
  const StepToken* tokens;
  const QueryToken* query_tokens;
  const int* sampled_token_indices;
  const AttentionTask* tasks;  // The decode tasks, then the prefill tasks.
};

}  // namespace caravan::cuda
