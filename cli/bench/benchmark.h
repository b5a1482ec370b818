#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/dtype.h"
#include "server/access/client_credentials.h"

namespace caravan {

struct BenchmarkOptions {
  // HOST:PORT for Caravan's gRPC API, or an http:// or https:// URL for the OpenAI completions API.
  std::vector<std::string> addresses;
  ClientCredentials credentials;      // For gRPC only.
  std::string openai_model;           // The "model" field of OpenAI requests.
  std::string openai_api_key;         // Empty to send none.
  std::vector<std::string> adapters;  // Request i uses element i modulo the size.

  // Names from kSyntheticWorkloads and kTextWorkloads. Not used if prompts_file is set.
  std::vector<std::string> workload_names = {"batch"};
  std::optional<std::string> text_file;  // Replaces kSampleText.
  std::optional<int> vocab_size;
  std::optional<uint64_t> seed;
  // A model directory or repository id. If set, the report includes this CPU's roofline for it.
  std::optional<std::string> roofline_model;
  DType roofline_weight_dtype = DType::kBf16;

  std::optional<std::string> prompts_file;
  int default_max_tokens = 128;  // For lines of prompts_file without "max_tokens".

  std::optional<int> num_clients;
  std::optional<int> num_requests;
  int num_runs = 1;
  int request_timeout_seconds = 1800;
  bool json = false;
};

// Runs each workload `num_runs` times on each server, and prints a report on standard output. Fails
// after printing the report if a server has no valid run of some workload.
absl::Status RunBenchmark(const BenchmarkOptions& options);

}  // namespace caravan
