#include "server/api/trtllm/response.h"

#include <algorithm>
#include <span>
#include <utility>

#include "server/api/output_size.h"

namespace caravan {
namespace {

// A chunk copies tokens of its sequence, and each `complete` copies the prompt's log-probabilities.
constexpr int kMaxOutputCopies = 2;

trtllm::TokenLogprob BuildLogprobMessage(const SampleResult& sample, int num_top_logprobs) {
  trtllm::TokenLogprob message;
  message.set_token_id(sample.chosen.token);
  message.set_logprob(sample.chosen.logprob);
  for (const auto& [token_id, logprob] : std::span(sample.top).first(num_top_logprobs)) {
    trtllm::TopLogprob& top = *message.add_top_logprobs();
    top.set_token_id(token_id);
    top.set_logprob(logprob);
  }
  return message;
}

}  // namespace

TrtllmResponseBuilder::TrtllmResponseBuilder(const trtllm::GenerateRequest& request,
                                             const RequestParams& params)
    : request_id_(params.request_id),
      streaming_(request.streaming()),
      include_stop_token_(request.include_stop_token_in_output()),
      stop_tokens_(params.stop_tokens),
      num_logprobs_(params.num_logprobs),
      num_prompt_logprobs_(params.num_prompt_logprobs),
      sequences_(params.num_sequences) {
  if (num_prompt_logprobs_ != kNoLogprobs) {
    prompt_logprobs_.Add()->set_token_id(params.prompt.front());
  }
}

int64_t TrtllmResponseBuilder::EstimateAppendedBytes(const RequestOutput& output) const {
  return kMaxOutputCopies * EstimateOutputBytes(output, num_logprobs_, num_prompt_logprobs_);
}

void TrtllmResponseBuilder::AppendOutput(const RequestOutput& output) {
  buffered_bytes_ += EstimateAppendedBytes(output);
  for (const SampleResult& sample : output.prompt_logprobs) {
    prompt_logprobs_.Add(BuildLogprobMessage(sample, num_prompt_logprobs_));
  }
  for (const GeneratedToken& token : output.tokens) {
    SequenceOutput& sequence = sequences_[token.sequence_index];
    sequence.complete.set_prompt_tokens(output.usage.num_prompt_tokens);
    sequence.complete.set_cached_tokens(output.usage.num_cached_tokens);
    AppendToken(token, sequence.complete);
    sequence.heap_bytes += kMaxOutputCopies * EstimateTokenBytes(token, num_logprobs_);
    if (streaming_ && !std::exchange(sequence.has_pending_chunk, true)) {
      pending_messages_.push_back({token.sequence_index, Response::kChunk});
    }
    if (token.finish_reason != FinishReason::kNone) {
      const bool is_stop = token.finish_reason == FinishReason::kStop;
      sequence.complete.set_finish_reason(is_stop ? "stop" : "length");
      pending_messages_.push_back({token.sequence_index, Response::kComplete});
    }
  }
}

trtllm::GenerateResponse TrtllmResponseBuilder::TakeMessage() {
  const PendingMessage pending = pending_messages_.front();
  pending_messages_.pop_front();
  SequenceOutput& sequence = sequences_[pending.sequence_index];
  Response response;
  response.set_request_id(request_id_);
  if (pending.kind == Response::kChunk) {
    *response.mutable_chunk() = TakeChunk(sequence);
  } else {
    *response.mutable_complete() = std::move(sequence.complete);
    *response.mutable_complete()->mutable_prompt_logprobs() = prompt_logprobs_;
    buffered_bytes_ -= sequence.heap_bytes;
  }
  return response;
}

void TrtllmResponseBuilder::AppendToken(const GeneratedToken& token,
                                        trtllm::GenerateComplete& complete) const {
  const TokenId token_id = token.sample.chosen.token;
  complete.set_sequence_index(token.sequence_index);
  complete.set_completion_tokens(complete.completion_tokens() + 1);
  if (token.finish_reason == FinishReason::kStop && std::ranges::contains(stop_tokens_, token_id)) {
    complete.set_matched_token_id(token_id);
    if (!include_stop_token_) return;
  }
  complete.add_output_token_ids(token_id);
  if (num_logprobs_ != kNoLogprobs) {
    *complete.add_logprobs() = BuildLogprobMessage(token.sample, num_logprobs_);
  }
}

trtllm::GenerateStreamChunk TrtllmResponseBuilder::TakeChunk(SequenceOutput& sequence) const {
  const trtllm::GenerateComplete& complete = sequence.complete;
  trtllm::GenerateStreamChunk chunk;
  chunk.set_sequence_index(complete.sequence_index());
  chunk.set_prompt_tokens(complete.prompt_tokens());
  chunk.set_completion_tokens(complete.completion_tokens());
  chunk.set_cached_tokens(complete.cached_tokens());
  for (int i = sequence.num_streamed_tokens; i < complete.output_token_ids_size(); ++i) {
    chunk.add_token_ids(complete.output_token_ids(i));
    if (num_logprobs_ != kNoLogprobs) *chunk.add_logprobs() = complete.logprobs(i);
  }
  sequence.num_streamed_tokens = complete.output_token_ids_size();
  sequence.has_pending_chunk = false;
  return chunk;
}

}  // namespace caravan
