#pragma once

// A generation request as the client sent it, independent of the protocol. Each API translates its
// message to this, and ValidateRequest checks it and applies the defaults.
//
// proto/caravan/v1/inference.proto documents the fields. They have the same names here, because
// validation errors name them.

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "scheduler/constraints/constraint.h"
#include "server/chat/chat_request.h"

namespace caravan {

struct GenerationRequest {
  struct Sampling {
    std::optional<float> temperature;
    std::optional<int> top_k;
    std::optional<float> top_p;
    std::optional<float> min_p;
    std::optional<uint64_t> seed;
    std::optional<float> repetition_penalty;
    float presence_penalty = 0;
    float frequency_penalty = 0;
    std::vector<std::pair<TokenId, float>> logit_bias;
  };

  struct Retention {
    struct Range {
      int token_start = 0;
      std::optional<int> token_end;
      std::optional<int> priority;
      std::optional<int64_t> duration_ms;
    };

    std::vector<Range> ranges;
    std::optional<int> decode_priority;
    std::optional<int64_t> decode_duration_ms;
  };

  std::string prompt;
  std::vector<TokenId> prompt_token_ids;
  std::optional<bool> add_special_tokens;
  std::optional<int> max_tokens;
  int min_tokens = 0;
  bool ignore_eos = false;
  std::optional<int> n;
  std::vector<std::string> stop;
  std::vector<TokenId> stop_token_ids;
  std::vector<std::string> bad_words;
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  std::string cache_salt;
  std::optional<float> priority;
  Sampling sampling;
  Retention retention;
  ChatRequest chat;
  std::optional<Constraint> constraint;
  std::string adapter;
  std::optional<int64_t> adapter_id;  // Selects the adapter instead of its name.
  std::string kv_peer;
};

}  // namespace caravan
