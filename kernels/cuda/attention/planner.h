#pragma once

#include <cstdint>
#include <vector>

#include "kernels/batch.h"
#include "kernels/cuda/attention/task.h"
#include "kernels/model_shape.h"

namespace caravan::cuda {

// Tasks are sorted longest first, so that the short tasks fill the last wave of thread blocks.
struct AttentionPlan {
  std::vector<QueryToken> query_tokens;
  std::vector<AttentionTask> prefill_tasks;  // Run first; include the shared prefixes.
  std::vector<AttentionTask> decode_tasks;
};

// Partitions a batch's attention into tasks. Results are bitwise identical for any plan.
class AttentionPlanner {
 public:
  AttentionPlanner(const ModelShape& shape, int num_multiprocessors);

  // A partial result covers one token and all heads.
  int max_partials() const { return max_partials_; }
  int max_tasks() const { return max_unsplit_tasks_ + max_partials_; }

  // The plan is valid until the next call.
  const AttentionPlan& BuildPlan(const Batch& batch);

 private:
  // Consecutive entries of `sorted_sequences_` whose first `prefix_length` tokens are in the same
  // blocks.
  struct SharedPrefixGroup {
    int begin_sequence;
    int end_sequence;
    int prefix_length;  // The start of a segment.
  };

  void FindSharedPrefixGroups(const Batch& batch);
  void PartitionIntoGroups();
  void AddQueryTokens();
  void AddSharedPrefixTasks();
  void AddSequenceTasks(bool is_decode);
  void SplitLongTasks(std::vector<AttentionTask>& tasks, int target_num_blocks,
                      int max_new_partials);
  void AssignPartials();

  bool FitsDecodeTask(const BatchSequence& sequence) const;

  const int num_multiprocessors_;
  const int num_kv_heads_;
  const int tokens_per_block_;
  const int window_size_;
  const int max_decode_task_tokens_;
  const int max_prefill_task_tokens_;
  const int max_unsplit_tasks_;
  const int max_partials_;

  // State of the current plan.
  std::vector<const BatchSequence*> sorted_sequences_;
  std::vector<int> first_query_tokens_;  // [sorted_sequences_.size() + 1]
  // The length of the prefix that each sorted sequence shares with the previous sequence.
  std::vector<int> common_prefix_lengths_;
  // Indexed by a number of sorted sequences: the KV loads that their best partition saves, and that
  // partition's last group.
  std::vector<int64_t> saved_load_counts_;
  std::vector<SharedPrefixGroup> last_groups_;
  std::vector<SharedPrefixGroup> groups_;
  std::vector<int> prefix_ends_;     // [query tokens] The end of the token's shared prefix.
  std::vector<int> partial_counts_;  // [query tokens]
  int num_free_partials_ = 0;
  AttentionPlan plan_;
};

}  // namespace caravan::cuda
