#pragma once

// The validated parameters of a request, with defaults filled in.
// proto/caravan/v1/inference.proto documents the fields.

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "kernels/batch.h"
#include "kvcache/kv_cache.h"
#include "scheduler/constraints/constraint.h"

namespace caravan {

class LogitsState;
struct ChatOutputOptions;
struct GrammarSource;

inline constexpr int kMaxSequencesPerRequest = 128;

// Increases in arrival order.
using RequestId = int64_t;

struct SamplingParams {
  bool HasPenalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }

  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<TokenId, float>> logit_bias;
};

struct RequestParams {
  // True if the output processor can end a sequence after the scheduler has sampled further tokens.
  bool CanStopOnText() const { return !stop_strings.empty() || stop_after_tool_call; }

  AdapterSlot adapter_slot() const { return adapter == nullptr ? kNoAdapter : adapter->slot; }

  std::vector<TokenId> prompt;  // Not empty.
  int max_tokens = 1;           // prompt.size() + max_tokens fits the context and the KV pool.
  int min_tokens = 0;
  int num_sequences = 1;                  // The API's `n`.
  std::vector<std::string> stop_strings;  // Matched by the output processor.
  std::vector<TokenId> stop_tokens;       // Includes the model's EOS tokens, unless `ignore_eos`.
  std::vector<std::string> bad_words;     // Each is valid UTF-8, and not empty.
  int num_logprobs = kNoLogprobs;         // Top log-probabilities per token.
  int num_prompt_logprobs = kNoLogprobs;
  float priority = 0.5;
  std::string cache_salt;
  std::string kv_peer;  // The address of a peer that has the prompt's blocks. May be empty.
  std::shared_ptr<const AdapterIdentity> adapter;  // Null for the base model.
  std::shared_ptr<const void> adapter_lease;       // Keeps `adapter` loaded.
  std::vector<RetentionRange> retention;
  SamplingParams sampling;
  std::string tenant;      // Tenants are scheduled fairly and share no cached block. May be empty.
  std::string request_id;  // Identifies the request to its client and in the log.
  // LogitsState::Create of the other fields. If it is null, no logit is adjusted.
  std::shared_ptr<const LogitsState> logits_state;
  // For the output processor. If `chat_output` is null, no reasoning or tool call is parsed.
  std::shared_ptr<const ChatOutputOptions> chat_output;
  bool stop_after_tool_call = false;
  // From TranslateConstraint. Null if the output is unconstrained.
  std::shared_ptr<const GrammarSource> grammar_source;
  // Charges the compiled grammar and the matchers to the tenant. If it is null, none is charged.
  ChargeFactory create_memory_charge;
};

}  // namespace caravan
