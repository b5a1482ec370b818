#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/api/openai/endpoint.h"
#include "server/transport/responder.h"

namespace caravan {

class Engine;
struct LoadedModel;

struct OpenAiResponse {
  // If set, the messages are server-sent events. Otherwise they concatenate to one JSON object,
  // and an error can only precede the first message.
  bool is_event_stream = false;
  std::unique_ptr<Responder<std::string>> responder;
};

// The OpenAI API and vLLM's tokenizer routes, from a JSON body to a JSON response. It does not
// depend on a transport. Thread-safe. error.h formats the errors.
class OpenAiService {
 public:
  // The arguments must outlive the service and its responders.
  OpenAiService(const LoadedModel& model, Engine& engine);

  // Parses, validates and submits a request. The body's `request_id` replaces `call.request_id`.
  absl::StatusOr<OpenAiResponse> SubmitGeneration(OpenAiEndpoint endpoint, absl::string_view body,
                                                  CallContext& call) const;

  // Returns the token ids of the prompts that SubmitGeneration would submit for `body`.
  absl::StatusOr<std::string> HandleRender(OpenAiEndpoint endpoint, absl::string_view body,
                                           CallContext& call) const;
  absl::StatusOr<std::string> HandleTokenize(absl::string_view body, CallContext& call) const;
  absl::StatusOr<std::string> HandleDetokenize(absl::string_view body, CallContext& call) const;

  std::string ListModels() const;
  absl::StatusOr<std::string> GetModel(absl::string_view name) const;

 private:
  std::string FormatModel(absl::string_view name) const;

  const LoadedModel& model_;
  Engine& engine_;
  const int64_t start_unix_seconds_;
};

}  // namespace caravan
