#pragma once

#include "server/api/openai/field_reader.h"
#include "server/chat/chat_request.h"

namespace caravan {

struct LoadedModel;

// Reads the messages, the tools and the other fields that determine a chat's prompt.
void ReadChatFields(FieldReader& root, const LoadedModel& model, ChatRequest& chat);

}  // namespace caravan
