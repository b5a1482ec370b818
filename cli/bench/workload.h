#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/ids.h"

namespace caravan {

// A greedy request for exactly `max_tokens` tokens. Exactly one of `prompt` and `prompt_token_ids`
// is non-empty.
struct BenchmarkRequest {
  std::string prompt;
  std::vector<TokenId> prompt_token_ids;
  int max_tokens = 0;
  std::string adapter;  // Empty for the base model.

  bool operator==(const BenchmarkRequest&) const = default;
};

// Parameters for generating random prompts. Each prompt is one of `num_prefixes` shared prefixes,
// followed by a unique suffix. Lengths are in tokens.
struct SyntheticWorkload {
  struct InclusiveRange {
    int min;
    int max;
  };

  const char* name;
  int num_clients;
  int num_requests;
  int num_prefixes = 1;
  int prefix_length = 0;
  InclusiveRange suffix_length;
  InclusiveRange output_length;
};

// clang-format off
inline constexpr std::array<SyntheticWorkload, 4> kSyntheticWorkloads = {{
    {.name = "solo", .num_clients = 1, .num_requests = 2,
     .suffix_length = {128, 128}, .output_length = {128, 128}},
    {.name = "batch", .num_clients = 32, .num_requests = 64,
     .suffix_length = {64, 192}, .output_length = {64, 192}},
    {.name = "shared", .num_clients = 32, .num_requests = 64,
     .num_prefixes = 4, .prefix_length = 1024,
     .suffix_length = {32, 32}, .output_length = {64, 64}},
    {.name = "long", .num_clients = 4, .num_requests = 4,
     .suffix_length = {2048, 2048}, .output_length = {32, 32}},
}};
// clang-format on

// `seed` determines only the token ids. Lengths are the same for every seed, so that runs are
// comparable.
std::vector<BenchmarkRequest> GenerateRequests(const SyntheticWorkload& workload, int vocab_size,
                                               uint64_t seed);

}  // namespace caravan
