#include "server/kv_tiers/disk_tier.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <ranges>
#include <system_error>
#include <utility>

#include "absl/container/btree_map.h"
#include "base/clock.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr int64_t kMaxDefaultDiskBytes = int64_t{64} << 30;

// Concurrent reads keep an SSD busy, and verify and copy blocks on several cores.
constexpr int kNumTasksPerLoad = 4;

// Bounds the queue if the disk hangs. Otherwise the blocks in memory bound it.
constexpr size_t kMaxQueuedWrites = 1 << 20;

// Shorter than the time that `serve` allows for the server to stop.
constexpr absl::Duration kFinalWriteTimeout = absl::Seconds(2);

// The cache's own files count as free, so a restart selects about the same size.
int64_t ComputeDefaultDiskBytes(const DiskFiles& files, int64_t num_stored_files) {
  std::error_code error;
  const int64_t free_bytes = std::filesystem::space(files.directory(), error).available;
  const int64_t used_bytes =
      files.foreign_bytes() + num_stored_files * files.format().max_file_bytes();
  return std::min((free_bytes + used_bytes) / 2, kMaxDefaultDiskBytes);
}

}  // namespace

// Shared by the tasks of one load. Each reads the next block that no other has claimed.
struct DiskTier::LoadTasks {
  ~LoadTasks() { load->Finish(std::move(status)); }

  const std::shared_ptr<BlockLoad> load;
  std::atomic<int> next_index = 0;
  std::atomic_flag has_failed;
  absl::Status status;  // Written by the task that sets has_failed.
};

auto DiskTier::UpdateIndex(auto update) {
  std::unique_lock lock(mutex_);
  const auto result = update();
  const std::vector<BlockDigest> removed_blocks = index_.TakeRemovedBlocks();
  const int64_t used_bytes = index_.num_blocks() * files_.format().max_file_bytes();
  lock.unlock();
  for (const BlockDigest& digest : removed_blocks) files_.DeleteBlock(digest);
  files_.TrimForeignFiles(max_bytes_ - used_bytes);
  return result;
}

// --- Start-up and shutdown

absl::StatusOr<std::shared_ptr<DiskTier>> DiskTier::Open(
    const std::filesystem::path& cache_directory, std::optional<int64_t> max_bytes,
    const BlockFileFormat& format, std::shared_ptr<BlockDirectory> directory) {
  ASSIGN_OR_RETURN(DiskFiles files, DiskFiles::Open(cache_directory, format));
  ASSIGN_OR_RETURN(std::vector<DiskFiles::StoredFile> stored_files, files.ScanFiles());
  if (max_bytes && *max_bytes < format.max_file_bytes()) {
    return InvalidArgument("`disk_cache_bytes` is %d, but one block takes %d bytes", *max_bytes,
                           format.max_file_bytes());
  }
  if (!max_bytes) {
    max_bytes =
        std::max(ComputeDefaultDiskBytes(files, std::ssize(stored_files)), format.max_file_bytes());
  }
  std::shared_ptr<DiskTier> tier(new DiskTier(std::move(files), *max_bytes, std::move(directory)));
  tier->IndexFiles(std::move(stored_files));
  tier->writer_thread_ = std::jthread([&tier = *tier] { tier.RunWriterLoop(); });
  return tier;
}

DiskTier::DiskTier(DiskFiles files, int64_t max_bytes, std::shared_ptr<BlockDirectory> directory)
    : max_bytes_(max_bytes),
      directory_(std::move(directory)),
      files_(std::move(files)),
      index_(std::min<int64_t>(max_bytes / files_.format().max_file_bytes(), 1 << 30),
             files_.format().tokens_per_block) {}

DiskTier::~DiskTier() {
  const std::scoped_lock lock(mutex_);
  stop_time_ = GetMonotonicTime() + kFinalWriteTimeout;
  block_queued_.notify_one();
}

// Inserts parents before their children, and then restores the order of use.
void DiskTier::IndexFiles(std::vector<DiskFiles::StoredFile> stored_files) {
  std::ranges::sort(stored_files, {}, &DiskFiles::StoredFile::last_use_time);
  absl::btree_multimap<BlockDigest, const BlockIdentity*> blocks_by_parent;
  for (const auto& file : stored_files) {
    blocks_by_parent.emplace(file.identity.parent_digest, &file.identity);
  }
  const std::scoped_lock file_lock(file_mutex_);
  UpdateIndex([&] {
    std::vector<BlockDigest> parents = {kNoParentDigest};
    while (!parents.empty()) {
      const auto [first_child, end_child] = blocks_by_parent.equal_range(parents.back());
      parents.pop_back();
      for (const auto& [parent, identity] : std::ranges::subrange(first_child, end_child)) {
        if (index_.InsertBlock(*identity)) parents.push_back(identity->digest);
      }
    }
    for (const auto& file : stored_files) {
      const BlockDigest& digest = file.identity.digest;
      if (index_.MatchPrefix({&digest, 1}) == 0) files_.DeleteBlock(digest);
    }
    return true;
  });
}

// --- The index

int DiskTier::MatchPrefix(std::span<const BlockDigest> digests, absl::string_view /*kv_peer*/) {
  const std::scoped_lock lock(mutex_);
  return index_.MatchPrefix(digests);
}

int DiskTier::EvictBlocks(std::optional<absl::string_view> tenant) {
  const std::scoped_lock file_lock(file_mutex_);
  const int num_evicted_blocks = UpdateIndex([&] {
    const int num_initial_blocks = index_.num_blocks();
    index_.EvictBlocks(tenant);
    return num_initial_blocks - index_.num_blocks();
  });
  directory_->WakeEngine();
  return num_evicted_blocks;
}

std::vector<KvEvent> DiskTier::TakeEvents() {
  const std::scoped_lock lock(mutex_);
  return index_.TakeEvents();
}

StorageStats DiskTier::GetStorageStats() const {
  const std::scoped_lock lock(mutex_);
  StorageStats stats = stats_;
  stats.num_blocks = index_.capacity();
  stats.num_cached_blocks = index_.num_blocks();
  return stats;
}

// --- Loading

void DiskTier::StartLoad(std::shared_ptr<BlockLoad> load) {
  const auto tasks = std::make_shared<LoadTasks>(load);
  for (int i = 0; i < std::min(kNumTasksPerLoad, load->num_blocks()); ++i) {
    loaders_.EnqueueTask(load->tenant(), [this, tasks] { RunLoadTask(*tasks); });
  }
}

void DiskTier::RunLoadTask(LoadTasks& tasks) {
  BlockLoad& load = *tasks.load;
  const int64_t buffer_bytes = files_.format().max_file_bytes();
  const auto buffer = std::make_unique_for_overwrite<char[]>(buffer_bytes);
  while (!tasks.has_failed.test() && !load.stop_token().stop_requested()) {
    const int index = tasks.next_index++;
    if (index >= load.num_blocks()) return;
    const BlockDigest& digest = load.digests()[index];
    const absl::StatusOr<absl::string_view> block =
        files_.ReadBlock(digest, {buffer.get(), static_cast<size_t>(buffer_bytes)});
    const absl::Status status = block.ok() ? load.WriteBlock(index, *block) : block.status();
    if (status.ok()) {
      files_.RecordUse(digest);
      continue;
    }
    if (!tasks.has_failed.test_and_set()) tasks.status = status;
    if (block.ok()) return;
    read_failure_log_.LogFailure(status);
    if (absl::IsResourceExhausted(status)) return;  // No descriptor or memory; the file is intact.
    const std::scoped_lock file_lock(file_mutex_);
    UpdateIndex([&] { return index_.RemoveBlock(digest); });
  }
}

// --- Writing

void DiskTier::StoreBlocks(std::span<const BlockDigest> digests) {
  const std::scoped_lock lock(mutex_);
  for (const BlockDigest& digest : digests) {
    if (write_queue_.size() == kMaxQueuedWrites) break;
    if (!index_.Contains(digest)) write_queue_.push_back(digest);
  }
  block_queued_.notify_one();
}

void DiskTier::RunWriterLoop() {
  // A write beyond RLIMIT_FSIZE then fails instead of killing the process.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::string buffer(files_.format().block_bytes, '\0');
  while (const std::optional<BlockDigest> digest = WaitForQueuedBlock()) {
    for (const auto& identity : ListUnwrittenAncestors(*digest) | std::views::reverse) {
      const bool is_written = WriteBlock(*identity, buffer);
      directory_->WakeEngine();
      if (!is_written) break;
    }
  }
}

// Returns nullopt when the writer must stop.
std::optional<BlockDigest> DiskTier::WaitForQueuedBlock() {
  std::unique_lock lock(mutex_);
  block_queued_.wait(lock,
                     [&] { return !write_queue_.empty() || stop_time_ != absl::InfiniteFuture(); });
  if (write_queue_.empty() || GetMonotonicTime() > stop_time_) return std::nullopt;
  const BlockDigest digest = write_queue_.front();
  write_queue_.pop_front();
  return digest;
}

// Starts with the block itself. An ancestor is missing if the disk evicted it while it stayed in
// memory. Returns no block if any of them cannot be written.
std::vector<std::shared_ptr<const BlockIdentity>> DiskTier::ListUnwrittenAncestors(
    BlockDigest digest) {
  const auto is_on_disk = [&] {
    const std::scoped_lock lock(mutex_);
    return index_.Contains(digest);
  };
  std::vector<std::shared_ptr<const BlockIdentity>> blocks;
  while (digest != kNoParentDigest && !is_on_disk()) {
    const auto& identity = blocks.emplace_back(directory_->FindBlock(digest));
    if (identity == nullptr || identity->priority < kMinOffloadPriority) return {};
    digest = identity->parent_digest;
  }
  return blocks;
}

// The block is read under file_mutex_, so no block that EvictBlocks covers is written after it.
bool DiskTier::WriteBlock(const BlockIdentity& identity, std::string& buffer) {
  const std::scoped_lock file_lock(file_mutex_);
  if (!directory_->ReadBlock(identity.digest, buffer.data()).ok() ||
      !UpdateIndex([&] { return index_.InsertBlock(identity); })) {
    return false;
  }
  absl::Status status = files_.WriteBlock(identity, buffer);
  if (absl::IsResourceExhausted(status) && ReleaseDiskSpace(identity.digest)) {
    status = files_.WriteBlock(identity, buffer);
  }
  if (!status.ok()) write_failure_log_.LogFailure(status);
  return UpdateIndex([&] {
    ++(status.ok() ? stats_.num_written_blocks : stats_.num_write_errors);
    if (!status.ok()) index_.RemoveBlock(identity.digest);
    return status.ok();
  });
}

// Lets new blocks replace old ones if the file system is full before max_bytes_ is reached.
bool DiskTier::ReleaseDiskSpace(const BlockDigest& protected_digest) {
  if (files_.foreign_bytes() == 0) {
    return UpdateIndex([&] { return index_.EvictOneBlock(protected_digest); });
  }
  files_.TrimForeignFiles(files_.foreign_bytes() - files_.format().max_file_bytes());
  return true;
}

}  // namespace caravan
