#include "scheduler/request_memory.h"

#include <algorithm>
#include <string>
#include <vector>

#include "scheduler/constraints/grammar_source.h"
#include "scheduler/logits_state.h"
#include "scheduler/request.h"
#include "scheduler/tenant_queues.h"

namespace caravan {
namespace {

// malloc's header and alignment.
constexpr int64_t kAllocationOverheadBytes = 24;

// For a request's entries in the scheduler's containers and the task queue, and for its tenant's.
constexpr int64_t kContainerBytes = 512 + sizeof(Tenant);

template <typename Container>
int64_t CountBufferBytes(const Container& container) {
  return container.capacity() * sizeof(typename Container::value_type) + kAllocationOverheadBytes;
}

int64_t CountStringListBytes(const std::vector<std::string>& strings) {
  int64_t num_bytes = CountBufferBytes(strings);
  for (const std::string& text : strings) num_bytes += CountBufferBytes(text);
  return num_bytes;
}

int64_t CountGrammarSourceBytes(const GrammarSource& source) {
  return sizeof(GrammarSource) + CountBufferBytes(source.field) + CountBufferBytes(source.ebnf) +
         CountBufferBytes(source.digest) + CountBufferBytes(source.marker_tokens) +
         CountBufferBytes(source.eos_tokens);
}

int64_t CountParamsBytes(const RequestParams& params) {
  return CountBufferBytes(params.prompt) + CountStringListBytes(params.stop_strings) +
         CountBufferBytes(params.stop_tokens) + CountStringListBytes(params.bad_words) +
         CountBufferBytes(params.cache_salt) + CountBufferBytes(params.retention) +
         CountBufferBytes(params.sampling.logit_bias) + CountBufferBytes(params.tenant) +
         CountBufferBytes(params.request_id) + CountBufferBytes(params.kv_peer) +
         (params.grammar_source == nullptr ? 0 : CountGrammarSourceBytes(*params.grammar_source)) +
         (params.logits_state == nullptr ? 0 : params.logits_state->CountHeapBytes());
}

}  // namespace

int64_t CountInitialRequestBytes(const RequestParams& params) {
  // Appending the RoPE suffix may double the salt's capacity.
  const int64_t salt_bytes =
      2 * (params.tenant.size() + params.cache_salt.size() +
           (params.adapter ? params.adapter->name.size() + params.adapter->digest.size() : 0));
  const int64_t token_capacity =
      std::ssize(params.prompt) + std::min(params.max_tokens, Sequence::kMinOutputCapacity);
  // A queue's nodes are at least half full.
  const int64_t sequence_bytes = sizeof(Sequence) + 2 * sizeof(void*) +
                                 token_capacity * sizeof(TokenId) + kAllocationOverheadBytes +
                                 LogitsProcessor::EstimateInitialHeapBytes(params);
  return sizeof(Request) + kContainerBytes + CountParamsBytes(params) + salt_bytes +
         params.num_sequences * sequence_bytes;
}

int64_t CountBytesPerOutputToken(const RequestParams& params) {
  return 2 * sizeof(TokenId) + LogitsProcessor::EstimateHeapBytesPerOutputToken(params);
}

}  // namespace caravan
