#include "kvcache/tiers/block_directory.h"

namespace caravan {

int64_t BlockDirectory::ApplyChanges(std::vector<BlockChange> changes) {
  std::unique_lock lock(mutex_);
  const int64_t epoch = ++last_epoch_;
  for (auto& [identity, block] : changes) {
    const BlockDigest digest = identity->digest;
    // Only this thread inserts and erases, so `entry` stays valid during the wait.
    Entry& entry = entries_[digest];
    entry.epoch = epoch;  // Excludes new readers.
    read_ended_.wait(lock, [&] { return entry.num_readers == 0; });
    if (block == kNoBlock) {
      entries_.erase(digest);
    } else {
      entry = {std::move(identity), block, epoch};
      unpublished_blocks_.emplace_back(epoch, digest);
    }
  }
  return epoch;
}

std::vector<BlockDigest> BlockDirectory::PublishEpoch(int64_t epoch) {
  const std::scoped_lock lock(mutex_);
  published_epoch_ = epoch;
  std::vector<BlockDigest> digests;
  while (!unpublished_blocks_.empty() && unpublished_blocks_.front().first <= epoch) {
    digests.push_back(unpublished_blocks_.front().second);
    unpublished_blocks_.pop_front();
  }
  return digests;
}

std::shared_ptr<const BlockIdentity> BlockDirectory::FindBlock(const BlockDigest& digest) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(digest);
  if (entry == entries_.end() || entry->second.epoch > published_epoch_) return nullptr;
  return entry->second.identity;
}

absl::Status BlockDirectory::ReadBlock(const BlockDigest& digest, char* bytes) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.find(digest);
  if (entry == entries_.end() || entry->second.epoch > published_epoch_) {
    return absl::NotFoundError("the block is not in memory");
  }
  ++entry->second.num_readers;
  const BlockId block = entry->second.block;
  lock.unlock();

  absl::Status status = memory_.read_block(block, bytes);

  lock.lock();
  --entries_.at(digest).num_readers;
  read_ended_.notify_one();
  return status;
}

void BlockDirectory::SetWakeCallback(std::function<void()> callback) {
  const std::scoped_lock lock(wake_mutex_);
  wake_callback_ = std::move(callback);
}

void BlockDirectory::WakeEngine() {
  const std::scoped_lock lock(wake_mutex_);
  if (wake_callback_) wake_callback_();
}

}  // namespace caravan
