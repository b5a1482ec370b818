#pragma once

#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/statusor.h"
#include "caravan/v1/inference.pb.h"

namespace caravan {

// The parsed flags of a GenerateRequest. A field whose flag is absent stays unset, so that the
// server's default applies.
struct RequestFlags {
  v1::GenerateRequest fields;
  std::vector<std::string> logit_bias_entries;  // Each is ID=BIAS.
  std::optional<std::string> system_prompt;
};

// Adds the positional PROMPT and --prompt-token-ids, which exclude each other. Returns PROMPT.
CLI::Option* AddPromptFlags(CLI::App& app, v1::GenerateRequest& request);

// Adds the length, stop, sampling, constraint and scheduling flags.
void AddGenerationFlags(CLI::App& app, RequestFlags& flags);

// Adds the flags that apply to one request but not to a chat. The log-probability flags require
// `json_option`, because text output cannot show them.
void AddSingleRequestFlags(CLI::App& app, v1::GenerateRequest& request, CLI::Option* json_option);

// Adds --system, --messages and --chat-template-kwargs.
void AddConversationFlags(CLI::App& app, RequestFlags& flags);

void AddToolFlags(CLI::App& app, v1::GenerateRequest& request);

// Returns `flags.fields` with the logit biases and the system prompt.
absl::StatusOr<v1::GenerateRequest> BuildRequest(const RequestFlags& flags);

}  // namespace caravan
