#include <unistd.h>

#include <iostream>
#include <iterator>
#include <memory>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/utf8.h"
#include "cli/client/connection.h"
#include "cli/client/stream_printer.h"
#include "cli/commands.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/request_flags.h"
#include "cli/support/output.h"

namespace caravan {
namespace {

struct GenerateFlags {
  std::string address;
  ClientCredentials credentials;
  RequestFlags request;
  bool chat = false;
  bool json = false;
};

absl::StatusOr<std::string> ReadPromptFromStdin() {
  if (isatty(STDIN_FILENO) != 0) {
    return InvalidArgument("a prompt is required, as an argument or piped to standard input");
  }
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  const absl::string_view prompt = absl::StripPrefix(input, kUtf8ByteOrderMark);
  if (prompt.empty()) return InvalidArgument("the prompt on standard input is empty");
  return std::string(prompt);
}

// Streams the responses to standard output, then prints a summary on standard error.
absl::Status StreamResponses(const GenerateFlags& flags, const v1::GenerateRequest& request) {
  const ClientConnection connection(flags.address, flags.credentials);
  OutputTextPrinter printer(request.has_n() ? request.n() : 1,
                            /*escape_text=*/isatty(STDOUT_FILENO) != 0);
  StreamSummary summary;

  grpc::ClientContext context;
  const auto stream = connection.inference_stub().GenerateStream(&context, request);
  for (v1::GenerateResponse response; stream->Read(&response);) {
    summary.AddResponse(response);
    if (flags.json) {
      RETURN_IF_ERROR(PrintJsonLine(response));
    } else {
      printer.PrintResponse(response);
    }
  }
  printer.TerminateLine();
  RETURN_IF_ERROR(connection.ConvertStatus(stream->Finish()));
  RETURN_IF_ERROR(PrintText(""));  // Reports any earlier write that failed.
  std::cerr << summary.FormatLine();
  return absl::OkStatus();
}

absl::Status RunGenerateCommand(GenerateFlags& flags, bool has_prompt_argument) {
  v1::GenerateRequest& fields = flags.request.fields;
  if (!has_prompt_argument && fields.prompt_token_ids().empty() && fields.messages().empty()) {
    ASSIGN_OR_RETURN(*fields.mutable_prompt(), ReadPromptFromStdin());
  }
  ASSIGN_OR_RETURN(v1::GenerateRequest request, BuildRequest(flags.request));
  const bool is_chat = flags.chat || !request.messages().empty() || !request.tools().empty();
  if (is_chat && !request.prompt().empty()) {
    v1::ChatMessage& message = *request.add_messages();
    message.set_role("user");
    message.set_content(request.prompt());
    request.clear_prompt();
  }
  return StreamResponses(flags, request);
}

}  // namespace

CommandHandler DefineGenerateCommand(CLI::App& app) {
  const auto flags = std::make_shared<GenerateFlags>();
  v1::GenerateRequest& fields = flags->request.fields;
  const CLI::Option* const prompt_option = AddPromptFlags(app, fields);
  AddConnectionFlags(app, flags->address, flags->credentials);
  CLI::Option* const json_option =
      app.add_flag("--json", flags->json, "Print each response as a JSON line");
  app.add_flag("--chat", flags->chat,
               "Send the prompt as a user message; --system, --messages and --tools imply this")
      ->excludes("--prompt-token-ids");
  AddConversationFlags(app, flags->request);
  AddToolFlags(app, fields);
  AddGenerationFlags(app, flags->request);
  AddSingleRequestFlags(app, fields, json_option);
  fields.set_max_tokens(kDefaultCommandMaxTokens);
  app.get_option("--max-tokens")->default_str(std::to_string(kDefaultCommandMaxTokens));
  return [flags, prompt_option] { return RunGenerateCommand(*flags, !prompt_option->empty()); };
}

}  // namespace caravan
