#include "tests/scheduler/fake_tier.h"

#include <algorithm>

namespace caravan {

int FakeTier::MatchPrefix(std::span<const BlockDigest> digests, absl::string_view kv_peer) {
  if (kind() == Kind::kPeer) return kv_peer == address_ ? std::ssize(digests) : 0;
  const auto is_stored = [&](const BlockDigest& digest) { return blocks_.contains(digest); };
  return std::ranges::find_if_not(digests, is_stored) - digests.begin();
}

void FakeTier::StartLoad(std::shared_ptr<BlockLoad> load) {
  ++num_started_loads;
  loads_.push_back(std::move(load));
}

void FakeTier::WriteQueuedBlocks(int max_blocks) {
  for (; max_blocks > 0 && !write_queue_.empty(); write_queue_.pop_front()) {
    std::string bytes(directory->memory().block_bytes, '\0');
    if (!directory->ReadBlock(write_queue_.front(), bytes.data()).ok()) continue;
    blocks_[write_queue_.front()] = std::move(bytes);
    --max_blocks;
  }
}

void FakeTier::AdvanceLoads(const std::function<int()>& get_block_count) {
  std::erase_if(loads_, [&](const auto& load) { return AdvanceLoad(*load, get_block_count()); });
}

// It ignores the stop token, so a cancelled load still attempts to write.
bool FakeTier::AdvanceLoad(BlockLoad& load, int num_blocks) {
  absl::Status status = num_blocks == kFailLoad ? absl::UnavailableError("") : absl::OkStatus();
  int index = load.GetProgress().num_loaded_blocks;
  for (; status.ok() && num_blocks > 0 && index < load.num_blocks(); --num_blocks, ++index) {
    const auto block = blocks_.find(load.digests()[index]);
    status =
        block == blocks_.end() ? absl::NotFoundError("") : load.WriteBlock(index, block->second);
  }
  if (status.ok() && index < load.num_blocks()) return false;
  load.Finish(status);
  return true;
}

SchedulerOptions ConnectFakeTiers(SchedulerOptions options, FakeRunner& runner) {
  auto& [directory, tiers, load_timeout, initial_token_latency] = options.external_tiers;
  if (!tiers.empty()) directory = std::make_shared<BlockDirectory>(runner.GetBlockMemory());
  for (const std::shared_ptr<ExternalTier>& tier : tiers) {
    dynamic_cast<FakeTier&>(*tier).directory = directory;
  }
  return options;
}

}  // namespace caravan
