#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cli/bench/workload.h"

namespace caravan {

// Parameters for generating prompts from real text.
struct TextWorkload {
  const char* name;
  int num_clients;
  int num_requests;
  int num_prompt_words;
  int num_output_tokens;
  bool measures_prefill = false;  // Whether its throughput is in prompt tokens.
};

// clang-format off
inline constexpr std::array<TextWorkload, 3> kTextWorkloads = {{
    {.name = "stream", .num_clients = 1, .num_requests = 1,
     .num_prompt_words = 20, .num_output_tokens = 96},
    {.name = "burst", .num_clients = 16, .num_requests = 16,
     .num_prompt_words = 70, .num_output_tokens = 48},
    {.name = "prefill", .num_clients = 1, .num_requests = 1,
     .num_prompt_words = 700, .num_output_tokens = 1, .measures_prefill = true},
}};
// clang-format on

// Cuts a text into the prompts of one workload.
class TextRequestGenerator {
 public:
  // Fails if `text` is not UTF-8, is shorter than one prompt, or has too few distinct words to make
  // the prompts unique. Words are separated by ASCII whitespace.
  static absl::StatusOr<TextRequestGenerator> Create(const TextWorkload& workload,
                                                     absl::string_view text);

  // Each prompt is a few random words of the text, which prevent prefix cache hits, and then the
  // next passage. The passages wrap around, and are the same for every `seed`.
  std::vector<BenchmarkRequest> GenerateRequests(uint64_t seed) const;

 private:
  explicit TextRequestGenerator(const TextWorkload& workload) : workload_(workload) {}

  TextWorkload workload_;
  std::vector<std::string> words_;
  std::vector<std::string> distinct_words_;
};

}  // namespace caravan
