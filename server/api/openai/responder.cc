#include "server/api/openai/responder.h"

#include <utility>

#include "base/status.h"
#include "server/api/generation_responder.h"

namespace caravan {
namespace {

// Bounds the time of one poll, and the size of its message to about this value.
constexpr size_t kTargetMessageTextBytes = 32 << 10;
constexpr size_t kTypicalEventBytes = 512;

// The state of one prompt in the responder and its writer, and of each of its choices.
constexpr int64_t kResponderBytesPerPrompt = 1024;
constexpr int64_t kResponderBytesPerChoice = 16;

}  // namespace

OpenAiResponder::OpenAiResponder(const OpenAiResponseOptions& options, const LoadedModel& model,
                                 const CallContext& call)
    : options_(options),
      prompt_memory_(call.working_memory.CreateSibling()),
      writer_(options, model, call.request_id),
      has_empty_message_(options.stream) {}

StatusOrResponder<std::string> OpenAiResponder::SubmitRequest(OpenAiRequest request,
                                                              const LoadedModel& model,
                                                              Engine& engine, CallContext& call) {
  std::unique_ptr<OpenAiResponder> responder(new OpenAiResponder(request.options, model, call));
  for (int index = 0; index < request.prompts.size(); ++index) {
    request.generation.prompt = std::move(request.prompts[index].text);
    request.generation.prompt_token_ids = std::move(request.prompts[index].token_ids);
    const absl::Status status = responder->SubmitPrompt(request.generation, model, engine, call);
    RETURN_IF_ERROR(
        TranslateValidationError(status, request.options.endpoint,
                                 request.prompts.size() > 1 ? std::optional(index) : std::nullopt));
  }
  responder->outputs_.resize(request.prompts.size());
  return responder;
}

absl::Status OpenAiResponder::SubmitPrompt(const GenerationRequest& request,
                                           const LoadedModel& model, Engine& engine,
                                           CallContext& call) {
  ASSIGN_OR_RETURN(ValidatedRequest validated, PrepareRequest(request, model, call));
  const RequestParams& params = validated.params;
  // The engine compiles a grammar later, and reports a failure in the first output.
  if (params.grammar_source != nullptr) has_empty_message_ = false;

  OpenAiPrompt prompt;
  if (options_.echo && request.prompt.empty()) {
    const int64_t parsed_bytes = call.working_memory.num_bytes();
    ASSIGN_OR_RETURN(prompt.text,
                     ValidateAndDetokenize(params.prompt, /*skip_special_tokens=*/false, model,
                                           CreateMemoryReserver(call)));
    call.working_memory.ShrinkTo(parsed_bytes);
  } else if (options_.echo) {
    prompt.text = request.prompt;
  }
  if (options_.echo || options_.return_token_ids) prompt.token_ids = params.prompt;
  RETURN_IF_ERROR(prompt_memory_.AddBytes(
      kResponderBytesPerPrompt + kResponderBytesPerChoice * params.num_sequences +
          prompt.text.capacity() + prompt.token_ids.size() * sizeof(TokenId),
      ChargePriority::kNewRequest));
  writer_.AddPrompt(std::move(prompt), params.num_sequences);

  OpenAiOutputBuffer buffer(params, validated.is_scoring_only);
  ASSIGN_OR_RETURN(
      generations_.emplace_back().responder,
      GenerationResponder<OpenAiOutputBuffer>::SubmitRequest(
          engine, std::move(validated), std::move(buffer),
          options_.stream ? DeliveryMode::kStreaming : DeliveryMode::kOnCompletion, call));
  return absl::OkStatus();
}

OpenAiResponder::PollResult OpenAiResponder::Poll() {
  std::string message;
  while (status_.ok() && message.size() < kTargetMessageTextBytes) {
    if (!fragments_) options_.stream ? PollStreamedPrompts() : PollCompletePrompts();
    if (!fragments_) break;
    if (*next_fragment_ != fragments_->end()) {
      message.reserve(kTypicalEventBytes);
      message += **next_fragment_;
      ++*next_fragment_;
      continue;
    }
    next_fragment_.reset();
    fragments_.reset();
    if (fragments_end_response_) return {std::move(message), absl::OkStatus()};
    outputs_[last_polled_index_] = {};
  }
  // After an error, the events before it are returned first.
  if (!status_.ok() && message.empty()) return {.final_status = status_};
  if (!std::exchange(has_empty_message_, false) && message.empty()) return {};
  return {std::move(message)};
}

void OpenAiResponder::PollStreamedPrompts() {
  if (num_finished_prompts_ == generations_.size()) {
    return SetFragments(writer_.GenerateFinalEvents(), /*ends_response=*/true);
  }
  for (int i = 0; i < generations_.size() && status_.ok(); ++i) {
    const int index = last_polled_index_ = (last_polled_index_ + 1) % generations_.size();
    if (generations_[index].is_finished) generations_[index].responder.reset();
    if (PollPrompt(index)) {
      return SetFragments(writer_.GenerateEvents(index, outputs_[index]), /*ends_response=*/false);
    }
  }
}

void OpenAiResponder::PollCompletePrompts() {
  for (int index = 0; index < generations_.size() && status_.ok(); ++index) PollPrompt(index);
  if (num_finished_prompts_ == generations_.size()) {
    SetFragments(writer_.GenerateResponse(outputs_), /*ends_response=*/true);
  }
}

bool OpenAiResponder::PollPrompt(int prompt_index) {
  PromptGeneration& generation = generations_[prompt_index];
  if (generation.is_finished) return false;
  auto [message, final_status] = generation.responder->Poll();
  if (final_status && !final_status->ok()) {
    status_ = TranslateValidationError(*final_status, options_.endpoint);
    return false;
  }
  generation.is_finished = final_status.has_value();
  num_finished_prompts_ += generation.is_finished;
  if (!message) return false;
  outputs_[prompt_index] = *std::move(message);
  return true;
}

void OpenAiResponder::SetFragments(JsonFragments fragments, bool ends_response) {
  next_fragment_.emplace(fragments_.emplace(std::move(fragments)).begin());
  fragments_end_response_ = ends_response;
}

}  // namespace caravan
