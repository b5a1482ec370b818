#pragma once

// Utilities for translating Protobuf requests to a GenerationRequest.

#include <optional>

#include "server/engine/generation_request.h"

// Converts the proto3 `optional` field of `message` to a std::optional.
#define GET_OPTIONAL_FIELD(message, field) \
  ((message).has_##field() ? std::optional((message).field()) : std::nullopt)

namespace caravan {

// Translates the fields that v1::Sampling and trtllm::SamplingConfig share: all except logit_bias.
template <typename SamplingMessage>
GenerationRequest::Sampling TranslateCommonSamplingFields(const SamplingMessage& sampling) {
  return {.temperature = GET_OPTIONAL_FIELD(sampling, temperature),
          .top_k = GET_OPTIONAL_FIELD(sampling, top_k),
          .top_p = GET_OPTIONAL_FIELD(sampling, top_p),
          .min_p = GET_OPTIONAL_FIELD(sampling, min_p),
          .seed = GET_OPTIONAL_FIELD(sampling, seed),
          .repetition_penalty = GET_OPTIONAL_FIELD(sampling, repetition_penalty),
          .presence_penalty = sampling.presence_penalty(),
          .frequency_penalty = sampling.frequency_penalty()};
}

}  // namespace caravan
