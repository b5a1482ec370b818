#include "kernels/cpu/attention/plan.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace caravan::cpu {
namespace {

int CountSharedChunks(const QueryTile& a, const QueryTile& b, const ModelShape& shape) {
  const int end_position =
      std::max(a.first_position + a.num_tokens, b.first_position + b.num_tokens);
  if (end_position > shape.kv.window_size) return 0;
  const int max_shared_tokens = std::min(a.first_position, b.first_position);
  const BlockId* const block_table_end =
      a.block_table + CeilDiv(max_shared_tokens, shape.kv.tokens_per_block);
  const int num_shared_blocks =
      std::mismatch(a.block_table, block_table_end, b.block_table).first - a.block_table;
  return std::min(max_shared_tokens, num_shared_blocks * shape.kv.tokens_per_block) /
         kKvChunkTokens;
}

}  // namespace

void AttentionPlan::BuildPlan(const Batch& batch, std::span<const int> token_indices,
                              const ModelShape& shape, int num_threads) {
  BuildQueryTiles(batch, token_indices, shape);
  // The group size is limited so that there are at least two tasks for each thread.
  const int max_group_tokens =
      std::min<int>(kKvTileTokens, token_indices.size() * shape.num_kv_heads / (2 * num_threads));
  BuildGroups(max_group_tokens, shape);
  BuildPasses(shape.kv.window_size);
  BuildTasks(shape);
}

void AttentionPlan::BuildQueryTiles(const Batch& batch, std::span<const int> token_indices,
                                    const ModelShape& shape) {
  query_tiles_.clear();
  for (const BatchSequence& sequence : batch.sequences) {
    for (int offset = 0, num_tokens = 0; offset < sequence.num_tokens; offset += num_tokens) {
      const int token_index = sequence.first_token_index + offset;
      const int position = sequence.first_position + offset;
      num_tokens = std::min(sequence.num_tokens - offset, kKvTileTokens - position % kKvTileTokens);
      const auto next_required_token = std::ranges::lower_bound(token_indices, token_index);
      if (next_required_token == token_indices.end() ||
          *next_required_token >= token_index + num_tokens)
        continue;
      query_tiles_.push_back(
          {&batch.block_tables[sequence.block_table_offset], token_index, num_tokens, position});
    }
  }
  // Makes query tiles with the same first chunk adjacent.
  std::ranges::sort(query_tiles_, {}, [&](const QueryTile& tile) {
    const int position = std::min(tile.first_position, kKvChunkTokens - 1);
    return std::tuple(tile.block_table[position / shape.kv.tokens_per_block],
                      tile.first_token_index);
  });
}

void AttentionPlan::BuildGroups(int max_group_tokens, const ModelShape& shape) {
  groups_.clear();
  for (const QueryTile& tile : query_tiles_) {
    SharedPrefixGroup* const last_group = groups_.empty() ? nullptr : &groups_.back();
    const bool fits_in_last_group =
        last_group != nullptr && last_group->num_tokens + tile.num_tokens <= max_group_tokens;
    const int num_shared_chunks =
        fits_in_last_group ? CountSharedChunks(last_group->query_tiles.front(), tile, shape) : 0;
    if (num_shared_chunks == 0) {
      groups_.push_back({{&tile, 1}, tile.num_tokens, 0});
      continue;
    }
    last_group->num_shared_chunks =
        last_group->query_tiles.size() == 1
            ? num_shared_chunks
            : std::min(num_shared_chunks, last_group->num_shared_chunks);
    last_group->query_tiles = {last_group->query_tiles.data(), last_group->query_tiles.size() + 1};
    last_group->num_tokens += tile.num_tokens;
  }
}

void AttentionPlan::BuildPasses(int window_size) {
  passes_.clear();
  // passes_ must not reallocate, because the groups point into it.
  passes_.reserve(query_tiles_.size() + groups_.size());
  for (SharedPrefixGroup& group : groups_) {
    const size_t first_pass = passes_.size();
    const int num_shared_tiles = group.num_shared_chunks * kTilesPerChunk;
    if (num_shared_tiles > 0) {
      passes_.push_back(
          {group.query_tiles.front().block_table, 0, num_shared_tiles, 0, group.num_tokens});
    }
    for (int token_index = 0; const QueryTile& tile : group.query_tiles) {
      const int first_tile_in_window = (tile.first_position + 1 - window_size) / kKvTileTokens;
      passes_.push_back({tile.block_table, std::max(num_shared_tiles, first_tile_in_window),
                         tile.first_position / kKvTileTokens + 1, token_index, tile.num_tokens});
      token_index += tile.num_tokens;
    }
    group.passes = std::span(passes_).subspan(first_pass);
  }
}

void AttentionPlan::BuildTasks(const ModelShape& shape) {
  tasks_.clear();
  kv_tile_indices_.clear();
  const int num_kv_heads = shape.num_kv_heads;
  const int tiles_per_block = shape.kv.tokens_per_block / kKvTileTokens;
  const auto add_task = [&](const SharedPrefixGroup& group, int kv_head) {
    tasks_.push_back({&group, kv_head, kv_tile_indices_.size()});
    for (const AttentionPass& pass : group.passes) {
      for (int tile = pass.first_kv_tile; tile < pass.end_kv_tile; ++tile) {
        kv_tile_indices_.push_back(
            GetPhysicalTileIndex(pass.block_table, tile, kv_head, num_kv_heads, tiles_per_block));
      }
    }
  };
  // A prefill's tasks are ordered by KV head, so that head's keys and values stay in the CPU cache.
  const auto is_same_sequence = [](const SharedPrefixGroup& a, const SharedPrefixGroup& b) {
    return a.query_tiles.front().block_table == b.query_tiles.front().block_table;
  };
  for (const auto sequence_groups : std::views::chunk_by(groups_, is_same_sequence)) {
    for (int kv_head = 0; kv_head < num_kv_heads; ++kv_head) {
      for (const SharedPrefixGroup& group : sequence_groups) add_task(group, kv_head);
    }
  }
  kv_tile_indices_.resize(kv_tile_indices_.size() + size_t{2} * kTilesPerChunk);
}

}  // namespace caravan::cpu
