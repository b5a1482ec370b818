#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "scheduler/request_params.h"
#include "server/engine/request_output.h"
#include "trtllm/service.pb.h"

namespace caravan {

// Accumulates a request's outputs into GenerateResponse messages, each about one sequence.
class TrtllmResponseBuilder {
 public:
  using Response = trtllm::GenerateResponse;

  TrtllmResponseBuilder(const trtllm::GenerateRequest& request, const RequestParams& params);

  bool empty() const { return pending_messages_.empty(); }
  int64_t buffered_bytes() const { return buffered_bytes_; }
  int64_t EstimateAppendedBytes(const RequestOutput& output) const;
  void AppendOutput(const RequestOutput& output);

  // Removes and returns the oldest message.
  Response TakeMessage();

 private:
  struct SequenceOutput {
    trtllm::GenerateComplete complete;  // Accumulates all of the sequence's tokens.
    int64_t heap_bytes = 0;
    int num_streamed_tokens = 0;
    bool has_pending_chunk = false;
  };

  // TakeMessage builds the message, so that a slow reader gets fewer and larger chunks.
  struct PendingMessage {
    int sequence_index;
    Response::ResponseCase kind;
  };

  void AppendToken(const GeneratedToken& token, trtllm::GenerateComplete& complete) const;
  trtllm::GenerateStreamChunk TakeChunk(SequenceOutput& sequence) const;

  std::string request_id_;
  bool streaming_;
  bool include_stop_token_;
  std::vector<TokenId> stop_tokens_;
  int num_logprobs_;
  int num_prompt_logprobs_;

  google::protobuf::RepeatedPtrField<trtllm::TokenLogprob> prompt_logprobs_;
  std::vector<SequenceOutput> sequences_;
  std::deque<PendingMessage> pending_messages_;
  int64_t buffered_bytes_ = 0;
};

}  // namespace caravan
