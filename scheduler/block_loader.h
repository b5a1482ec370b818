#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "kvcache/kv_cache.h"
#include "kvcache/tiers/external_tier.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/reservation_policy.h"

namespace caravan {

// Loads a sequence's blocks from the external tiers, and lets those tiers read the blocks that
// steps have computed.
//
// A sequence begins a load when it would otherwise be admitted. It then holds its block
// reservation, but no slot in the batch and no token budget. The loaded blocks are inserted into
// the prefix cache, and the sequence returns to the queue, so its admission is an ordinary hit.
class BlockLoader {
 public:
  struct BlockLimits {
    int num_unreserved_blocks;
    int num_fair_share_blocks;  // For a load that exceeds its sequence's reservation.
  };

  // After a load has timed out, its tier is not used for this long.
  static constexpr absl::Duration kSlowTierBackoff = absl::Seconds(5);

  // The tiers are tried again this often if the blocks of a load are evicted before the admission.
  static constexpr int kMaxLoadRetries = 2;

  // The arguments must outlive the loader. It keeps the sequences that have loads in `loading`.
  BlockLoader(const SchedulerOptions& options, KvCache& cache,
              const ReservationPolicy& reservation_policy, std::vector<Sequence*>& loading);

  bool is_enabled() const { return options_.directory != nullptr; }
  int num_loading_sequences() const { return num_loading_sequences_; }  // Includes followers.
  ExternalTierStats GetStats() const;

  // If a tier has more of the queued `sequence` than `num_matched_tokens`, sets its load_state and
  // returns true. The caller must then move it to Stage::kLoading.
  bool TryBeginLoad(Sequence& sequence, int num_matched_tokens, BlockLimits limits, absl::Time now);

  // Returns the sequences that must leave Stage::kLoading.
  std::vector<Sequence*> PollLoads(absl::Time now);
  absl::Time GetNextDeadline() const;

  // Call when `sequence` leaves Stage::kLoading. Adds the loaded blocks to its computed tokens,
  // which the caller must release, and returns those blocks.
  std::span<const BlockId> EndLoad(Sequence& sequence);

  // Reports the cache's changes to the BlockDirectory. Call before the device is given any work.
  int64_t EndEpoch();
  // Call once the device has completed all work that was scheduled before the end of `epoch`.
  void CompleteEpoch(int64_t epoch, absl::Time now);
  // Like CompleteEpoch, but requires only that no such work involves the blocks of a load.
  void StartLoads(int64_t epoch, absl::Time now);

  // Updates the estimate of the time that recomputation takes.
  void RecordStepLatency(const StepStats& stats, absl::Duration latency);

 private:
  struct TierState {
    ExternalTier& tier;
    LoadStats& stats;
    int64_t num_loaded_blocks = 0;
    int64_t num_outstanding_blocks = 0;  // Of the loads that have started.
    absl::Time backoff_end_time = absl::InfinitePast();
  };

  Sequence* FindLeader(int block_index, const BlockDigest& digest) const;
  bool TryAllocateLoad(Sequence& sequence, int tier_index, std::span<const BlockDigest> digests,
                       BlockLimits limits);
  LoadState& CreateLoadState(Sequence& sequence);
  // Returns the load's final status, if it has one.
  std::optional<absl::Status> UpdateProgress(LoadState& state);
  absl::Time GetDeadline(const LoadState& state) const;
  int CountLoadedTokens(const LoadState& state) const;  // Includes those before the load.

  const ExternalTierOptions& options_;
  const KvCacheOptions& cache_options_;
  KvCache& cache_;
  const ReservationPolicy& reservation_policy_;
  std::vector<Sequence*>& loading_;

  ExternalTierStats stats_;
  std::vector<TierState> tiers_;
  std::vector<Sequence*> released_followers_;  // Their leaders' loads have ended.
  int num_loading_sequences_ = 0;
  int64_t last_epoch_ = 0;

  // Exponentially decaying sums over the steps that had a prefill.
  double num_prefill_tokens_;
  absl::Duration prefill_latency_;
};

}  // namespace caravan
