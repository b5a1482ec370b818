#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "caravan/v1/inference.pb.h"
#include "server/api/generation_account.h"
#include "server/engine/request_output.h"

namespace caravan {

// Accumulates a request's outputs into GenerateResponse messages.
class InferenceResponseBuilder {
 public:
  using Response = v1::GenerateResponse;

  // Without `split_messages`, all buffered output forms one message of any size. Unless
  // `logprob_tokenizer` is null, log-probabilities have the text and bytes of their tokens.
  InferenceResponseBuilder(const ValidatedRequest& request, bool split_messages,
                           const Tokenizer* logprob_tokenizer);

  bool empty() const {
    return finished_messages_.empty() && current_message_.message.outputs().empty();
  }
  int64_t buffered_bytes() const { return finished_heap_bytes_ + current_message_.heap_bytes; }
  int64_t EstimateAppendedBytes(const RequestOutput& output) const;
  void AppendOutput(const RequestOutput& output);

  // Call before the first AppendOutput.
  void SetPromptTokenIds(std::span<const TokenId> token_ids);

  // Removes and returns the oldest message.
  Response TakeMessage();

 private:
  struct BufferedMessage {
    Response message;
    int64_t heap_bytes = 0;
    int64_t serialized_bytes = 0;  // An estimate.
  };

  void AppendToken(const GeneratedToken& token);
  void AppendEmptyOutputs();
  void FinishMessage();

  std::string request_id_;
  bool split_messages_;
  bool is_scoring_only_;
  const Tokenizer* logprob_tokenizer_;
  int num_logprobs_;
  int num_prompt_logprobs_;
  std::deque<BufferedMessage> finished_messages_;
  int64_t finished_heap_bytes_ = 0;
  BufferedMessage current_message_;
  std::vector<v1::Output*> outputs_;  // [num_sequences]; null if not in current_message_.
};

}  // namespace caravan
