#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "tests/support/cuda_emulation/emulation.h"

namespace caravan::emulation {

GuardedMemory::GuardedMemory(size_t num_bytes, size_t alignment) : size_bytes_(num_bytes) {
  const size_t page_bytes = getpagesize();
  const size_t usable_bytes = (num_bytes + page_bytes - 1) / page_bytes * page_bytes;
  mapped_bytes_ = usable_bytes + 2 * page_bytes;
  void* const mapping = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mapping_ = static_cast<std::byte*>(mapping);
  if (mapping == MAP_FAILED ||
      mprotect(mapping_ + page_bytes, usable_bytes, PROT_READ | PROT_WRITE) != 0) {
    throw std::bad_alloc();
  }
  madvise(mapping_ + page_bytes, usable_bytes, MADV_HUGEPAGE);
  PoisonMemory(mapping_ + page_bytes, usable_bytes);
  data_ = mapping_ + page_bytes + (usable_bytes - num_bytes) / alignment * alignment;
}

GuardedMemory::~GuardedMemory() { munmap(mapping_, mapped_bytes_); }

bool GuardedMemory::Contains(const void* start_address, size_t num_bytes) const {
  const auto* const range_begin = static_cast<const std::byte*>(start_address);
  return range_begin >= data_ && range_begin + num_bytes <= data_ + size_bytes_;
}

// A value with all bits set is NaN in every float format.
void PoisonMemory(void* memory, size_t num_bytes) { std::memset(memory, 0xff, num_bytes); }

}  // namespace caravan::emulation
