#pragma once

#include <cstdint>

namespace caravan {

// The contents of a tier that stores this server's blocks, and its counters since start-up.
struct StorageStats {
  int num_blocks = 0;  // The capacity.
  int num_cached_blocks = 0;
  int64_t num_written_blocks = 0;
  int64_t num_write_errors = 0;
};

// Counters since start-up. A load that fails or times out keeps the blocks that have arrived.
struct LoadStats {
  int64_t num_loaded_blocks = 0;
  int64_t num_failed_loads = 0;
  int64_t num_timed_out_loads = 0;
};

struct ExternalTierStats {
  StorageStats disk;
  LoadStats disk_loads;
  LoadStats peer_loads;  // Of all peers.
};

}  // namespace caravan
