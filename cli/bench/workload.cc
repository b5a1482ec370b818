#include "cli/bench/workload.h"

#include <algorithm>

#include "base/numbers.h"

namespace caravan {
namespace {

// Lower ids are usually special tokens and single-byte tokens.
constexpr int kMinRegularTokenId = 1000;

// Produces the same sequence on every platform, unlike std::uniform_int_distribution.
class UniformIntGenerator {
 public:
  explicit UniformIntGenerator(uint64_t seed) : state_(Mix64(seed)) {}

  int SampleInRange(SyntheticWorkload::InclusiveRange range) {
    return range.min + static_cast<int>(Mix64(state_++) % (range.max - range.min + 1));
  }

 private:
  uint64_t state_;
};

}  // namespace

std::vector<BenchmarkRequest> GenerateRequests(const SyntheticWorkload& workload, int vocab_size,
                                               uint64_t seed) {
  UniformIntGenerator length_generator(0);
  UniformIntGenerator token_generator(seed);
  const SyntheticWorkload::InclusiveRange token_id_range = {
      std::min(kMinRegularTokenId, vocab_size / 2), vocab_size - 1};
  const auto append_random_tokens = [&](int num_tokens, std::vector<TokenId>& token_ids) {
    for (int i = 0; i < num_tokens; ++i) {
      token_ids.push_back(token_generator.SampleInRange(token_id_range));
    }
  };

  std::vector<std::vector<TokenId>> prefixes(workload.num_prefixes);
  for (std::vector<TokenId>& prefix : prefixes) {
    append_random_tokens(workload.prefix_length, prefix);
  }

  std::vector<BenchmarkRequest> requests(workload.num_requests);
  for (int i = 0; i < workload.num_requests; ++i) {
    requests[i].prompt_token_ids = prefixes[i % workload.num_prefixes];
    append_random_tokens(length_generator.SampleInRange(workload.suffix_length),
                         requests[i].prompt_token_ids);
    requests[i].max_tokens = length_generator.SampleInRange(workload.output_length);
  }
  return requests;
}

}  // namespace caravan
