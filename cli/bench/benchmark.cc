#include "cli/bench/benchmark.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <random>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/logging.h"
#include "base/numbers.h"
#include "base/status.h"
#include "base/utf8.h"
#include "cli/bench/load_generator.h"
#include "cli/bench/prompts_file.h"
#include "cli/bench/report.h"
#include "cli/bench/roofline.h"
#include "cli/bench/sample_text.h"
#include "cli/bench/text_workload.h"
#include "cli/bench/transport.h"
#include "cli/bench/workload.h"
#include "cli/support/file_descriptor_limit.h"
#include "cli/support/output.h"
#include "model/hub/hub.h"

namespace caravan {
namespace {

// Llama 2's vocabulary size, the smallest among commonly benchmarked models.
constexpr int kDefaultVocabSize = 32000;

using TransportList = std::vector<std::unique_ptr<BenchmarkTransport>>;

// A named workload or a prompts file, with the options applied.
struct ResolvedWorkload {
  std::string name;
  int num_clients;
  std::function<std::vector<BenchmarkRequest>(int vocab_size, uint64_t seed)> create_requests;
  bool measures_prefill = false;
};

absl::StatusOr<ResolvedWorkload> ResolveFileWorkload(const std::string& path,
                                                     const BenchmarkOptions& options) {
  ASSIGN_OR_RETURN(std::vector<BenchmarkRequest> requests,
                   ReadPromptsFile(path, options.default_max_tokens));
  if (options.num_requests > std::ssize(requests)) {
    return InvalidArgument("--requests is %d, but %s has only %d prompts", *options.num_requests,
                           path, requests.size());
  }
  if (options.num_requests) requests.resize(*options.num_requests);
  return ResolvedWorkload{path, options.num_clients.value_or(1),
                          [requests = std::move(requests)](int, uint64_t) { return requests; }};
}

std::string JoinWorkloadNames(const auto& workloads) {
  return absl::StrJoin(workloads, ", ",
                       [](std::string* text, const auto& workload) { *text += workload.name; });
}

absl::StatusOr<ResolvedWorkload> ResolveTextWorkload(TextWorkload workload, absl::string_view text,
                                                     const BenchmarkOptions& options) {
  workload.num_requests = options.num_requests.value_or(workload.num_requests);
  absl::StatusOr<TextRequestGenerator> generator = TextRequestGenerator::Create(workload, text);
  if (!generator.ok()) return WithContext(options.text_file.value_or("--text"), generator.status());
  return ResolvedWorkload{workload.name, options.num_clients.value_or(workload.num_clients),
                          [generator = *std::move(generator)](int, uint64_t seed) {
                            return generator.GenerateRequests(seed);
                          },
                          workload.measures_prefill};
}

absl::StatusOr<ResolvedWorkload> ResolveSyntheticWorkload(const std::string& name,
                                                          const BenchmarkOptions& options) {
  const auto* match = std::ranges::find(kSyntheticWorkloads, name, &SyntheticWorkload::name);
  if (match == kSyntheticWorkloads.end()) {
    return InvalidArgument("unknown workload \"%s\"; choose from %s, %s", name,
                           JoinWorkloadNames(kSyntheticWorkloads),
                           JoinWorkloadNames(kTextWorkloads));
  }
  SyntheticWorkload workload = *match;
  workload.num_requests = options.num_requests.value_or(workload.num_requests);
  return ResolvedWorkload{name, options.num_clients.value_or(workload.num_clients),
                          std::bind_front(GenerateRequests, workload)};
}

absl::StatusOr<std::vector<ResolvedWorkload>> ResolveWorkloads(const BenchmarkOptions& options) {
  std::vector<ResolvedWorkload> workloads;
  if (options.prompts_file) {
    ASSIGN_OR_RETURN(workloads.emplace_back(), ResolveFileWorkload(*options.prompts_file, options));
    return workloads;
  }
  std::string text(kSampleText);
  if (options.text_file) {
    if (std::ranges::none_of(options.workload_names, [](const std::string& name) {
          return std::ranges::contains(kTextWorkloads, name, &TextWorkload::name);
        })) {
      return InvalidArgument("--text requires one of the workloads %s",
                             JoinWorkloadNames(kTextWorkloads));
    }
    ASSIGN_OR_RETURN(text, ReadFile(*options.text_file));
  }
  for (const std::string& name : options.workload_names) {
    const auto* match = std::ranges::find(kTextWorkloads, name, &TextWorkload::name);
    ASSIGN_OR_RETURN(workloads.emplace_back(), match == kTextWorkloads.end()
                                                   ? ResolveSyntheticWorkload(name, options)
                                                   : ResolveTextWorkload(*match, text, options));
  }
  return workloads;
}

absl::StatusOr<std::unique_ptr<BenchmarkTransport>> CreateTransport(
    const std::string& address, const BenchmarkOptions& options) {
  const absl::Duration request_timeout = absl::Seconds(options.request_timeout_seconds);
  if (address.starts_with("http://") || address.starts_with("https://")) {
    return CreateOpenAiTransport(address, options.openai_model, options.openai_api_key,
                                 request_timeout);
  }
  return CreateGrpcTransport(address, options.credentials, request_timeout);
}

// Every server receives the same token ids, so they must be valid in the smallest vocabulary.
int GetMinVocabSize(const TransportList& transports) {
  std::vector<int> vocab_sizes;
  for (const auto& transport : transports) {
    if (transport->vocab_size() > 0) vocab_sizes.push_back(*transport->vocab_size());
  }
  return vocab_sizes.empty() ? kDefaultVocabSize : std::ranges::min(vocab_sizes);
}

// The mean number of prompt tokens per request in the latest run, from the first server whose run
// is valid and reports them. Returns 0 if there is none.
double GetMeanPromptLength(const WorkloadResult& result) {
  for (const ServerResult& server : result.servers) {
    const BenchmarkRun& run = server.runs.back();
    if (run.is_valid() && run.metrics.num_prompt_tokens > 0) {
      return run.metrics.num_prompt_tokens / result.num_requests;
    }
  }
  return 0;
}

// Interleaves the servers within each run, so that drift in machine speed affects them equally.
absl::StatusOr<WorkloadResult> RunWorkload(const ResolvedWorkload& workload,
                                           const TransportList& transports,
                                           const BenchmarkOptions& options,
                                           const std::optional<RooflineModel>& roofline_model,
                                           uint64_t seed) {
  const int vocab_size = options.vocab_size.value_or(GetMinVocabSize(transports));
  WorkloadResult result{.name = workload.name, .measures_prefill = workload.measures_prefill};
  for (const std::string& address : options.addresses) result.servers.push_back({address});
  for (int run_index = 0; run_index < options.num_runs; ++run_index) {
    std::vector<BenchmarkRequest> requests =
        workload.create_requests(vocab_size, Mix64(seed) + run_index);
    for (size_t i = 0; !options.adapters.empty() && i < requests.size(); ++i) {
      requests[i].adapter = options.adapters[i % options.adapters.size()];
    }
    result.num_requests = std::ssize(requests);
    result.num_clients = std::min(workload.num_clients, result.num_requests);
    cpu::PeakRates peak_rates;
    if (roofline_model) {
      ASSIGN_OR_RETURN(peak_rates, cpu::MeasurePeakRates());
    }
    for (int i = 0; i < transports.size(); ++i) {
      ServerResult& server = result.servers[i];
      const std::string progress_label = absl::StrFormat(
          "%s %d/%d %s", workload.name, run_index + 1, options.num_runs, server.address);
      server.runs.push_back(
          RunClosedLoop(*transports[i], requests, workload.num_clients, progress_label));
    }
    // Only the servers can tokenize a text prompt.
    const double prompt_length = GetMeanPromptLength(result);
    if (roofline_model && (requests[0].prompt.empty() || prompt_length > 0)) {
      result.rooflines.push_back(ComputeRoofline(*roofline_model, peak_rates, requests,
                                                 result.num_clients, prompt_length));
    }
  }
  return result;
}

absl::Status CheckEachServerHasValidRun(const WorkloadResult& result) {
  for (const ServerResult& server : result.servers) {
    if (std::ranges::any_of(server.runs, &BenchmarkRun::is_valid)) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has no valid run of %s: %s", server.address, result.name, server.runs[0].first_error));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBenchmark(const BenchmarkOptions& options) {
  RETURN_IF_ERROR(CheckUtf8("--model", options.openai_model));
  ASSIGN_OR_RETURN(const std::vector<ResolvedWorkload> workloads, ResolveWorkloads(options));
  std::optional<RooflineModel> roofline_model;
  if (options.roofline_model) {
    ASSIGN_OR_RETURN(const std::filesystem::path model_directory,
                     ResolveModel(*options.roofline_model));
    ASSIGN_OR_RETURN(ModelConfig config, LoadModelConfig(model_directory));
    roofline_model = RooflineModel{std::move(config), options.roofline_weight_dtype};
  }
  RaiseFileDescriptorLimit();
  TransportList transports;
  for (const std::string& address : options.addresses) {
    ASSIGN_OR_RETURN(transports.emplace_back(), CreateTransport(address, options));
  }

  // Each run of each workload derives its own seed, so it starts with a cold prefix cache.
  const uint64_t seed = options.seed.value_or(std::random_device()());
  std::vector<WorkloadResult> results;
  absl::Status status;
  for (int i = 0; i < workloads.size(); ++i) {
    ASSIGN_OR_RETURN(results.emplace_back(), RunWorkload(workloads[i], transports, options,
                                                         roofline_model, Mix64(seed) + i));
    status.Update(CheckEachServerHasValidRun(results.back()));
  }
  FlushLog();  // The progress lines precede the report if both go to one file.
  RETURN_IF_ERROR(
      PrintText(options.json ? FormatJsonReport(results, seed) : FormatTableReport(results)));
  return status;
}

}  // namespace caravan
