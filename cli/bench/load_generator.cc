#include "cli/bench/load_generator.h"

#include <cstdint>

#include "absl/strings/str_format.h"
#include "base/progress_bar.h"

namespace caravan {
namespace {

// `traces[i]` is the trace of `requests[i]`.
BenchmarkRun SummarizeRun(const std::vector<BenchmarkRequest>& requests,
                          const std::vector<RequestTrace>& traces, double duration_seconds) {
  BenchmarkRun run{.metrics = ComputeBenchmarkMetrics(traces, duration_seconds)};
  for (int i = 0; i < traces.size(); ++i) {
    std::string error;
    if (!traces[i].status.ok()) {
      ++run.num_failed_requests;
      error = absl::StrFormat("request %d failed: %s", i + 1, traces[i].status.message());
    } else if (traces[i].num_output_tokens < requests[i].max_tokens) {
      ++run.num_truncated_requests;
      error = absl::StrFormat("request %d received %d of %d tokens", i + 1,
                              traces[i].num_output_tokens, requests[i].max_tokens);
    }
    if (run.first_error.empty()) run.first_error = error;
  }
  return run;
}

}  // namespace

BenchmarkRun RunClosedLoop(BenchmarkTransport& transport,
                           const std::vector<BenchmarkRequest>& requests, int num_clients,
                           const std::string& progress_label) {
  int64_t num_expected_tokens = 0;
  for (const BenchmarkRequest& request : requests) num_expected_tokens += request.max_tokens;
  ProgressBar progress_bar(progress_label, num_expected_tokens, "tokens");

  std::vector<RequestTrace> traces(requests.size());
  int64_t num_received_tokens = 0;
  const SteadyClock::time_point start_time = SteadyClock::now();
  for (int num_started_requests = 0, num_finished_requests = 0;
       num_finished_requests < requests.size();) {
    for (; num_started_requests < requests.size() &&
           num_started_requests - num_finished_requests < num_clients;
         ++num_started_requests) {
      traces[num_started_requests].start_time = SteadyClock::now();
      transport.StartRequest(requests[num_started_requests], traces[num_started_requests]);
    }
    const BenchmarkTransport::EventCounts counts = transport.WaitForEvents();
    num_finished_requests += counts.num_finished_requests;
    num_received_tokens += counts.num_received_tokens;
    progress_bar.Update(num_received_tokens);
  }
  BenchmarkRun run = SummarizeRun(requests, traces, ToSeconds(SteadyClock::now() - start_time));
  // num_received_tokens is too low if a server sends multi-token chunks and reports usage only at
  // the end.
  progress_bar.Update(static_cast<int64_t>(run.metrics.num_output_tokens));
  return run;
}

}  // namespace caravan
