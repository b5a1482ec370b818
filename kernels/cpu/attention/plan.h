#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/batch.h"
#include "kernels/cpu/attention/kv_layout.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

// The online softmax is updated at multiples of kKvChunkTokens, regardless of where a batch starts,
// which makes attention batch-invariant.
inline constexpr int kKvChunkTokens = 256;
inline constexpr int kTilesPerChunk = kKvChunkTokens / kKvTileTokens;

// Consecutive tokens of one sequence whose slots are in the same KV tile.
struct QueryTile {
  const BlockId* block_table;
  int first_token_index;  // In the batch.
  int num_tokens;
  int first_position;
};

// A range of a SharedPrefixGroup's tokens that attends to a range of one sequence's KV tiles.
struct AttentionPass {
  const BlockId* block_table;
  int first_kv_tile;
  int end_kv_tile;
  int first_token_index;  // In the group.
  int num_tokens;
};

// Query tiles whose block tables are equal in the first `num_shared_chunks` chunks. They attend to
// that prefix in one pass (cascade attention), and to the remaining positions in one pass each.
struct SharedPrefixGroup {
  std::span<const QueryTile> query_tiles;
  int num_tokens;  // At most kKvTileTokens.
  int num_shared_chunks;
  std::span<const AttentionPass> passes;
};

struct AttentionTask {
  const SharedPrefixGroup* group;
  int kv_head;
  size_t kv_tile_offset;  // Into AttentionPlan::kv_tile_indices().
};

// Partitions a batch's attention into thread pool tasks. The plan points into the batch's block
// tables, and is valid for every layer.
class AttentionPlan {
 public:
  // Omits the query tiles that contain none of `token_indices`, which must be sorted.
  void BuildPlan(const Batch& batch, std::span<const int> token_indices, const ModelShape& shape,
                 int num_threads);

  const std::vector<QueryTile>& query_tiles() const { return query_tiles_; }
  const std::vector<AttentionTask>& tasks() const { return tasks_; }

  // The physical KV tiles that the tasks read, in order, followed by two chunks of padding. A
  // thread runs consecutive tasks, so this is also the prefetch order.
  const std::vector<int64_t>& kv_tile_indices() const { return kv_tile_indices_; }

 private:
  void BuildQueryTiles(const Batch& batch, std::span<const int> token_indices,
                       const ModelShape& shape);
  void BuildGroups(int max_group_tokens, const ModelShape& shape);
  void BuildPasses(int window_size);
  void BuildTasks(const ModelShape& shape);

  std::vector<QueryTile> query_tiles_;
  std::vector<SharedPrefixGroup> groups_;
  std::vector<AttentionPass> passes_;
  std::vector<AttentionTask> tasks_;
  std::vector<int64_t> kv_tile_indices_;
};

}  // namespace caravan::cpu
