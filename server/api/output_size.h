#pragma once

// Bounds on the heap memory of output that is buffered as Protobuf messages.

#include <cstdint>

#include "server/engine/request_output.h"

namespace caravan {

// One token's log-probability with its top alternatives. Each is a heap object and a pointer in a
// growing array.
inline int64_t EstimateLogprobBytes(int num_top_logprobs) {
  return num_top_logprobs == kNoLogprobs ? 0 : 112 + 80 * num_top_logprobs;
}

inline int64_t EstimateTokenBytes(const GeneratedToken& token, int num_logprobs) {
  // A call has two messages and four strings.
  constexpr int64_t kBytesPerToolCall = 512;
  int64_t num_bytes =
      16 + 2 * (token.text.size() + token.reasoning.size()) + EstimateLogprobBytes(num_logprobs);
  for (const ToolCall& call : token.tool_calls) {
    num_bytes += kBytesPerToolCall + call.name.size() + call.arguments.size();
  }
  return num_bytes;
}

inline int64_t EstimateOutputBytes(const RequestOutput& output, int num_logprobs,
                                   int num_prompt_logprobs) {
  int64_t num_bytes =
      std::ssize(output.prompt_logprobs) * EstimateLogprobBytes(num_prompt_logprobs);
  for (const GeneratedToken& token : output.tokens) {
    num_bytes += EstimateTokenBytes(token, num_logprobs);
  }
  return num_bytes;
}

}  // namespace caravan
