#include "cli/bench/report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace caravan {
namespace {

using OrderedJson = nlohmann::ordered_json;
using TableRow = std::vector<std::string>;

struct MetricDescriptor {
  double BenchmarkMetrics::* member;
  const char* json_key;
  const char* column_header = nullptr;  // Null if it has no fixed column in the table.
  int precision = 0;                    // Digits after the decimal point, in the table.
};

constexpr std::array<MetricDescriptor, 10> kMetricDescriptors = {{
    {&BenchmarkMetrics::output_tokens_per_second, "output_tokens_per_second"},
    {&BenchmarkMetrics::prompt_tokens_per_second, "prompt_tokens_per_second"},
    {&BenchmarkMetrics::ttft_p50_ms, "first_token_p50_ms", "first p50"},
    {&BenchmarkMetrics::ttft_p99_ms, "first_token_p99_ms", "p99"},
    {&BenchmarkMetrics::itl_p50_ms, "between_tokens_p50_ms", "between p50", 1},
    {&BenchmarkMetrics::itl_p99_ms, "between_tokens_p99_ms", "p99", 1},
    {&BenchmarkMetrics::num_prompt_tokens, "prompt_tokens"},
    {&BenchmarkMetrics::num_cached_tokens, "cached_tokens", "cached"},
    {&BenchmarkMetrics::num_output_tokens, "output_tokens"},
    {&BenchmarkMetrics::duration_seconds, "seconds"},
}};

BenchmarkMetrics ComputeMedianMetrics(const ServerResult& server) {
  BenchmarkMetrics medians{};
  for (const MetricDescriptor& metric : kMetricDescriptors) {
    std::vector<double> values;
    for (const BenchmarkRun& run : server.runs) {
      const double value = run.metrics.*metric.member;
      if (run.is_valid() && !std::isnan(value)) values.push_back(value);
    }
    medians.*metric.member = ComputePercentile(std::move(values), 50);
  }
  return medians;
}

// `rates` is a BenchmarkMetrics or a Roofline.
double GetThroughput(const WorkloadResult& workload, const auto& rates) {
  return workload.measures_prefill ? rates.prompt_tokens_per_second
                                   : rates.output_tokens_per_second;
}

const char* GetThroughputUnit(const WorkloadResult& workload) {
  return workload.measures_prefill ? "prompt tokens/s" : "tokens/s";
}

double ComputeBaselineRatio(const WorkloadResult& workload, const ServerResult& server) {
  return GetThroughput(workload, ComputeMedianMetrics(server)) /
         GetThroughput(workload, ComputeMedianMetrics(workload.servers[0]));
}

// Every field is NaN if no roofline was measured.
Roofline GetHighestRoofline(const WorkloadResult& workload) {
  if (workload.rooflines.empty()) return {{NAN, NAN, NAN}, NAN, NAN, NAN};
  return std::ranges::max(workload.rooflines, {}, &Roofline::output_tokens_per_second);
}

double ComputeRooflineFraction(const WorkloadResult& workload, const ServerResult& server) {
  return GetThroughput(workload, ComputeMedianMetrics(server)) /
         GetThroughput(workload, GetHighestRoofline(workload));
}

std::string FormatCell(double value, int precision) {
  return std::isnan(value) ? "-" : absl::StrFormat("%.*f", precision, value);
}

TableRow BuildHeaderRow(const WorkloadResult& workload) {
  TableRow row = {"server", "run", GetThroughputUnit(workload)};
  for (const MetricDescriptor& metric : kMetricDescriptors) {
    if (metric.column_header != nullptr) row.emplace_back(metric.column_header);
  }
  if (workload.servers.size() > 1) row.emplace_back("ratio");
  if (!workload.rooflines.empty()) row.emplace_back("of roofline");
  return row;
}

TableRow BuildMetricsRow(const WorkloadResult& workload, const std::string& address,
                         const std::string& run_label, const BenchmarkMetrics& metrics) {
  TableRow row = {address, run_label, FormatCell(GetThroughput(workload, metrics), 1)};
  for (const MetricDescriptor& metric : kMetricDescriptors) {
    if (metric.column_header == nullptr) continue;
    row.push_back(FormatCell(metrics.*metric.member, metric.precision));
  }
  return row;
}

// Appends one row per run, and a median row if there are several runs. The last row has the ratios.
void AppendServerRows(const WorkloadResult& workload, const ServerResult& server,
                      std::vector<TableRow>& rows) {
  for (int i = 0; i < server.runs.size(); ++i) {
    const BenchmarkRun& run = server.runs[i];
    const std::string run_label = absl::StrCat(i + 1, run.is_valid() ? "" : " invalid");
    rows.push_back(BuildMetricsRow(workload, server.address, run_label, run.metrics));
  }
  if (server.runs.size() > 1) {
    rows.push_back(
        BuildMetricsRow(workload, server.address, "median", ComputeMedianMetrics(server)));
  }
  if (workload.servers.size() > 1) {
    rows.back().push_back(FormatCell(ComputeBaselineRatio(workload, server), 2));
  }
  if (!workload.rooflines.empty()) {
    rows.back().push_back(FormatCell(ComputeRooflineFraction(workload, server), 2));
  }
}

// Left-aligns the first column and right-aligns the others. No row may have more cells than the
// first.
std::string FormatAlignedRows(const std::vector<TableRow>& rows) {
  std::vector<int> widths(rows[0].size());
  for (const TableRow& row : rows) {
    for (int i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  std::string text;
  for (const TableRow& row : rows) {
    absl::StrAppendFormat(&text, "%-*s", widths[0], row[0]);
    for (int i = 1; i < row.size(); ++i) absl::StrAppendFormat(&text, "  %*s", widths[i], row[i]);
    text += '\n';
  }
  return text;
}

std::string FormatFootnotes(const WorkloadResult& workload) {
  std::string text;
  if (!workload.rooflines.empty()) {
    const Roofline roofline = GetHighestRoofline(workload);
    text = absl::StrFormat("The roofline is %.1f %s, from %.1f GB/s and %.0f GFLOP/s.\n",
                           GetThroughput(workload, roofline), GetThroughputUnit(workload),
                           roofline.peak_rates.bytes_per_second / 1e9,
                           roofline.gemm_operations_per_second / 1e9);
  }
  for (const ServerResult& server : workload.servers) {
    for (int i = 0; i < server.runs.size(); ++i) {
      const BenchmarkRun& run = server.runs[i];
      if (run.is_valid()) continue;
      absl::StrAppendFormat(&text, "Run %d on %s is invalid, with %d failed and %d truncated: %s\n",
                            i + 1, server.address, run.num_failed_requests,
                            run.num_truncated_requests, run.first_error);
    }
  }
  return text;
}

std::string FormatWorkloadTable(const WorkloadResult& workload) {
  std::vector<TableRow> rows = {BuildHeaderRow(workload)};
  for (const ServerResult& server : workload.servers) AppendServerRows(workload, server, rows);
  return absl::StrFormat("%s: %d requests, %d concurrent\n%s%s\n", workload.name,
                         workload.num_requests, workload.num_clients, FormatAlignedRows(rows),
                         FormatFootnotes(workload));
}

// NaN is serialized as null.
OrderedJson ToJson(const BenchmarkMetrics& metrics) {
  OrderedJson json;
  for (const MetricDescriptor& metric : kMetricDescriptors) {
    json[metric.json_key] = metrics.*metric.member;
  }
  return json;
}

OrderedJson ToJson(const BenchmarkRun& run) {
  OrderedJson json = ToJson(run.metrics);
  json["valid"] = run.is_valid();
  json["failed_requests"] = run.num_failed_requests;
  json["short_requests"] = run.num_truncated_requests;
  if (!run.is_valid()) json["first_problem"] = run.first_error;
  return json;
}

OrderedJson ToJson(const WorkloadResult& workload) {
  OrderedJson servers;
  for (const ServerResult& server : workload.servers) {
    OrderedJson runs;
    for (const BenchmarkRun& run : server.runs) runs.push_back(ToJson(run));
    servers.push_back({{"address", server.address},
                       {"median", ToJson(ComputeMedianMetrics(server))},
                       {"ratio_to_first", ComputeBaselineRatio(workload, server)},
                       {"share_of_limit", ComputeRooflineFraction(workload, server)},
                       {"runs", runs}});
  }
  const Roofline roofline = GetHighestRoofline(workload);
  return {{"workload", workload.name},
          {"clients", workload.num_clients},
          {"requests", workload.num_requests},
          {"limit",
           {{"output_tokens_per_second", roofline.output_tokens_per_second},
            {"prompt_tokens_per_second", roofline.prompt_tokens_per_second},
            {"bytes_per_second", roofline.peak_rates.bytes_per_second},
            {"operations_per_second", roofline.peak_rates.operations_per_second},
            {"gemm_operations_per_second", roofline.gemm_operations_per_second}}},
          {"servers", servers}};
}

}  // namespace

std::string FormatTableReport(const std::vector<WorkloadResult>& workloads) {
  std::string text;
  for (const WorkloadResult& workload : workloads) text += FormatWorkloadTable(workload);
  return text +
         "tokens/s: output tokens over the whole run. first, between: milliseconds to the first\n"
         "token and between tokens. cached: prompt tokens that the server did not compute.\n";
}

std::string FormatJsonReport(const std::vector<WorkloadResult>& workloads, uint64_t seed) {
  OrderedJson json = {{"seed", seed}};
  for (const WorkloadResult& workload : workloads) json["workloads"].push_back(ToJson(workload));
  // A server's error message may contain invalid UTF-8.
  return json.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + '\n';
}

}  // namespace caravan
