#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "kvcache/tiers/block_identity.h"

namespace caravan {

// The keys and values in the device and host tiers. See KvPool and StepExecutor for the rules.
struct BlockMemory {
  int64_t block_bytes;
  std::function<absl::Status(BlockId block, char* bytes)> read_block;
  std::function<absl::Status(BlockId block, const char* bytes)> write_block;
  std::function<absl::Status(std::span<const BlockCopy> copies)> copy_blocks;
};

// Lets other threads read cached blocks by digest while steps run. A reader references no block, so
// it cannot reduce the pool's capacity. Thread-safe.
//
// A block is registered before the step that fills it runs. The engine thread therefore reports
// changes in numbered epochs, and publishes an epoch once the device has completed its work.
class BlockDirectory {
 public:
  explicit BlockDirectory(BlockMemory memory) : memory_(std::move(memory)) {}

  const BlockMemory& memory() const { return memory_; }

  // Returns the epoch of `changes`. Call before any block that they free is overwritten. If such a
  // block is being read, waits for that one copy.
  int64_t ApplyChanges(std::vector<BlockChange> changes);

  // Makes the blocks of the epochs up to `epoch` readable, and returns them, parents first.
  std::vector<BlockDigest> PublishEpoch(int64_t epoch);

  // Returns null unless the block is readable.
  std::shared_ptr<const BlockIdentity> FindBlock(const BlockDigest& digest) const;

  // Copies memory().block_bytes to `bytes`. NOT_FOUND unless the block is readable.
  absl::Status ReadBlock(const BlockDigest& digest, char* bytes);

  // WakeEngine calls `callback`, which may be null, when a load has ended or a tier has changed.
  void SetWakeCallback(std::function<void()> callback);
  void WakeEngine();

 private:
  struct Entry {
    std::shared_ptr<const BlockIdentity> identity;
    BlockId block = kNoBlock;
    int64_t epoch = 0;
    int num_readers = 0;
  };

  const BlockMemory memory_;

  mutable std::mutex mutex_;  // Guards the members through published_epoch_.
  std::condition_variable read_ended_;
  absl::flat_hash_map<BlockDigest, Entry> entries_;
  std::deque<std::pair<int64_t, BlockDigest>> unpublished_blocks_;  // By epoch.
  int64_t last_epoch_ = 0;
  int64_t published_epoch_ = 0;

  std::mutex wake_mutex_;
  std::function<void()> wake_callback_;
};

}  // namespace caravan
