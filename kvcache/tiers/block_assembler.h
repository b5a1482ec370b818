#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kvcache/tiers/block_load.h"

namespace caravan {

// Joins the chunks of a peer's ReadKvBlocks stream, verifies each block and writes it to a load.
// Every error except the load's own is DATA_LOSS, and ends the stream.
class BlockAssembler {
 public:
  // `load` must outlive the assembler.
  BlockAssembler(BlockLoad& load, int64_t block_bytes) : load_(load), block_bytes_(block_bytes) {
    block_.reserve(block_bytes);
  }

  // `checksum` applies only if `data` completes a block.
  absl::Status AppendChunk(absl::string_view data, uint64_t checksum);

  // Call at the end of the stream.
  absl::Status CheckComplete() const;

 private:
  BlockLoad& load_;
  const int64_t block_bytes_;
  int block_index_ = 0;
  std::string block_;
};

}  // namespace caravan
