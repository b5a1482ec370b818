#include "server/metrics/memory_usage.h"

#include <unistd.h>

#include <fstream>

namespace caravan {

MemoryUsage MeasureMemoryUsage(const ShardedModel& model) {
  int64_t num_mapped_pages = 0;
  int64_t num_resident_pages = 0;
  std::ifstream("/proc/self/statm") >> num_mapped_pages >> num_resident_pages;
  return {num_resident_pages * sysconf(_SC_PAGESIZE), model.GetMemoryUsage()};
}

}  // namespace caravan
