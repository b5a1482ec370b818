#include "kernels/cpu/runtime/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

namespace caravan::cpu {

Arena::~Arena() {
  for (const std::span<std::byte> mapping : mappings_) munmap(mapping.data(), mapping.size());
}

absl::StatusOr<void*> Arena::AllocateBytes(size_t num_bytes) {
  constexpr size_t kCacheLineBytes = 64;

  num_bytes = (num_bytes + kCacheLineBytes - 1) / kCacheLineBytes * kCacheLineBytes;
  if (num_bytes > free_range_.size()) {
    const size_t mapping_bytes = std::max(num_bytes, min_mapping_bytes_);
    void* const mapping_start = mmap(nullptr, mapping_bytes, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_start == MAP_FAILED) {
      return absl::ErrnoToStatus(errno,
                                 absl::StrFormat("cannot map %d bytes of memory", mapping_bytes));
    }
    madvise(mapping_start, mapping_bytes, MADV_HUGEPAGE);
    free_range_ = mappings_.emplace_back(static_cast<std::byte*>(mapping_start), mapping_bytes);
  }
  void* const memory = free_range_.data();
  free_range_ = free_range_.subspan(num_bytes);
  return memory;
}

}  // namespace caravan::cpu
