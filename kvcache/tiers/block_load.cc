#include "kvcache/tiers/block_load.h"

#include <utility>

#include "base/status.h"

namespace caravan {

BlockLoad::BlockLoad(std::shared_ptr<BlockDirectory> directory, std::string tenant,
                     std::vector<BlockDigest> digests, std::vector<BlockId> destinations)
    : directory_(std::move(directory)),
      tenant_(std::move(tenant)),
      digests_(std::move(digests)),
      destinations_(std::move(destinations)),
      is_written_(digests_.size()) {}

absl::Status BlockLoad::WriteBlock(int index, absl::string_view bytes) {
  const BlockMemory& memory = directory_->memory();
  if (index >= num_blocks() || bytes.size() != memory.block_bytes) {
    return absl::DataLossError(
        absl::StrFormat("block %d has %d bytes, but the load expects %d blocks of %d bytes", index,
                        bytes.size(), num_blocks(), memory.block_bytes));
  }
  const std::shared_lock write_lock(write_mutex_);
  if (stop_source_.stop_requested()) return absl::CancelledError("the load was cancelled");
  RETURN_IF_ERROR(memory.write_block(destinations_[index], bytes.data()));

  const std::scoped_lock progress_lock(progress_mutex_);
  is_written_[index] = true;
  int& num_loaded_blocks = progress_.num_loaded_blocks;
  while (num_loaded_blocks < num_blocks() && is_written_[num_loaded_blocks]) ++num_loaded_blocks;
  return absl::OkStatus();
}

void BlockLoad::Finish(absl::Status status) {
  {
    const std::scoped_lock lock(progress_mutex_);
    progress_.final_status = std::move(status);
  }
  directory_->WakeEngine();
}

BlockLoad::Progress BlockLoad::GetProgress() const {
  const std::scoped_lock lock(progress_mutex_);
  return progress_;
}

void BlockLoad::Cancel() {
  stop_source_.request_stop();
  const std::scoped_lock lock(write_mutex_);
}

}  // namespace caravan
