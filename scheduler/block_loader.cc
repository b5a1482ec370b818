#include "scheduler/block_loader.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace caravan {
namespace {

// A long load may also lag by this fraction of the time that recomputing all of it would take.
constexpr double kMaxLoadLagFraction = 0.1;

constexpr double kPrefillLatencyDecay = 0.8;

}  // namespace

BlockLoader::BlockLoader(const SchedulerOptions& options, KvCache& cache,
                         const ReservationPolicy& reservation_policy,
                         std::vector<Sequence*>& loading)
    : options_(options.external_tiers),
      cache_options_(options.cache),
      cache_(cache),
      reservation_policy_(reservation_policy),
      loading_(loading),
      num_prefill_tokens_(cache_options_.tokens_per_block),
      prefill_latency_(num_prefill_tokens_ * options_.initial_token_latency) {
  for (const std::shared_ptr<ExternalTier>& tier : options_.tiers) {
    tiers_.push_back(
        {*tier, tier->kind() == ExternalTier::Kind::kDisk ? stats_.disk_loads : stats_.peer_loads});
  }
}

ExternalTierStats BlockLoader::GetStats() const {
  ExternalTierStats stats = stats_;
  for (const TierState& state : tiers_) {
    if (state.tier.kind() == ExternalTier::Kind::kDisk) stats.disk = state.tier.GetStorageStats();
  }
  return stats;
}

// --- Beginning a load

// Apart from the retries, each tier is tried once, so a sequence cannot load indefinitely.
bool BlockLoader::TryBeginLoad(Sequence& sequence, int num_matched_tokens, BlockLimits limits,
                               absl::Time now) {
  const int max_tokens = sequence.GetMaxReusableTokenCount();
  LoadHistory& history = sequence.load_history;
  if (num_matched_tokens < std::min(history.num_expected_tokens, max_tokens) &&
      history.retry_count < kMaxLoadRetries) {
    history = {.retry_count = history.retry_count + 1};
  }
  if (history.next_tier_index == std::ssize(tiers_)) return false;
  const int tokens_per_block = cache_options_.tokens_per_block;
  // A full block is useful even if its last tokens must be computed again.
  const Prefix prefix =
      sequence.GetPrefix(CeilDiv(max_tokens, tokens_per_block) * tokens_per_block);
  const std::vector<BlockDigest> digests =
      ComputePrefixDigests(prefix.salt, prefix.tokens, tokens_per_block);
  const auto extends_match = [&](int num_blocks) {
    return std::min(num_blocks * tokens_per_block, max_tokens) > num_matched_tokens;
  };

  const int first_missing_index = num_matched_tokens / tokens_per_block;
  if (extends_match(std::ssize(digests))) {
    if (Sequence* const leader = FindLeader(first_missing_index, digests[first_missing_index])) {
      CreateLoadState(sequence).leader = leader;
      leader->load_state->followers.push_back(&sequence);
      return true;
    }
  }

  // A peer has only the prompt, and only for a short time.
  const Request& request = sequence.request;
  const absl::string_view kv_peer =
      request.timing.first_scheduled_time ? absl::string_view() : request.params().kv_peer;
  while (history.next_tier_index < std::ssize(tiers_)) {
    const int tier_index = history.next_tier_index++;
    const int num_blocks = tiers_[tier_index].tier.MatchPrefix(digests, kv_peer);
    if (extends_match(num_blocks) && now >= tiers_[tier_index].backoff_end_time &&
        TryAllocateLoad(sequence, tier_index, std::span(digests).first(num_blocks), limits)) {
      return true;
    }
  }
  return false;
}

Sequence* BlockLoader::FindLeader(int block_index, const BlockDigest& digest) const {
  const auto leader = std::ranges::find_if(loading_, [&](const Sequence* sequence) {
    const LoadState& state = *sequence->load_state;
    const int index = block_index - state.first_block_index;
    return index >= 0 && index < state.load->num_blocks() && state.load->digests()[index] == digest;
  });
  return leader == loading_.end() ? nullptr : *leader;
}

// `digests` are the leading blocks of `sequence`, including those that the cache has.
bool BlockLoader::TryAllocateLoad(Sequence& sequence, int tier_index,
                                  std::span<const BlockDigest> digests, BlockLimits limits) {
  const int tokens_per_block = cache_options_.tokens_per_block;
  PrefixMatch match = cache_.MatchFullBlocks(sequence.GetPrefix(digests.size() * tokens_per_block));
  const int start_index = std::ssize(match.table.blocks);
  int end_index = std::ssize(digests);
  // A reservation covers only the window, but the whole prefix must stay cached for the admission.
  if (cache_options_.sliding_window) {
    end_index = std::min({end_index, limits.num_unreserved_blocks, limits.num_fair_share_blocks});
  }
  if (end_index <= start_index ||
      reservation_policy_.CountRequiredBlocks(sequence, match) > limits.num_unreserved_blocks) {
    return false;
  }

  sequence.AcquirePrefix(std::move(match), cache_);
  BlockTable& table = sequence.block_table;
  cache_.AllocateBlocks(table, end_index * tokens_per_block);  // They are unreserved.
  sequence.load_history.num_expected_tokens = end_index * tokens_per_block;
  LoadState& state = CreateLoadState(sequence);
  state.load = std::make_shared<BlockLoad>(
      options_.directory, sequence.request.params().tenant,
      std::vector(digests.begin() + start_index, digests.begin() + end_index),
      std::vector(table.blocks.begin() + start_index, table.blocks.end()));
  state.tier_index = tier_index;
  state.first_block_index = start_index;
  state.epoch = last_epoch_ + 1;
  loading_.push_back(&sequence);
  return true;
}

LoadState& BlockLoader::CreateLoadState(Sequence& sequence) {
  ++num_loading_sequences_;
  sequence.load_state = std::make_unique<LoadState>(sequence.stage);
  return *sequence.load_state;
}

// --- Ordering with the device's work

int64_t BlockLoader::EndEpoch() {
  if (is_enabled()) last_epoch_ = options_.directory->ApplyChanges(cache_.TakeChanges());
  return last_epoch_;
}

void BlockLoader::CompleteEpoch(int64_t epoch, absl::Time now) {
  if (!is_enabled()) return;
  if (const std::vector<BlockDigest> digests = options_.directory->PublishEpoch(epoch);
      !digests.empty()) {
    for (const TierState& state : tiers_) state.tier.StoreBlocks(digests);
  }
  StartLoads(epoch, now);
}

// Until then, a step in flight may write to a destination, or a queued copy may read from it.
void BlockLoader::StartLoads(int64_t epoch, absl::Time now) {
  for (const Sequence* sequence : loading_) {
    LoadState& state = *sequence->load_state;
    if (state.start_time || state.epoch > epoch) continue;
    TierState& tier = tiers_[state.tier_index];
    tier.num_outstanding_blocks += state.load->num_blocks();
    state.start_time = now;
    state.num_earlier_tier_blocks = tier.num_loaded_blocks;
    state.num_outstanding_tier_blocks = tier.num_outstanding_blocks;
    tier.tier.StartLoad(state.load);
  }
}

// --- Ending a load

std::vector<Sequence*> BlockLoader::PollLoads(absl::Time now) {
  std::vector<Sequence*> ended_sequences;
  std::vector<Sequence*> unfinished_sequences;
  for (Sequence* sequence : loading_) {
    const std::optional<absl::Status> status = UpdateProgress(*sequence->load_state);
    (status ? ended_sequences : unfinished_sequences).push_back(sequence);
    tiers_[sequence->load_state->tier_index].stats.num_failed_loads += status && !status->ok();
  }
  for (Sequence* sequence : unfinished_sequences) {
    if (now < GetDeadline(*sequence->load_state)) continue;
    TierState& tier = tiers_[sequence->load_state->tier_index];
    ++tier.stats.num_timed_out_loads;
    tier.backoff_end_time = now + kSlowTierBackoff;
    ended_sequences.push_back(sequence);
  }
  std::vector<Sequence*> followers = released_followers_;
  for (Sequence* sequence : ended_sequences) {
    sequence->load_history.num_expected_tokens = CountLoadedTokens(*sequence->load_state);
    followers.append_range(sequence->load_state->followers);
  }
  ended_sequences.append_range(followers);
  return ended_sequences;
}

int BlockLoader::CountLoadedTokens(const LoadState& state) const {
  return (state.first_block_index + state.num_loaded_blocks) * cache_options_.tokens_per_block;
}

std::optional<absl::Status> BlockLoader::UpdateProgress(LoadState& state) {
  BlockLoad::Progress progress = state.load->GetProgress();
  const int num_new_blocks = progress.num_loaded_blocks - state.num_loaded_blocks;
  state.num_loaded_blocks = progress.num_loaded_blocks;
  TierState& tier = tiers_[state.tier_index];
  tier.num_loaded_blocks += num_new_blocks;
  tier.num_outstanding_blocks -= num_new_blocks;
  tier.stats.num_loaded_blocks += num_new_blocks;
  return std::move(progress.final_status);
}

// A load may take as long as recomputing the blocks that have arrived would have, plus a timeout.
// Concurrent loads share the tier as their prefills would share the device, so all of the blocks
// that were outstanding at its start count.
absl::Time BlockLoader::GetDeadline(const LoadState& state) const {
  if (!state.start_time) return absl::InfiniteFuture();
  const absl::Duration block_latency =
      prefill_latency_ * (cache_options_.tokens_per_block / num_prefill_tokens_);
  const int64_t num_arrived_blocks =
      std::min(tiers_[state.tier_index].num_loaded_blocks - state.num_earlier_tier_blocks,
               state.num_outstanding_tier_blocks);
  return *state.start_time + num_arrived_blocks * block_latency +
         std::max(options_.load_timeout,
                  kMaxLoadLagFraction * state.load->num_blocks() * block_latency);
}

absl::Time BlockLoader::GetNextDeadline() const {
  absl::Time deadline = absl::InfiniteFuture();
  for (const Sequence* sequence : loading_) {
    deadline = std::min(deadline, GetDeadline(*sequence->load_state));
  }
  return deadline;
}

std::span<const BlockId> BlockLoader::EndLoad(Sequence& sequence) {
  --num_loading_sequences_;
  const std::unique_ptr<LoadState> state = std::move(sequence.load_state);
  if (state->load == nullptr) {
    std::erase(state->leader ? state->leader->load_state->followers : released_followers_,
               &sequence);
    return {};
  }
  std::erase(loading_, &sequence);
  for (const Sequence* follower : state->followers) follower->load_state->leader = nullptr;
  released_followers_.append_range(state->followers);

  state->load->Cancel();
  UpdateProgress(*state);
  if (state->start_time) {
    tiers_[state->tier_index].num_outstanding_blocks -=
        state->load->num_blocks() - state->num_loaded_blocks;
  }
  sequence.num_computed_tokens = CountLoadedTokens(*state);
  cache_.FreeUnusedBlocks(sequence.block_table, sequence.num_computed_tokens);
  return std::span(sequence.block_table.blocks).subspan(state->first_block_index);
}

void BlockLoader::RecordStepLatency(const StepStats& stats, absl::Duration latency) {
  if (stats.num_prefill_tokens < cache_options_.tokens_per_block) return;
  num_prefill_tokens_ = kPrefillLatencyDecay * num_prefill_tokens_ + stats.num_prefill_tokens;
  prefill_latency_ = kPrefillLatencyDecay * prefill_latency_ + latency;
}

}  // namespace caravan
