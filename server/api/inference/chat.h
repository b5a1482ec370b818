#pragma once

#include "absl/status/statusor.h"
#include "caravan/v1/inference.pb.h"
#include "server/chat/chat_request.h"

namespace caravan {

// An error is INVALID_ARGUMENT, for a field that has no protocol-neutral form.
absl::StatusOr<ChatRequest> TranslateChatFields(const v1::GenerateRequest& request);
absl::StatusOr<ChatRequest> TranslateChatFields(const v1::TokenizeRequest& request);

}  // namespace caravan
