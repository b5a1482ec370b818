#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/tiers/disk_index.h"
#include "kvcache/tiers/external_tier.h"
#include "server/kv_tiers/disk_files.h"
#include "server/kv_tiers/failure_log.h"
#include "server/transport/tenant_task_pool.h"

namespace caravan {

// Writes each computed block to a file in the background, and loads blocks from those files. It
// skips a block that leaves memory before its turn, so a slow disk never delays a step.
class DiskTier final : public ExternalTier {
 public:
  // Indexes the existing files. An unset `max_bytes` depends on the free space.
  static absl::StatusOr<std::shared_ptr<DiskTier>> Open(
      const std::filesystem::path& cache_directory, std::optional<int64_t> max_bytes,
      const BlockFileFormat& format, std::shared_ptr<BlockDirectory> directory);

  // Continues to write the queued blocks for a short time.
  ~DiskTier() override;

  Kind kind() const override { return Kind::kDisk; }
  int MatchPrefix(std::span<const BlockDigest> digests, absl::string_view kv_peer) override;
  void StartLoad(std::shared_ptr<BlockLoad> load) override;
  void StoreBlocks(std::span<const BlockDigest> digests) override;
  int EvictBlocks(std::optional<absl::string_view> tenant) override;
  std::vector<KvEvent> TakeEvents() override;
  StorageStats GetStorageStats() const override;

 private:
  struct LoadTasks;

  DiskTier(DiskFiles files, int64_t max_bytes, std::shared_ptr<BlockDirectory> directory);

  void IndexFiles(std::vector<DiskFiles::StoredFile> stored_files);
  void RunLoadTask(LoadTasks& tasks);

  void RunWriterLoop();
  std::optional<BlockDigest> WaitForQueuedBlock();
  std::vector<std::shared_ptr<const BlockIdentity>> ListUnwrittenAncestors(BlockDigest digest);
  bool WriteBlock(const BlockIdentity& identity, std::string& buffer);
  bool ReleaseDiskSpace(const BlockDigest& protected_digest);

  // Calls `update` on index_, and then deletes the files of the blocks that it removed and those
  // that exceed max_bytes_. Requires file_mutex_.
  auto UpdateIndex(auto update);

  const int64_t max_bytes_;
  const std::shared_ptr<BlockDirectory> directory_;
  FailureLog read_failure_log_{"Computing blocks that cannot be loaded from disk"};
  FailureLog write_failure_log_{"Cannot write to the disk cache"};

  std::mutex file_mutex_;  // Held while files are created or deleted, and acquired before mutex_.
  DiskFiles files_;

  mutable std::mutex mutex_;  // Guards the members through stop_time_. Never held during I/O.
  DiskIndex index_;
  StorageStats stats_;
  std::condition_variable block_queued_;
  std::deque<BlockDigest> write_queue_;
  absl::Time stop_time_ = absl::InfiniteFuture();

  TenantTaskPool loaders_;
  std::jthread writer_thread_;
};

}  // namespace caravan
