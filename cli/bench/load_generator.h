#pragma once

#include <string>
#include <vector>

#include "cli/bench/metrics.h"
#include "cli/bench/transport.h"
#include "cli/bench/workload.h"

namespace caravan {

// The result of one run of one workload on one server.
struct BenchmarkRun {
  bool is_valid() const { return num_failed_requests == 0 && num_truncated_requests == 0; }

  BenchmarkMetrics metrics;
  int num_failed_requests = 0;
  int num_truncated_requests = 0;  // Finished with OK, but with fewer than max_tokens tokens.
  std::string first_error;         // Describes the first failed or truncated request.
};

// Sends `requests` in order from `num_clients` closed-loop clients: each starts its next request as
// soon as its previous one finishes. Shows a progress bar labeled `progress_label`.
BenchmarkRun RunClosedLoop(BenchmarkTransport& transport,
                           const std::vector<BenchmarkRequest>& requests, int num_clients,
                           const std::string& progress_label);

}  // namespace caravan
