#pragma once

#include <sys/resource.h>

namespace caravan {

// Each connection uses a file descriptor, and the usual soft limit is 1,024.
inline void RaiseFileDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace caravan
