#pragma once

#include <string>
#include <vector>

#include "caravan/v1/control.pb.h"
#include "prometheus/metric_family.h"
#include "server/access/memory_budget.h"
#include "server/metrics/recorder.h"

namespace caravan {

// Returns all the metrics of a scrape. docs/monitoring.md lists them.
std::vector<prometheus::MetricFamily> BuildMetricFamilies(const std::string& model_name,
                                                          const v1::IterationStats& stats,
                                                          const MetricsRecorder& recorder,
                                                          const MemoryBudget& memory_budget);

}  // namespace caravan
