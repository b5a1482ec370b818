#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

// Counters of the emulated GPU, for tests. Not thread-safe.

namespace caravan::emulation {

// cudaDeviceReset resets every field.
struct Statistics {
  std::vector<const void*> kernels;  // Distinct, in the order of first use.
  int num_graph_captures = 0;
  int num_graph_launches = 0;
  std::map<int, int> num_gemms_by_heuristic_index;
  int num_fp8_gemms = 0;
  int num_vector_scaled_gemms = 0;
};

Statistics& GetStatistics();

// Counts the bytes that kernels load from one range of global memory, while it exists. The compiler
// instruments every load of the kernels' sources, and CopyAsync calls RecordLoad directly.
class LoadCounter {
 public:
  // False under a sanitizer, which is incompatible with the load instrumentation.
  static bool IsSupported();
  static void RecordLoad(const void* address, size_t num_bytes);

  LoadCounter(const void* start_address, size_t num_bytes);
  LoadCounter(const LoadCounter&) = delete;
  LoadCounter& operator=(const LoadCounter&) = delete;
  ~LoadCounter();

  int64_t loaded_bytes() const { return loaded_bytes_; }

 private:
  const uintptr_t start_address_;
  const size_t size_bytes_;
  int64_t loaded_bytes_ = 0;
};

}  // namespace caravan::emulation
