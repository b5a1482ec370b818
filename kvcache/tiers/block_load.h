#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kvcache/tiers/block_directory.h"

namespace caravan {

// The transfer of consecutive blocks of one sequence from an external tier. The tier's threads
// write directly to the device's blocks, so the engine thread copies nothing. Thread-safe.
class BlockLoad {
 public:
  struct Progress {
    int num_loaded_blocks = 0;  // Counts only leading blocks.
    std::optional<absl::Status> final_status;
  };

  // `destinations` has a block for each of `digests`, which the caller references until Cancel.
  BlockLoad(std::shared_ptr<BlockDirectory> directory, std::string tenant,
            std::vector<BlockDigest> digests, std::vector<BlockId> destinations);

  const std::string& tenant() const { return tenant_; }
  std::span<const BlockDigest> digests() const { return digests_; }
  int num_blocks() const { return static_cast<int>(digests_.size()); }

  // For the tier, which may write the blocks in any order and then calls Finish once. `bytes` must
  // have been verified. WriteBlock returns CANCELLED after Cancel.
  absl::Status WriteBlock(int index, absl::string_view bytes);
  void Finish(absl::Status status);
  std::stop_token stop_token() const { return stop_source_.get_token(); }

  // For the scheduler. No destination is written after Cancel returns. It waits for the copies in
  // progress, but never for the tier's I/O.
  Progress GetProgress() const;
  void Cancel();

 private:
  const std::shared_ptr<BlockDirectory> directory_;
  const std::string tenant_;
  const std::vector<BlockDigest> digests_;
  const std::vector<BlockId> destinations_;

  std::stop_source stop_source_;
  std::shared_mutex write_mutex_;  // Shared while a destination is being written.

  mutable std::mutex progress_mutex_;  // Guards the following members.
  std::vector<bool> is_written_;
  Progress progress_;
};

}  // namespace caravan
