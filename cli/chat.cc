#include <memory>
#include <random>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "base/status.h"
#include "cli/chat/chat_session.h"
#include "cli/commands.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/request_flags.h"
#include "cli/flags/server_flags.h"
#include "cli/support/model_loading.h"

namespace caravan {
namespace {

struct ChatFlags {
  std::string address;
  ClientCredentials credentials;
  RequestFlags request;
  EngineOptions engine;
};

std::string GenerateApiKey() {
  std::random_device device;
  return absl::StrFormat("%08x%08x%08x%08x", device(), device(), device(), device());
}

absl::Status RunChatCommand(const ChatFlags& flags, bool has_model) {
  ASSIGN_OR_RETURN(const v1::GenerateRequest request, BuildRequest(flags.request));
  if (!has_model) {
    return RunChatSession(ClientConnection(flags.address, flags.credentials), request);
  }
  // The key excludes other local users. It also closes the control port, whose KV events would
  // contain the conversation.
  const std::string api_key = GenerateApiKey();
  SecurityConfig security;
  security.client.api_keys = ApiKeyTable(security.client.port_name, {{.key = api_key}});
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                   StartLoopbackServer(flags.engine, std::move(security)));
  return RunChatSession(ClientConnection(server->addresses().client, {.api_key = api_key}),
                        request);
}

}  // namespace

CommandHandler DefineChatCommand(CLI::App& app) {
  const auto flags = std::make_shared<ChatFlags>();
  AddConnectionFlags(app, flags->address, flags->credentials);
  const size_t connection_options_end = app.get_options().size();
  AddConversationFlags(app, flags->request);
  AddGenerationFlags(app, flags->request);
  const size_t engine_options_begin = app.get_options().size();
  AddEngineFlags(app, flags->engine);

  CLI::Option* const model_option = app.get_option("--model")->default_str("")->description(
      "Load this model directory or Hugging Face repository id instead of using a server");
  for (size_t index = 0; CLI::Option* const option : app.get_options()) {
    if (index < connection_options_end && option != app.get_help_ptr()) {
      option->excludes(model_option);
    } else if (index >= engine_options_begin && option != model_option) {
      option->needs(model_option)->group("Options for MODEL");
    }
    ++index;
  }
  return [flags, model_option] { return RunChatCommand(*flags, !model_option->empty()); };
}

}  // namespace caravan
