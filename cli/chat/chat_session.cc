#include "cli/chat/chat_session.h"

#include <atomic>
#include <chrono>
#include <csignal>
#include <future>
#include <iostream>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "base/utf8.h"
#include "cli/chat/message_reader.h"
#include "cli/client/stream_printer.h"
#include "cli/support/output.h"
#include "cli/support/time_util.h"

namespace caravan {
namespace {

constexpr char kChatHelp[] =
    "Ctrl-C stops a reply, and Ctrl-D or /exit ends the chat. /undo removes your last message and "
    "its reply, and /clear starts a new conversation. Enclose a multi-line message in lines of "
    R"(""".)";
constexpr char kContextFullHint[] = "Type /clear to start a new conversation, or /undo.";

std::atomic<bool> has_pending_interrupt = false;

struct ChatReply {
  v1::ChatMessage message;
  v1::Usage usage;
  v1::FinishReason finish_reason = v1::FINISH_REASON_UNSPECIFIED;
  double elapsed_seconds = 0;
};

void PrintNotice(absl::string_view text) {
  WriteSecondaryText(absl::StrCat("[", EscapeControlCharacters(text), "]\n"));
}

class ChatSession {
 public:
  ChatSession(const ClientConnection& connection, v1::GenerateRequest initial_request,
              int max_seq_len, bool is_interactive)
      : connection_(connection),
        request_(std::move(initial_request)),
        num_initial_messages_(request_.messages_size()),
        max_seq_len_(max_seq_len),
        is_interactive_(is_interactive) {}

  // On error, the conversation is unchanged.
  absl::Status SendMessage(const std::string& content) {
    RETURN_IF_ERROR(CheckUtf8("the message", content));
    const int num_previous_messages = request_.messages_size();
    absl::Cleanup remove_message = [&] { TruncateMessages(num_previous_messages); };
    v1::ChatMessage& message = *request_.add_messages();
    message.set_role("user");
    message.set_content(content);

    ASSIGN_OR_RETURN(ChatReply reply, ReceiveReplyUntilInterrupt());
    if (reply.finish_reason == v1::FINISH_REASON_UNSPECIFIED && reply.message.content().empty()) {
      PrintNotice("Stopped. The message is not in the conversation.");
      return absl::OkStatus();
    }
    PrintReplyNotice(reply);
    *request_.add_messages() = std::move(reply.message);
    std::move(remove_message).Cancel();
    return absl::OkStatus();
  }

  // Returns false if `text` is not a command.
  bool TryRunCommand(absl::string_view text) {
    if (text == "/help") {
      PrintNotice(kChatHelp);
    } else if (text == "/clear") {
      TruncateMessages(num_initial_messages_);
      PrintNotice("Started a new conversation.");
    } else if (text == "/undo" && request_.messages_size() > num_initial_messages_) {
      TruncateMessages(request_.messages_size() - 2);
      PrintNotice("Removed the last message and its reply.");
    } else if (text == "/undo") {
      PrintNotice("There is no message to remove.");
    } else {
      return false;
    }
    return true;
  }

 private:
  void TruncateMessages(int num_messages) {
    request_.mutable_messages()->DeleteSubrange(num_messages,
                                                request_.messages_size() - num_messages);
  }

  // An interrupted reply has no finish_reason.
  absl::StatusOr<ChatReply> ReceiveReplyUntilInterrupt() const {
    constexpr std::chrono::milliseconds kInterruptPollInterval(20);
    grpc::ClientContext context;
    ChatReply reply;
    has_pending_interrupt = false;
    std::future<absl::Status> future =
        std::async(std::launch::async, [&] { return StreamReply(context, reply); });
    while (future.wait_for(kInterruptPollInterval) != std::future_status::ready) {
      if (has_pending_interrupt) context.TryCancel();
    }
    absl::Status status = future.get();
    if (status.ok() || (has_pending_interrupt && absl::IsCancelled(status))) return reply;
    if (absl::IsInvalidArgument(status) &&
        absl::StrContains(status.message(), "the output requires at least 1")) {
      return absl::OutOfRangeError(absl::StrCat("the context is full: ", status.message()));
    }
    return status;
  }

  absl::Status StreamReply(grpc::ClientContext& context, ChatReply& reply) const {
    const SteadyClock::time_point start_time = SteadyClock::now();
    OutputTextPrinter printer(/*num_outputs=*/1, /*escape_text=*/true);
    reply.message.set_role("assistant");
    const auto stream = connection_.inference_stub().GenerateStream(&context, request_);
    for (v1::GenerateResponse response; stream->Read(&response);) {
      printer.PrintResponse(response);
      if (!std::cout) context.TryCancel();
      reply.usage = response.usage();
      for (const v1::Output& output : response.outputs()) {
        reply.message.mutable_content()->append(output.text());
        reply.message.mutable_reasoning()->append(output.reasoning());
        reply.finish_reason = output.finish_reason();
      }
    }
    printer.TerminateLine();
    reply.elapsed_seconds = ToSeconds(SteadyClock::now() - start_time);
    const grpc::Status status = stream->Finish();
    RETURN_IF_ERROR(PrintText(""));  // Reports any earlier write that failed.
    return connection_.ConvertStatus(status);
  }

  void PrintReplyNotice(const ChatReply& reply) const {
    const int num_output_tokens = reply.usage.output_tokens();
    const int num_context_tokens = reply.usage.prompt_tokens() + num_output_tokens;
    if (reply.finish_reason == v1::FINISH_REASON_UNSPECIFIED) {
      PrintNotice("Stopped.");
    } else if (reply.finish_reason != v1::FINISH_REASON_LENGTH) {
      if (!is_interactive_) return;
      PrintNotice(absl::StrFormat("%d tokens, %.1f tokens/s; context: %d of %d tokens",
                                  num_output_tokens, num_output_tokens / reply.elapsed_seconds,
                                  num_context_tokens, max_seq_len_));
    } else if (num_context_tokens < max_seq_len_) {
      PrintNotice(
          absl::StrFormat("The reply was truncated at --max-tokens %d.", num_output_tokens));
    } else {
      PrintNotice(absl::StrFormat("The reply was truncated: the context is full at %d tokens. %s",
                                  max_seq_len_, kContextFullHint));
    }
  }

  const ClientConnection& connection_;
  v1::GenerateRequest request_;
  const int num_initial_messages_;
  const int max_seq_len_;
  const bool is_interactive_;
};

// True if every later request would fail too: the model has no usable chat template, the key is
// invalid, or standard output is closed.
bool IsFatalChatError(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status) ||
         absl::IsAborted(status);
}

}  // namespace

absl::Status RunChatSession(const ClientConnection& connection,
                            const v1::GenerateRequest& initial_request) {
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model_info, connection.GetModelInfo());
  MessageReader reader;
  ChatSession session(connection, initial_request, model_info.max_seq_len(), reader.is_terminal());
  if (reader.is_terminal()) {
    std::signal(SIGINT, [](int) { has_pending_interrupt = true; });
    PrintNotice(absl::StrCat("Model: ", model_info.model(), ". ", kChatHelp));
  }
  while (const std::optional<std::string> message = reader.ReadMessage()) {
    const absl::string_view command = absl::StripAsciiWhitespace(*message);
    if (command == "/exit") break;
    if (session.TryRunCommand(command)) continue;
    absl::Status status = session.SendMessage(*message);
    if (status.ok()) continue;
    if (!reader.is_terminal() || IsFatalChatError(status)) return status;
    PrintNotice(absl::StrCat(
        "Error: ", status.message(), ". ",
        absl::IsOutOfRange(status) ? kContextFullHint : "The message is not in the conversation."));
  }
  return absl::OkStatus();
}

}  // namespace caravan
