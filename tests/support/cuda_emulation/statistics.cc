#include "tests/support/cuda_emulation/statistics.h"

namespace caravan::emulation {
namespace {

LoadCounter* active_counter = nullptr;

}  // namespace

Statistics& GetStatistics() {
  static Statistics statistics;
  return statistics;
}

bool LoadCounter::IsSupported() { return CARAVAN_COUNTS_LOADS; }

void LoadCounter::RecordLoad(const void* address, size_t num_bytes) {
  if (active_counter != nullptr &&
      reinterpret_cast<uintptr_t>(address) - active_counter->start_address_ <
          active_counter->size_bytes_) {
    active_counter->loaded_bytes_ += num_bytes;
  }
}

LoadCounter::LoadCounter(const void* start_address, size_t num_bytes)
    : start_address_(reinterpret_cast<uintptr_t>(start_address)), size_bytes_(num_bytes) {
  active_counter = this;
}

LoadCounter::~LoadCounter() { active_counter = nullptr; }

}  // namespace caravan::emulation

#if CARAVAN_COUNTS_LOADS
// With -fsanitize=kernel-address, GCC calls these before each load, and links no runtime.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
using caravan::emulation::LoadCounter;
void __asan_load1_noabort(const void* address) { LoadCounter::RecordLoad(address, 1); }
void __asan_load2_noabort(const void* address) { LoadCounter::RecordLoad(address, 2); }
void __asan_load4_noabort(const void* address) { LoadCounter::RecordLoad(address, 4); }
void __asan_load8_noabort(const void* address) { LoadCounter::RecordLoad(address, 8); }
void __asan_load16_noabort(const void* address) { LoadCounter::RecordLoad(address, 16); }
void __asan_loadN_noabort(const void* address, size_t num_bytes) {
  LoadCounter::RecordLoad(address, num_bytes);
}
void __asan_handle_no_return() {}
}
// NOLINTEND(bugprone-reserved-identifier)
#endif
