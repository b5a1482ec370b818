#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/stats.h"

namespace caravan {

class BlockLoad;
struct Sequence;

// The loads of a sequence since its last admission.
struct LoadHistory {
  int next_tier_index = 0;
  int num_expected_tokens = 0;  // The prefix that its last load should have left in the cache.
  int retry_count = 0;
};

// The state of a sequence in Stage::kLoading. It either has its own load, or is a follower: it
// waits for the load of a leader that has the same prefix.
struct LoadState {
  Stage queued_stage;           // The stage to which the sequence returns.
  WaitStepCounts wait_history;  // Of its request, when the sequence left the queue.

  Sequence* leader = nullptr;  // For a follower, until that load ends.

  // The remaining fields apply to a sequence that has its own load.
  std::shared_ptr<BlockLoad> load;
  std::vector<Sequence*> followers;
  int tier_index = 0;
  int first_block_index = 0;
  int num_loaded_blocks = 0;
  // The load starts when this epoch of the BlockDirectory is published.
  int64_t epoch = 0;
  std::optional<absl::Time> start_time;
  // At start_time: the blocks that the tier had loaded, and those that its loads still lacked.
  int64_t num_earlier_tier_blocks = 0;
  int64_t num_outstanding_tier_blocks = 0;
};

}  // namespace caravan
