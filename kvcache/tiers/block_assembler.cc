#include "kvcache/tiers/block_assembler.h"

#include "base/status.h"

namespace caravan {

absl::Status BlockAssembler::AppendChunk(absl::string_view data, uint64_t checksum) {
  if (block_index_ == load_.num_blocks() || block_.size() + data.size() > block_bytes_) {
    return absl::DataLossError(
        absl::StrFormat("a chunk of %d bytes extends beyond block %d of %d, which has %d bytes",
                        data.size(), block_index_, load_.num_blocks(), block_bytes_));
  }
  block_.append(data.data(), data.size());
  if (block_.size() < block_bytes_) return absl::OkStatus();
  if (ComputeBlockChecksum(load_.digests()[block_index_], block_) != checksum) {
    return absl::DataLossError(absl::StrFormat("block %d has a wrong checksum", block_index_));
  }
  RETURN_IF_ERROR(load_.WriteBlock(block_index_++, block_));
  block_.clear();
  return absl::OkStatus();
}

absl::Status BlockAssembler::CheckComplete() const {
  if (block_index_ == load_.num_blocks()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("the stream ended after %d of %d blocks", block_index_, load_.num_blocks()));
}

}  // namespace caravan
