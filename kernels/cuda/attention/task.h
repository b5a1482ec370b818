#pragma once

#include <bit>

// The work items that AttentionPlanner creates and the attention kernels run.

namespace caravan::cuda {

// The context is divided into segments at fixed positions. Each segment has its own softmax, and
// the segments are merged in ascending order, so the result is bitwise identical however they are
// distributed over thread blocks. From position 16,384 on, their size doubles with the position,
// which limits the number of partial results in a long context.
inline constexpr int kMinKvSegmentTokens = 256;
inline constexpr int kKvSegmentsPerDoubling = 32;

// The size, start and index of the segment that contains `position`.
constexpr int GetKvSegmentSize(unsigned position) {
  return std::bit_floor(position / kKvSegmentsPerDoubling | kMinKvSegmentTokens);
}

constexpr int GetKvSegmentStart(int position) { return position & -GetKvSegmentSize(position); }

constexpr int GetKvSegmentIndex(int position) {
  const unsigned segment_size = GetKvSegmentSize(position);
  return position / segment_size +
         kKvSegmentsPerDoubling * std::countr_zero(segment_size / kMinKvSegmentTokens);
}

// The maximum number of queries in a task of each kernel. A token has one query for each query head
// of the GQA group.
inline constexpr int kDecodeTaskQueries = 16;
inline constexpr int kPrefillTaskQueries = 128;

// A token of the batch. Sequences that share a prefix are adjacent in AttentionPlan::query_tokens.
struct QueryToken {
  int token_index;  // In the batch.
  int position;
  int first_partial;  // The token's partial results are [first_partial + split][head].
};

// A range of query tokens and a range of KV positions. One thread block per KV head runs a task.
struct AttentionTask {
  int first_query_token;
  int num_query_tokens;
  int block_table_offset;
  int kv_begin;  // A multiple of 16.
  int kv_end;

  // Split-KV. Split 0 may span several segments; every later split is one segment, since a merge of
  // two segments cannot be merged into an earlier result with the same rounding.
  int num_splits = 1;
  int split_index = 0;

  // The tokens belong to several sequences, and the range is in their common prefix. The result is
  // stored as a partial result, from which each sequence's decode task continues.
  bool is_shared_prefix = false;
  // The number of shared-prefix partial results that cover the positions before this task's split
  // 0.
  int num_prefix_splits = 0;
};

// The kernels are instantiated for 64, 128 and 256 columns, and pad a smaller head with zeros in
// shared memory and registers. The KV cache has no padding.
constexpr int PadHeadSize(unsigned head_size) {
  return head_size < 64 ? 64 : std::bit_ceil(head_size);
}

// A partial result of one head: the unnormalized output, then the softmax's maximum and sum, padded
// to 16 bytes.
constexpr int GetPartialFloatCount(int head_size) { return PadHeadSize(head_size) + 4; }

}  // namespace caravan::cuda
