#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "model/tokenizer/stream_decoder.h"
#include "model/tokenizer/tokenizer.h"
#include "scheduler/request.h"
#include "scheduler/scheduler_output.h"
#include "server/chat/parsers/chat_output_parser.h"
#include "server/engine/request_output.h"
#include "server/engine/stop_string_filter.h"

namespace caravan {

// Builds one request's outputs from its sampled tokens. It decides where each sequence ends, and
// discards the tokens sampled after that, so the outputs do not depend on when the scheduler
// receives the OutputFeedback for a stop string.
class RequestOutputBuilder {
 public:
  // Keeps no reference to `request`. If `tokenizer` is null, there is no text and no stop string
  // matches.
  RequestOutputBuilder(const Request& request, const Tokenizer* tokenizer,
                       OutputCallback on_output);
  RequestOutputBuilder(const RequestOutputBuilder&) = delete;
  RequestOutputBuilder& operator=(const RequestOutputBuilder&) = delete;

  // Returns an upper bound on the heap memory of a builder for `params`.
  static int64_t EstimateHeapBytes(const RequestParams& params);

  RequestId request_id() const { return request_id_; }
  bool has_ended() const { return output_.final_status.has_value(); }
  bool has_pending_output() const { return !output_.tokens.empty() || has_ended(); }

  // Each ApplyEvent requires !has_ended().
  void ApplyEvent(const SchedulerOutput::FirstAdmission& admission, OutputFeedback& feedback);
  void ApplyEvent(const SchedulerOutput::Pause& pause, OutputFeedback& feedback);
  void ApplyEvent(const SchedulerOutput::PromptLogprob& logprob, OutputFeedback& feedback);
  void ApplyEvent(const SchedulerOutput::Token& token, OutputFeedback& feedback);
  void ApplyEvent(const SchedulerOutput::Abort& abort, OutputFeedback& feedback);

  // Passes the pending output to the callback.
  void DeliverOutput();

 private:
  struct SequenceOutputState {
    std::optional<StreamDecoder> decoder;
    StopStringFilter stop_string_filter;
    std::unique_ptr<ChatOutputParser> chat_parser;  // Null without chat_output_.
    int num_output_tokens = 0;
    int num_reasoning_tokens = 0;
    absl::Time last_token_time;
    bool is_finished = false;
  };

  // Sets `text` to the output's text delta. Returns true if `token` completes a stop string.
  bool Detokenize(const SchedulerOutput::Token& token, SequenceOutputState& sequence,
                  std::string& text) const;
  // Moves the reasoning and the tool calls out of `token.text`.
  void ParseChatOutput(SequenceOutputState& sequence, GeneratedToken& token);
  void HandleSamplingFailure(OutputFeedback& feedback);
  void EndRequest(absl::Status status, absl::Time time);

  const RequestId request_id_;
  const int min_tokens_;
  const std::vector<std::string> stop_strings_;
  const bool can_stop_on_text_;
  const std::shared_ptr<const ChatOutputOptions> chat_output_;
  const OutputCallback on_output_;
  std::vector<SequenceOutputState> sequences_;
  int num_finished_sequences_ = 0;
  RequestOutput output_;
};

// Converts the scheduler's output into each request's RequestOutput: detokenization, stop strings,
// reasoning, tool calls, usage and timing. Not thread-safe.
class OutputProcessor {
 public:
  // Call before the request appears in any SchedulerOutput.
  void AddRequest(std::unique_ptr<RequestOutputBuilder> builder);

  // Call DeliverOutputs after each ProcessOutput. They are separate so that the feedback can be
  // queued for the scheduler before a client receives its request's `final_status`.
  OutputFeedback ProcessOutput(const SchedulerOutput& output);
  void DeliverOutputs();

 private:
  template <typename Event>
  void ApplyEvents(const std::vector<Event>& events, OutputFeedback& feedback);

  absl::flat_hash_map<RequestId, std::unique_ptr<RequestOutputBuilder>> builders_;
  std::vector<RequestOutputBuilder*> pending_builders_;  // Each has_pending_output().
};

}  // namespace caravan
