#pragma once

// By default glibc keeps freed memory in the arena of the thread that allocated it, so resident
// memory can reach a multiple of MemoryBudget's limit.

#include <thread>

#include "server/access/memory_budget.h"

namespace caravan {

// Makes malloc unmap large blocks when they are freed, and limits the number of arenas if the
// address space is limited. Call it before loading the model, which starts threads.
void ConfigureAllocator();

// A thread that returns free heap pages to the kernel after tenants have released memory.
class HeapTrimmer {
 public:
  // `budget` must outlive the trimmer.
  explicit HeapTrimmer(MemoryBudget& budget);

 private:
  std::jthread thread_;
};

}  // namespace caravan
