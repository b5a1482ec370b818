#include "server/heap_trimmer.h"

#include <malloc.h>

#include <chrono>
#include <cstdint>

#include "base/system_limits.h"

namespace caravan {
namespace {

// Larger than any allocation of a step or of a streamed token.
constexpr int kMmapThresholdBytes = 1 << 20;
constexpr int kMaxFreeBytesPerArena = 2 * kMmapThresholdBytes;

// Each arena reserves 64 MiB of address space.
constexpr int kMaxArenasWithAddressSpaceLimit = 4;

constexpr int64_t kReleasedBytesPerTrim = 8 << 20;
// malloc_trim locks each arena sequentially.
constexpr std::chrono::milliseconds kMinTrimInterval(100);

}  // namespace

void ConfigureAllocator() {
  mallopt(M_MMAP_THRESHOLD, kMmapThresholdBytes);
  mallopt(M_TRIM_THRESHOLD, kMaxFreeBytesPerArena);
  if (GetAvailableAddressSpaceBytes()) mallopt(M_ARENA_MAX, kMaxArenasWithAddressSpaceLimit);
}

HeapTrimmer::HeapTrimmer(MemoryBudget& budget)
    : thread_([&budget](const std::stop_token& stop_token) {
        while (budget.WaitForRelease(kReleasedBytesPerTrim, stop_token)) {
          malloc_trim(/*pad=*/0);
          std::this_thread::sleep_for(kMinTrimInterval);
        }
      }) {}

}  // namespace caravan
