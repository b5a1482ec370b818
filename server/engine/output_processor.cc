#include "server/engine/output_processor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"

namespace caravan {

RequestOutputBuilder::RequestOutputBuilder(const Request& request, const Tokenizer* tokenizer,
                                           OutputCallback on_output)
    : request_id_(request.id()),
      min_tokens_(request.params().min_tokens),
      stop_strings_(request.params().stop_strings),
      can_stop_on_text_(request.params().CanStopOnText()),
      chat_output_(request.params().chat_output),
      on_output_(std::move(on_output)),
      output_{.tenant = request.params().tenant,
              .usage = {.num_prompt_tokens = request.prompt_length()},
              .timing = request.timing} {
  std::optional<StreamDecoder> decoder;
  if (tokenizer != nullptr) decoder.emplace(*tokenizer, request.params().prompt);
  sequences_.reserve(request.params().num_sequences);
  for (int index = 0; index < request.params().num_sequences; ++index) {
    sequences_.emplace_back(
        decoder, StopStringFilter(stop_strings_),
        chat_output_ ? std::make_unique<ChatOutputParser>(*chat_output_, index) : nullptr);
  }
}

int64_t RequestOutputBuilder::EstimateHeapBytes(const RequestParams& params) {
  int64_t num_bytes = sizeof(RequestOutputBuilder) + params.tenant.size();
  size_t max_stop_bytes = 0;
  for (const std::string& stop_string : params.stop_strings) {
    num_bytes += 2 * sizeof(std::string) + stop_string.size();
    max_stop_bytes = std::max(max_stop_bytes, stop_string.size());
  }
  if (params.num_prompt_logprobs != kNoLogprobs) {
    num_bytes += params.prompt.size() * sizeof(SampleResult);
  }
  if (params.chat_output != nullptr) {
    // The factor 2 covers the small allocations that each object owns.
    num_bytes += 2 * (sizeof(ChatOutputOptions) + params.num_sequences * sizeof(ChatOutputParser));
    for (const std::string& name : params.chat_output->tool_names) {
      num_bytes += 3 * sizeof(std::string) + name.size();
    }
  }
  // Both the stop string filter's buffer and output_.tokens grow by doubling.
  return num_bytes + params.num_sequences * (sizeof(SequenceOutputState) +
                                             2 * (max_stop_bytes + sizeof(GeneratedToken)));
}

void RequestOutputBuilder::ApplyEvent(const SchedulerOutput::FirstAdmission& admission,
                                      OutputFeedback& /*feedback*/) {
  output_.usage.num_cached_tokens = admission.num_cached_tokens;
  output_.timing.first_scheduled_time = admission.time;
  output_.wait_reason = admission.wait_reason;
}

void RequestOutputBuilder::ApplyEvent(const SchedulerOutput::Pause& /*pause*/,
                                      OutputFeedback& /*feedback*/) {
  ++output_.num_pauses;
}

void RequestOutputBuilder::ApplyEvent(const SchedulerOutput::PromptLogprob& logprob,
                                      OutputFeedback& feedback) {
  if (logprob.sample.chosen.token == kNoToken) return HandleSamplingFailure(feedback);
  output_.prompt_logprobs.reserve(output_.usage.num_prompt_tokens);
  output_.prompt_logprobs.push_back(logprob.sample);
}

void RequestOutputBuilder::ApplyEvent(const SchedulerOutput::Token& token,
                                      OutputFeedback& feedback) {
  SequenceOutputState& sequence = sequences_[token.sequence_index];
  if (sequence.is_finished) return;  // The token follows a stop string.
  if (token.sample.chosen.token == kNoToken) return HandleSamplingFailure(feedback);

  GeneratedToken& generated = output_.tokens.emplace_back(token.sequence_index, token.sample);
  if (++sequence.num_output_tokens > 1) {
    generated.inter_token_latency = token.time - sequence.last_token_time;
  }
  sequence.last_token_time = token.time;
  if (++output_.usage.num_output_tokens == 1) output_.timing.first_token_time = token.time;
  output_.timing.last_token_time = token.time;
  if (can_stop_on_text_) ++feedback.num_confirmed_tokens;

  generated.finish_reason = token.finish_reason;
  const bool has_stop_string = Detokenize(token, sequence, generated.text);
  if (has_stop_string) generated.finish_reason = FinishReason::kStop;
  if (sequence.chat_parser != nullptr) ParseChatOutput(sequence, generated);
  if (has_stop_string || (token.finish_reason == FinishReason::kNone &&
                          generated.finish_reason != FinishReason::kNone)) {
    feedback.stop_string_matches.push_back(
        {request_id_, token.sequence_index, sequence.num_output_tokens});
  }
  if (generated.finish_reason == FinishReason::kNone) return;
  sequence.is_finished = true;
  if (++num_finished_sequences_ == sequences_.size()) EndRequest(absl::OkStatus(), token.time);
}

void RequestOutputBuilder::ApplyEvent(const SchedulerOutput::Abort& abort,
                                      OutputFeedback& /*feedback*/) {
  if (abort.wait_reason) output_.wait_reason = abort.wait_reason;
  EndRequest(abort.status, abort.time);
}

bool RequestOutputBuilder::Detokenize(const SchedulerOutput::Token& token,
                                      SequenceOutputState& sequence, std::string& text) const {
  if (!sequence.decoder) return false;
  const bool is_stop_token = token.finish_reason == FinishReason::kStop;
  const bool is_last_token = token.finish_reason != FinishReason::kNone;
  if (!is_stop_token) {
    const TokenId token_id = token.sample.chosen.token;
    sequence.decoder->Append(token_id, text);
    const absl::string_view marker = chat_output_ ? chat_output_->FindMarkerText(token_id) : "";
    if (!marker.empty()) {
      sequence.decoder->Flush(text);
      absl::StrAppend(&text, marker);
    }
  }
  if (is_last_token) sequence.decoder->Flush(text);
  const bool has_match = sequence.stop_string_filter.FilterText(
      text, /*allow_stop=*/sequence.num_output_tokens > min_tokens_);
  if (is_last_token) absl::StrAppend(&text, sequence.stop_string_filter.buffered_text());
  return has_match;
}

void RequestOutputBuilder::ParseChatOutput(SequenceOutputState& sequence, GeneratedToken& token) {
  ChatOutputParser& parser = *sequence.chat_parser;
  const bool was_in_reasoning = parser.is_in_reasoning();
  output_.parser_buffer_bytes -= parser.CountBufferBytes();
  parser.ParseText(token.text, /*is_last=*/token.finish_reason != FinishReason::kNone,
                   token.reasoning, token.tool_calls);
  output_.parser_buffer_bytes += parser.CountBufferBytes();

  // The reasoning is a prefix of the output, so it includes the tokens that began its start marker.
  if (was_in_reasoning || parser.is_in_reasoning()) {
    output_.usage.num_reasoning_tokens +=
        sequence.num_output_tokens -
        std::exchange(sequence.num_reasoning_tokens, sequence.num_output_tokens);
  }
  if (parser.has_tool_calls() &&
      (chat_output_->stop_after_tool_call || token.finish_reason == FinishReason::kStop)) {
    token.finish_reason = FinishReason::kToolCalls;
  }
}

void RequestOutputBuilder::HandleSamplingFailure(OutputFeedback& feedback) {
  EndRequest(
      absl::InternalError(
          "no token can be sampled: the model's logits are not finite, or the request bans every "
          "token"),
      GetMonotonicTime());
  feedback.failed_requests.push_back(request_id_);
}

void RequestOutputBuilder::EndRequest(absl::Status status, absl::Time time) {
  output_.final_status = std::move(status);
  output_.end_time = time;
}

void RequestOutputBuilder::DeliverOutput() {
  on_output_(output_);
  output_.tokens.clear();
  output_.prompt_logprobs = std::vector<SampleResult>();  // Frees the memory, unlike clear().
}

void OutputProcessor::AddRequest(std::unique_ptr<RequestOutputBuilder> builder) {
  const RequestId id = builder->request_id();
  builders_.emplace(id, std::move(builder));
}

template <typename Event>
void OutputProcessor::ApplyEvents(const std::vector<Event>& events, OutputFeedback& feedback) {
  for (const Event& event : events) {
    // The scheduler emits events for a request until it receives the OutputFeedback that ends it.
    const auto entry = builders_.find(event.request_id);
    if (entry == builders_.end() || entry->second->has_ended()) continue;
    RequestOutputBuilder& builder = *entry->second;
    const bool was_pending = builder.has_pending_output();
    builder.ApplyEvent(event, feedback);
    if (!was_pending && builder.has_pending_output()) pending_builders_.push_back(&builder);
  }
}

OutputFeedback OutputProcessor::ProcessOutput(const SchedulerOutput& output) {
  OutputFeedback feedback;
  ApplyEvents(output.first_admissions, feedback);
  ApplyEvents(output.pauses, feedback);
  ApplyEvents(output.prompt_logprobs, feedback);
  ApplyEvents(output.tokens, feedback);
  ApplyEvents(output.aborts, feedback);
  return feedback;
}

void OutputProcessor::DeliverOutputs() {
  for (RequestOutputBuilder* builder : pending_builders_) {
    builder->DeliverOutput();
    if (builder->has_ended()) builders_.erase(builder->request_id());
  }
  pending_builders_.clear();
}

}  // namespace caravan
