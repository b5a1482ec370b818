#pragma once

#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/openai/request.h"
#include "server/api/openai/response_writer.h"
#include "server/transport/responder.h"

namespace caravan {

class Engine;

// Runs one engine request for each prompt of an OpenAI request, and returns the response's text in
// messages of bounded size. A stream's first message is empty if no later error can be a client
// error, so that the transport can send its headers while the request waits.
class OpenAiResponder final : public Responder<std::string> {
 public:
  static StatusOrResponder<std::string> SubmitRequest(OpenAiRequest request,
                                                      const LoadedModel& model, Engine& engine,
                                                      CallContext& call);

  PollResult Poll() override;

 private:
  struct PromptGeneration {
    // Its last message stays charged until its next poll or its destruction.
    std::unique_ptr<Responder<PromptOutput>> responder;
    bool is_finished = false;
  };

  OpenAiResponder(const OpenAiResponseOptions& options, const LoadedModel& model,
                  const CallContext& call);

  absl::Status SubmitPrompt(const GenerationRequest& request, const LoadedModel& model,
                            Engine& engine, CallContext& call);

  // Each sets fragments_ if output is ready, or status_ if a prompt has failed.
  void PollStreamedPrompts();
  void PollCompletePrompts();
  // Returns true if it stored a new message in outputs_.
  bool PollPrompt(int prompt_index);
  void SetFragments(JsonFragments fragments, bool ends_response);

  const OpenAiResponseOptions options_;
  MemoryCharge prompt_memory_;  // The prompts in writer_.
  OpenAiResponseWriter writer_;
  std::vector<PromptGeneration> generations_;
  std::vector<PromptOutput> outputs_;  // The last message of each prompt.
  int num_finished_prompts_ = 0;
  int last_polled_index_ = -1;
  bool has_empty_message_;
  absl::Status status_;

  std::optional<JsonFragments> fragments_;  // Refers to writer_ and outputs_.
  std::optional<std::ranges::iterator_t<JsonFragments>> next_fragment_;
  bool fragments_end_response_ = false;
};

}  // namespace caravan
