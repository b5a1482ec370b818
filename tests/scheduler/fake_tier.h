#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/tiers/external_tier.h"
#include "scheduler/options.h"
#include "tests/scheduler/fake_runner.h"

namespace caravan {

// A tier that makes progress only when the test calls it. It stores the server's own blocks, even
// if it represents a peer.
class FakeTier final : public ExternalTier {
 public:
  static constexpr int kFailLoad = -1;

  // A tier with an `address` is a peer, which is expected to have every block.
  explicit FakeTier(std::string address = "") : address_(std::move(address)) {}

  Kind kind() const override { return address_.empty() ? Kind::kDisk : Kind::kPeer; }
  int MatchPrefix(std::span<const BlockDigest> digests, absl::string_view kv_peer) override;
  void StartLoad(std::shared_ptr<BlockLoad> load) override;
  void StoreBlocks(std::span<const BlockDigest> digests) override {
    write_queue_.append_range(digests);
  }

  void WriteQueuedBlocks(int max_blocks);
  // Calls `get_block_count` for each unfinished load. It returns how many blocks arrive, or
  // kFailLoad.
  void AdvanceLoads(const std::function<int()>& get_block_count);

  std::shared_ptr<BlockDirectory> directory;
  int num_started_loads = 0;

 private:
  // Returns true if the load has ended.
  bool AdvanceLoad(BlockLoad& load, int num_blocks);

  const std::string address_;
  std::map<BlockDigest, std::string> blocks_;
  std::deque<BlockDigest> write_queue_;
  std::vector<std::shared_ptr<BlockLoad>> loads_;
};

// Gives the FakeTiers of `options`, if it has any, a directory of the blocks of `runner`.
SchedulerOptions ConnectFakeTiers(SchedulerOptions options, FakeRunner& runner);

}  // namespace caravan
