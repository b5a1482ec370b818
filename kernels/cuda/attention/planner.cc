#include "kernels/cuda/attention/planner.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <span>

#include "base/numbers.h"

namespace caravan::cuda {
namespace {

// Bounds on the split-KV workspace.
constexpr int64_t kMaxPartials = 16384;
constexpr int64_t kMaxPartialBytes = 128 << 20;

// Tasks are split until there are about two waves of thread blocks.
constexpr int kPrefillBlocksPerMultiprocessor = 2;
constexpr int kDecodeBlocksPerMultiprocessor = 6;

int CountKvTokens(const AttentionTask& task) { return task.kv_end - task.kv_begin; }

// Split 0 ends with the segment that is `first_split_tokens` after the task's start.
int CountSplits(const AttentionTask& task, int64_t first_split_tokens) {
  if (first_split_tokens >= CountKvTokens(task)) return 1;
  return GetKvSegmentIndex(task.kv_end - 1) -
         GetKvSegmentIndex(task.kv_begin + first_split_tokens) + 1;
}

// A shared prefix has one partial result even if it is not split.
int64_t CountNewPartials(const AttentionTask& task, int num_splits) {
  if (num_splits == 1) return 0;
  return int64_t{num_splits - (task.is_shared_prefix ? 1 : 0)} * task.num_query_tokens;
}

int ComputeMaxPartials(const ModelShape& shape) {
  const int64_t partial_bytes =
      sizeof(float) * shape.num_heads * GetPartialFloatCount(shape.head_size);
  const int64_t max_segments = GetKvSegmentIndex(shape.limits.max_seq_len - 1) + 1;
  return std::min(
      {kMaxPartials, kMaxPartialBytes / partial_bytes, shape.limits.max_num_tokens * max_segments});
}

}  // namespace

AttentionPlanner::AttentionPlanner(const ModelShape& shape, int num_multiprocessors)
    : num_multiprocessors_(num_multiprocessors),
      num_kv_heads_(shape.num_kv_heads),
      tokens_per_block_(shape.kv.tokens_per_block),
      window_size_(shape.kv.window_size),
      max_decode_task_tokens_(kDecodeTaskQueries / shape.group_size()),
      max_prefill_task_tokens_(kPrefillTaskQueries / shape.group_size()),
      max_unsplit_tasks_(shape.limits.max_num_sequences +
                         shape.limits.max_num_tokens / max_prefill_task_tokens_),
      max_partials_(ComputeMaxPartials(shape)) {}

const AttentionPlan& AttentionPlanner::BuildPlan(const Batch& batch) {
  plan_.prefill_tasks.clear();
  plan_.decode_tasks.clear();
  num_free_partials_ = max_partials_;
  FindSharedPrefixGroups(batch);
  AddQueryTokens();

  AddSharedPrefixTasks();
  AddSequenceTasks(/*is_decode=*/false);
  // Decode tasks have few tokens, so a small reserve is enough for their splits.
  SplitLongTasks(plan_.prefill_tasks, kPrefillBlocksPerMultiprocessor * num_multiprocessors_,
                 num_free_partials_ - num_free_partials_ / 16);
  AddSequenceTasks(/*is_decode=*/true);
  SplitLongTasks(plan_.decode_tasks, kDecodeBlocksPerMultiprocessor * num_multiprocessors_,
                 num_free_partials_);
  AssignPartials();
  return plan_;
}

// Sorts the sequences by block table, which makes sequences with a common prefix adjacent.
void AttentionPlanner::FindSharedPrefixGroups(const Batch& batch) {
  // A long prefill chunk fills its own tasks. Past `window_size_`, each token has a different first
  // KV position. Neither can share a prefix.
  const auto get_shareable_length = [&](const BatchSequence* sequence) {
    return FitsDecodeTask(*sequence) &&
                   sequence->first_position + sequence->num_tokens <= window_size_
               ? GetKvSegmentStart(sequence->first_position)
               : 0;
  };
  const auto get_shareable_blocks = [&](const BatchSequence* sequence) {
    return std::span(batch.block_tables)
        .subspan(sequence->block_table_offset,
                 CeilDiv(get_shareable_length(sequence), tokens_per_block_));
  };
  sorted_sequences_.clear();
  for (const BatchSequence& sequence : batch.sequences) sorted_sequences_.push_back(&sequence);
  std::ranges::sort(sorted_sequences_, std::ranges::lexicographical_compare, get_shareable_blocks);

  common_prefix_lengths_.assign(sorted_sequences_.size(), 0);
  for (size_t i = 1; i < sorted_sequences_.size(); ++i) {
    const auto blocks = get_shareable_blocks(sorted_sequences_[i]);
    const int num_common_blocks =
        std::ranges::mismatch(blocks, get_shareable_blocks(sorted_sequences_[i - 1])).in1 -
        blocks.begin();
    common_prefix_lengths_[i] = std::min({GetKvSegmentStart(num_common_blocks * tokens_per_block_),
                                          get_shareable_length(sorted_sequences_[i - 1]),
                                          get_shareable_length(sorted_sequences_[i])});
  }
  groups_.clear();
  // Sharing adds a kernel launch to each layer, which takes about as long as one segment on each
  // multiprocessor.
  const int64_t max_saved_loads =
      std::reduce(common_prefix_lengths_.begin(), common_prefix_lengths_.end(), int64_t{});
  if (max_saved_loads * num_kv_heads_ >= num_multiprocessors_ * kMinKvSegmentTokens) {
    PartitionIntoGroups();
  }
}

// Dynamic programming for the partition that saves the most KV loads. A group fits one task.
void AttentionPlanner::PartitionIntoGroups() {
  const int num_sequences = std::ssize(sorted_sequences_);
  saved_load_counts_.assign(num_sequences + 1, 0);
  last_groups_.resize(num_sequences + 1);
  for (int end_sequence = 1; end_sequence <= num_sequences; ++end_sequence) {
    saved_load_counts_[end_sequence] = saved_load_counts_[end_sequence - 1];
    last_groups_[end_sequence] = {end_sequence - 1, end_sequence, 0};
    int prefix_length = std::numeric_limits<int>::max();
    int num_tokens = sorted_sequences_[end_sequence - 1]->num_tokens;
    for (int begin_sequence = end_sequence - 2; begin_sequence >= 0; --begin_sequence) {
      prefix_length = std::min(prefix_length, common_prefix_lengths_[begin_sequence + 1]);
      num_tokens += sorted_sequences_[begin_sequence]->num_tokens;
      if (prefix_length == 0 || num_tokens > max_prefill_task_tokens_) break;
      const int64_t num_saved_loads = saved_load_counts_[begin_sequence] +
                                      int64_t{end_sequence - begin_sequence - 1} * prefix_length;
      if (num_saved_loads <= saved_load_counts_[end_sequence]) continue;
      saved_load_counts_[end_sequence] = num_saved_loads;
      last_groups_[end_sequence] = {begin_sequence, end_sequence, prefix_length};
    }
  }
  for (int end_sequence = num_sequences; end_sequence > 0;
       end_sequence = last_groups_[end_sequence].begin_sequence) {
    if (last_groups_[end_sequence].prefix_length > 0) groups_.push_back(last_groups_[end_sequence]);
  }
}

void AttentionPlanner::AddQueryTokens() {
  plan_.query_tokens.clear();
  first_query_tokens_ = {0};
  for (const BatchSequence* sequence : sorted_sequences_) {
    for (int i = 0; i < sequence->num_tokens; ++i) {
      plan_.query_tokens.push_back({sequence->first_token_index + i, sequence->first_position + i});
    }
    first_query_tokens_.push_back(std::ssize(plan_.query_tokens));
  }
  prefix_ends_.assign(plan_.query_tokens.size(), 0);
  partial_counts_.assign(plan_.query_tokens.size(), 0);
}

void AttentionPlanner::AddSharedPrefixTasks() {
  for (const SharedPrefixGroup& group : groups_) {
    const int first_token = first_query_tokens_[group.begin_sequence];
    const int num_tokens = first_query_tokens_[group.end_sequence] - first_token;
    if (num_tokens > num_free_partials_) continue;
    const int kv_end = group.prefix_length;
    num_free_partials_ -= num_tokens;
    std::fill_n(&partial_counts_[first_token], num_tokens, 1);
    std::fill_n(&prefix_ends_[first_token], num_tokens, kv_end);
    plan_.prefill_tasks.push_back(
        {.first_query_token = first_token,
         .num_query_tokens = num_tokens,
         .block_table_offset = sorted_sequences_[group.begin_sequence]->block_table_offset,
         .kv_begin = 0,
         .kv_end = kv_end,
         .is_shared_prefix = true});
  }
}

void AttentionPlanner::AddSequenceTasks(bool is_decode) {
  for (size_t i = 0; i < sorted_sequences_.size(); ++i) {
    if (FitsDecodeTask(*sorted_sequences_[i]) != is_decode) continue;
    const int end_token = first_query_tokens_[i + 1];
    for (int first_token = first_query_tokens_[i]; first_token < end_token;
         first_token += max_prefill_task_tokens_) {
      const int num_tokens = std::min(max_prefill_task_tokens_, end_token - first_token);
      const int position = plan_.query_tokens[first_token].position;
      (is_decode ? plan_.decode_tasks : plan_.prefill_tasks)
          .push_back({.first_query_token = first_token,
                      .num_query_tokens = num_tokens,
                      .block_table_offset = sorted_sequences_[i]->block_table_offset,
                      .kv_begin = std::max(prefix_ends_[first_token], position + 1 - window_size_) /
                                  16 * 16,
                      .kv_end = position + num_tokens,
                      .num_prefix_splits = partial_counts_[first_token]});
    }
  }
}

// Splits each task with more than 1 / `target_num_blocks` of the work, to balance the load.
void AttentionPlanner::SplitLongTasks(std::vector<AttentionTask>& tasks, int target_num_blocks,
                                      int max_new_partials) {
  int64_t num_kv_tokens = 0;
  for (const AttentionTask& task : tasks) num_kv_tokens += CountKvTokens(task);
  int64_t first_split_tokens = num_kv_tokens * num_kv_heads_ / target_num_blocks;
  const auto count_required_partials = [&] {
    int64_t num_partials = 0;
    for (const AttentionTask& task : tasks) {
      num_partials += CountNewPartials(task, CountSplits(task, first_split_tokens));
    }
    return num_partials;
  };
  // The longest task determines the kernel's latency, so all tasks grow equally until the partial
  // results fit in `max_new_partials`.
  while (count_required_partials() > max_new_partials) {
    first_split_tokens += first_split_tokens / 8 + kMinKvSegmentTokens;
  }

  for (size_t i = 0, num_unsplit_tasks = tasks.size(); i < num_unsplit_tasks; ++i) {
    AttentionTask split = tasks[i];
    split.num_splits = CountSplits(split, first_split_tokens);
    if (split.num_splits == 1) continue;
    num_free_partials_ -= CountNewPartials(split, split.num_splits);
    std::fill_n(&partial_counts_[split.first_query_token], split.num_query_tokens,
                split.num_prefix_splits + split.num_splits);
    const int kv_end = split.kv_end;
    int position = split.kv_begin + first_split_tokens;  // In the split's last segment.
    for (; split.split_index < split.num_splits; ++split.split_index) {
      split.kv_end = std::min(GetKvSegmentStart(position) + GetKvSegmentSize(position), kv_end);
      (split.split_index == 0 ? tasks[i] : tasks.emplace_back()) = split;
      position = split.kv_begin = split.kv_end;
    }
  }
  std::ranges::sort(tasks, std::greater(), CountKvTokens);
}

void AttentionPlanner::AssignPartials() {
  int first_partial = 0;
  for (size_t i = 0; i < plan_.query_tokens.size(); ++i) {
    plan_.query_tokens[i].first_partial = first_partial;
    first_partial += partial_counts_[i];
  }
}

bool AttentionPlanner::FitsDecodeTask(const BatchSequence& sequence) const {
  return sequence.num_tokens <= max_decode_task_tokens_;
}

}  // namespace caravan::cuda
