#pragma once

#include "absl/status/status.h"
#include "caravan/v1/inference.pb.h"
#include "cli/client/connection.h"

namespace caravan {

// Sends each message of standard input with the preceding conversation, and streams the reply to
// standard output. `initial_request` has the parameters of every request, and the messages that
// start the conversation.
//
// On a terminal, SIGINT stops a reply, and the chat continues after an error that affects only one
// request. Otherwise the first error ends the chat.
absl::Status RunChatSession(const ClientConnection& connection,
                            const v1::GenerateRequest& initial_request);

}  // namespace caravan
