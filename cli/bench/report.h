#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/bench/load_generator.h"
#include "cli/bench/roofline.h"

namespace caravan {

struct ServerResult {
  std::string address;
  std::vector<BenchmarkRun> runs;
};

// The runs of one workload on every server. The first server is the baseline.
struct WorkloadResult {
  std::string name;
  int num_clients = 0;
  int num_requests = 0;
  bool measures_prefill = false;  // Whether throughput is in prompt tokens or output tokens.
  std::vector<ServerResult> servers;
  std::vector<Roofline> rooflines;  // Empty, or one per run. Reports use the highest.
};

// Each report has every run, the median of each metric over a server's valid runs, and the ratio of
// each server's median throughput to the baseline's.
std::string FormatTableReport(const std::vector<WorkloadResult>& workloads);
std::string FormatJsonReport(const std::vector<WorkloadResult>& workloads, uint64_t seed);

}  // namespace caravan
