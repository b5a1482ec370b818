// A seeded property test of AttentionPlanner, with the multiprocessor counts of real GPUs.

#include "kernels/cuda/attention/planner.h"

#include <map>
#include <random>
#include <ranges>
#include <set>

#include "base/numbers.h"
#include "tests/kernels/device_harness.h"

namespace caravan::cuda {
namespace {

// Each sequence shares a prefix of random length with a random earlier sequence's block table.
Batch MakeRandomBatch(const ModelShape& shape, std::mt19937& generator) {
  Batch batch;
  BlockId next_block = 0;
  const int num_sequences = 1 + generator() % shape.limits.max_num_sequences;
  int num_free_tokens = shape.limits.max_num_tokens - num_sequences;
  std::vector<std::vector<BlockId>> block_tables;
  for (int i = 0; i < num_sequences; ++i) {
    const int num_tokens =
        1 + std::min<int>(num_free_tokens, generator() % (generator() % 8 ? 3 : 300));
    num_free_tokens -= num_tokens - 1;
    const int first_position = generator() % (shape.limits.max_seq_len - num_tokens);
    std::vector<BlockId> table =
        block_tables.empty() ? std::vector<BlockId>() : block_tables[generator() % i];
    table.resize(
        std::min<size_t>({table.size(), generator() % 2 ? SIZE_MAX : generator() % 200,
                          static_cast<size_t>(first_position / shape.kv.tokens_per_block)}));
    while (table.size() < CeilDiv(first_position + num_tokens, shape.kv.tokens_per_block)) {
      table.push_back(next_block++);
    }
    batch.sequences.push_back({static_cast<int>(batch.tokens.size()), num_tokens, first_position,
                               static_cast<int>(batch.block_tables.size())});
    batch.block_tables.append_range(table);
    batch.tokens.resize(batch.tokens.size() + num_tokens);
    block_tables.push_back(std::move(table));
  }
  return batch;
}

// The token's tasks must cover its window once, in ranges that the kernels merge in segment order.
void CheckTokenCoverage(const ModelShape& shape, const Batch& batch, const BatchSequence& sequence,
                        const QueryToken& token, const std::map<int, AttentionTask>& tasks,
                        std::set<int>& used_partials) {
  int covered_end = tasks.begin()->first;
  ASSERT_LE(covered_end, std::max(0, token.position + 1 - shape.kv.window_size));
  int num_prefix_splits = 0;
  for (const auto& [kv_begin, task] : tasks) {
    ASSERT_EQ(kv_begin, covered_end);
    covered_end = task.kv_end;
    if (kv_begin != tasks.begin()->first) {
      ASSERT_EQ(kv_begin, GetKvSegmentStart(kv_begin));
    }
    for (int i = kv_begin / shape.kv.tokens_per_block;
         i < CeilDiv(task.kv_end, shape.kv.tokens_per_block); ++i) {
      ASSERT_EQ(batch.block_tables[task.block_table_offset + i],
                batch.block_tables[sequence.block_table_offset + i]);
    }
    if (task.split_index > 0) {
      ASSERT_LE(task.kv_end - kv_begin, GetKvSegmentSize(kv_begin));
    }
    if (task.is_shared_prefix) {
      ASSERT_EQ(task.split_index, num_prefix_splits++);
    } else {
      ASSERT_EQ(task.num_prefix_splits, num_prefix_splits);
    }
    if (!task.is_shared_prefix && task.num_splits == 1) continue;
    ASSERT_TRUE(
        used_partials.insert(token.first_partial + task.num_prefix_splits + task.split_index)
            .second);
  }
  ASSERT_GT(covered_end, token.position);
}

TEST(AttentionPlannerTest, TasksCoverEachTokensContextOnceWithinTheWorkspace) {
  int num_shared_prefix_tasks = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    const int group_size = std::array{1, 3, 4, 8, 20, 128}[seed % 6];
    const ModelShape shape = {.num_heads = 2 * group_size,
                              .num_kv_heads = 2,
                              .head_size = 128,
                              .kv = {.tokens_per_block = std::array{16, 48, 512}[generator() % 3],
                                     .window_size = seed % 5 == 0 ? 1500 : 1 << 30},
                              .limits = {600, 200, 1, seed % 7 == 0 ? 70000 : 6000}};
    AttentionPlanner planner(shape, std::array{2, 132, 4000}[generator() % 3]);
    const Batch batch = MakeRandomBatch(shape, generator);
    const AttentionPlan& plan = planner.BuildPlan(batch);
    ASSERT_LE(plan.prefill_tasks.size() + plan.decode_tasks.size(), planner.max_tasks());

    std::vector<std::map<int, AttentionTask>> tasks_by_token(batch.tokens.size());
    for (const auto& [tasks, max_queries] : {std::pair{&plan.prefill_tasks, kPrefillTaskQueries},
                                             {&plan.decode_tasks, kDecodeTaskQueries}}) {
      for (const AttentionTask& task : *tasks) {
        ASSERT_LE(task.num_query_tokens * group_size, max_queries);
        num_shared_prefix_tasks += task.is_shared_prefix ? 1 : 0;
        for (int i = 0; i < task.num_query_tokens; ++i) {
          ASSERT_TRUE(
              tasks_by_token[task.first_query_token + i].emplace(task.kv_begin, task).second);
        }
      }
    }
    std::set<int> used_partials;
    for (size_t i = 0; i < batch.tokens.size(); ++i) {
      const QueryToken& token = plan.query_tokens[i];
      const BatchSequence& sequence = *std::prev(std::ranges::upper_bound(
          batch.sequences, token.token_index, {}, &BatchSequence::first_token_index));
      ASSERT_EQ(token.position,
                sequence.first_position + token.token_index - sequence.first_token_index);
      ASSERT_FALSE(tasks_by_token[i].empty());
      ASSERT_NO_FATAL_FAILURE(
          CheckTokenCoverage(shape, batch, sequence, token, tasks_by_token[i], used_partials));
    }
    ASSERT_TRUE(used_partials.empty() || *used_partials.rbegin() < planner.max_partials());
  }
  EXPECT_GT(num_shared_prefix_tasks, 100);
}

TEST(AttentionPlannerTest, SegmentsAreContiguousAndNumberedInOrder) {
  int segment_index = 0;
  for (int segment_start = 0; segment_start < 1 << 24;
       segment_start += GetKvSegmentSize(segment_start), ++segment_index) {
    for (const int position :
         {segment_start, segment_start + GetKvSegmentSize(segment_start) - 1}) {
      ASSERT_EQ(GetKvSegmentStart(position), segment_start);
      ASSERT_EQ(GetKvSegmentIndex(position), segment_index);
    }
  }
  EXPECT_EQ(GetKvSegmentIndex(131071), 159);
}

// On 132 multiprocessors, with the heads of Llama 3.1 8B and of one of eight shards of 70B.
TEST(AttentionPlannerTest, LongContextTasksAreBalancedAcrossMultiprocessors) {
  constexpr int kNumMultiprocessors = 132;
  for (const auto& [num_heads, num_kv_heads, num_sequences, num_tokens, context_length,
                    has_shared_prefix] : {std::tuple{8, 1, 8, 1, 131072, false},
                                          {8, 1, 32, 1, 32768, false},
                                          {32, 8, 64, 1, 32768, true},
                                          {32, 8, 256, 1, 8192, true},
                                          {32, 8, 1, 32, 131072, false},
                                          {32, 8, 1, 114, 131072, false}}) {
    AttentionPlanner planner({.num_heads = num_heads,
                              .num_kv_heads = num_kv_heads,
                              .head_size = 128,
                              .kv = {.tokens_per_block = 32},
                              .limits = {8192, 1024, 1, 131072}},
                             kNumMultiprocessors);
    Batch batch;
    for (int i = 0; i < num_sequences; ++i) {
      const int block_table_offset = std::ssize(batch.block_tables);
      batch.sequences.push_back(
          {i * num_tokens, num_tokens, context_length - num_tokens, block_table_offset});
      batch.block_tables.append_range(std::views::iota(has_shared_prefix ? 0 : block_table_offset) |
                                      std::views::take(context_length / 32));
    }
    const AttentionPlan& plan = planner.BuildPlan(batch);
    const auto& tasks = plan.prefill_tasks.empty() ? plan.decode_tasks : plan.prefill_tasks;
    int64_t num_kv_tokens = 0;
    for (const AttentionTask& task : tasks) num_kv_tokens += task.kv_end - task.kv_begin;
    EXPECT_LE(tasks.front().kv_end - tasks.front().kv_begin,
              1.5 * num_kv_tokens * num_kv_heads / kNumMultiprocessors)
        << num_sequences << " sequences of " << num_tokens << " tokens at " << context_length;
  }
}

}  // namespace
}  // namespace caravan::cuda
