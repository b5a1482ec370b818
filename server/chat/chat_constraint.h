#pragma once

#include <optional>

#include "scheduler/constraints/constraint.h"
#include "server/chat/chat_request.h"
#include "server/chat/parsers/chat_output_parser.h"

namespace caravan {

// Returns the constraint on a chat's whole output, or nullopt if there is none. It combines the
// reasoning block, the calls that `tool_choice` and `strict` enforce, and `content_constraint`.
// `request` must be valid.
std::optional<Constraint> BuildChatConstraint(const ChatRequest& request,
                                              const ChatOutputOptions& output_options,
                                              const std::optional<Constraint>& content_constraint);

}  // namespace caravan
