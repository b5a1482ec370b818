#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/bench/request_trace.h"
#include "cli/bench/workload.h"
#include "server/access/client_credentials.h"

namespace caravan {

// Multiplexes streaming requests to one server on the caller's thread, so that the load generator
// takes little CPU time from a server on the same machine.
class BenchmarkTransport {
 public:
  // Counts since the previous call to WaitForEvents.
  struct EventCounts {
    int num_received_tokens = 0;
    int num_finished_requests = 0;
  };

  virtual ~BenchmarkTransport() = default;

  // Unset if the protocol does not report it.
  virtual std::optional<int> vocab_size() const = 0;

  // Sends `request`. WaitForEvents updates `trace`, which must live until the request finishes.
  virtual void StartRequest(const BenchmarkRequest& request, RequestTrace& trace) = 0;

  // Waits for I/O events and processes them. Requires at least one request in flight.
  virtual EventCounts WaitForEvents() = 0;
};

// Uses Caravan's GenerateStream RPC. Fails if GetModelInfo does.
absl::StatusOr<std::unique_ptr<BenchmarkTransport>> CreateGrpcTransport(
    const std::string& address, const ClientCredentials& credentials,
    absl::Duration request_timeout);

// Uses the OpenAI completions API. The path of `url` is empty, /v1 or /v1/completions. An empty
// `model` or `api_key` is omitted from requests.
std::unique_ptr<BenchmarkTransport> CreateOpenAiTransport(const std::string& url,
                                                          const std::string& model,
                                                          const std::string& api_key,
                                                          absl::Duration request_timeout);

}  // namespace caravan
