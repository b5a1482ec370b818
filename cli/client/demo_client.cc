#include "cli/client/demo_client.h"

#include <array>
#include <future>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "cli/client/connection.h"
#include "cli/monitor/event_monitor.h"
#include "cli/monitor/stats_monitor.h"
#include "cli/support/output.h"
#include "cli/support/time_util.h"

namespace caravan {
namespace {

constexpr int kDemoMaxTokens = 96;

constexpr absl::string_view kSystemPrompt =
    "You are a friendly guide who travels with a caravan of merchants. In the evening, when the "
    "animals are resting and the fire is lit, the travellers ask you questions about nature, "
    "science and the cities of the world. They are curious, but they are also tired after a long "
    "day on the road, so they like answers that are short and easy to remember. Use plain words, "
    "give the most important fact first, and do not make lists. Answer every question in one or "
    "two sentences.";

constexpr std::array<absl::string_view, 6> kQuestions = {
    "What is the capital of France?",         "What language is spoken in Brazil?",
    "Why do plants need sunlight?",           "What is the largest ocean on Earth?",
    "What is the tallest mountain on Earth?", "Who wrote Romeo and Juliet?",
};

void AddDemoMessage(const std::string& role, absl::string_view content,
                    v1::GenerateRequest& request) {
  v1::ChatMessage& message = *request.add_messages();
  message.set_role(role);
  message.set_content(std::string(content));
}

absl::StatusOr<v1::GenerateResponse> SendDemoRequest(const ClientConnection& connection,
                                                     v1::GenerateRequest request) {
  request.set_max_tokens(kDemoMaxTokens);
  request.mutable_sampling()->set_temperature(0);
  grpc::ClientContext context;
  v1::GenerateResponse response;
  RETURN_IF_ERROR(
      connection.ConvertStatus(connection.inference_stub().Generate(&context, request, &response)));
  if (response.outputs().empty()) {
    return absl::InternalError("GenerateResponse has 0 outputs, expected 1");
  }
  return response;
}

absl::StatusOr<v1::GenerateResponse> SendDemoQuestion(const ClientConnection& connection,
                                                      absl::string_view question) {
  v1::GenerateRequest request;
  AddDemoMessage("system", kSystemPrompt, request);
  AddDemoMessage("user", question, request);
  absl::StatusOr<v1::GenerateResponse> response = SendDemoRequest(connection, request);
  request.Clear();
  if (absl::IsInvalidArgument(response.status())) {  // Some templates have no system role.
    AddDemoMessage("user", absl::StrFormat("%s\n\n%s", kSystemPrompt, question), request);
  } else if (absl::IsFailedPrecondition(response.status())) {  // The model has no chat template.
    request.set_prompt(absl::StrFormat("%s\n\nQ: %s\nA:", kSystemPrompt, question));
    request.add_stop("\nQ:");
  } else {
    return response;
  }
  return SendDemoRequest(connection, request);
}

}  // namespace

absl::Status RunDemoRequests(const std::string& address) {
  const ClientConnection connection(address);
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model_info, connection.GetModelInfo());
  RETURN_IF_ERROR(
      PrintText(absl::StrFormat("Sending %s %d concurrent requests with one system prompt.\n\n",
                                model_info.model(), kQuestions.size())));

  const SteadyClock::time_point start_time = SteadyClock::now();
  std::array<std::future<absl::StatusOr<v1::GenerateResponse>>, kQuestions.size()> responses;
  for (int i = 0; i < kQuestions.size(); ++i) {
    responses[i] =
        std::async(std::launch::async, SendDemoQuestion, std::cref(connection), kQuestions[i]);
  }

  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;
  int num_output_tokens = 0;
  for (int i = 0; i < kQuestions.size(); ++i) {
    ASSIGN_OR_RETURN(const v1::GenerateResponse response, responses[i].get());
    const v1::Usage& usage = response.usage();
    RETURN_IF_ERROR(PrintText(
        absl::StrFormat("Q: %s\nA: %s\n   (%d of %d prompt tokens reused)\n\n", kQuestions[i],
                        absl::StripAsciiWhitespace(response.outputs(0).text()),
                        usage.cached_tokens(), usage.prompt_tokens())));
    num_prompt_tokens += usage.prompt_tokens();
    num_cached_tokens += usage.cached_tokens();
    num_output_tokens += usage.output_tokens();
  }
  const double elapsed_seconds = ToSeconds(SteadyClock::now() - start_time);
  return PrintText(
      absl::StrFormat("Reused %d of %d prompt tokens from the KV cache.\n"
                      "Generated %d tokens in %.2f s: %.0f tokens/s on %s.\n",
                      num_cached_tokens, num_prompt_tokens, num_output_tokens, elapsed_seconds,
                      num_output_tokens / elapsed_seconds, model_info.device()));
}

absl::Status RunDemoWithMonitoring(const std::string& address, const std::string& control_address) {
  const ClientConnection connection(control_address);
  grpc::ClientContext subscription_context;
  const auto stream = connection.control_stub().SubscribeKvEvents(&subscription_context, {});
  v1::KvEventBatch batch;
  if (!stream->Read(&batch)) return connection.ConvertSubscriptionStatus(stream->Finish());
  const std::string snapshot_text = FormatKvEvents(batch);

  RETURN_IF_ERROR(RunDemoRequests(address));
  // Listing the requests synchronizes with the engine thread, so the stats below include the step
  // that produced the last response.
  RETURN_IF_ERROR(connection.GetServerState(/*omit_requests=*/false).status());
  RETURN_IF_ERROR(PrintText("\n--- What `caravan stats` shows\n\n"));
  RETURN_IF_ERROR(RunStatsMonitor({.address = control_address, .once = true}));

  grpc::ClientContext clear_context;
  v1::ClearKvCacheResponse clear_response;
  RETURN_IF_ERROR(connection.ConvertStatus(
      connection.control_stub().ClearKvCache(&clear_context, {}, &clear_response)));
  RETURN_IF_ERROR(
      PrintText("\n--- What `caravan events` shows, from start-up to a ClearKvCache call\n\n" +
                snapshot_text));
  while (stream->Read(&batch)) {
    RETURN_IF_ERROR(PrintText(FormatKvEvents(batch)));
    if (batch.events().rbegin()->has_cleared()) return absl::OkStatus();
  }
  return connection.ConvertSubscriptionStatus(stream->Finish());
}

}  // namespace caravan
