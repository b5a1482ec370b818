#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status.h"

namespace caravan::cpu {

// A bump allocator of zeroed, cache-line-aligned memory on huge pages. The destructor frees all
// allocations. A page is committed on first access.
class Arena {
 public:
  // The default is large, because each mapping wastes up to one huge page.
  explicit Arena(size_t min_mapping_bytes = size_t{1} << 30)
      : min_mapping_bytes_(min_mapping_bytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <typename T>
  absl::StatusOr<T*> Allocate(size_t num_elements) {
    ASSIGN_OR_RETURN(void* const memory, AllocateBytes(num_elements * sizeof(T)));
    return static_cast<T*>(memory);
  }

 private:
  absl::StatusOr<void*> AllocateBytes(size_t num_bytes);

  const size_t min_mapping_bytes_;
  std::vector<std::span<std::byte>> mappings_;
  std::span<std::byte> free_range_;  // The unallocated end of the last mapping.
};

}  // namespace caravan::cpu
