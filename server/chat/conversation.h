#pragma once

// Validates a ChatRequest, and converts it to the JSON values that a chat template reads.

#include <cstdint>

#include "absl/status/statusor.h"
#include "base/ordered_json.h"
#include "server/chat/chat_request.h"
#include "server/chat/template_traits.h"

namespace caravan {

// The arguments of transformers' apply_chat_template.
struct Conversation {
  OrderedJson messages = OrderedJson::array();
  OrderedJson tools = OrderedJson::array();
  OrderedJson chat_template_kwargs = OrderedJson::object();
};

// Checks the counts and sizes, and returns a bound on the peak memory of BuildConversation.
absl::StatusOr<int64_t> EstimateConversationBytes(const ChatRequest& request);

// Returns INVALID_ARGUMENT, naming the field, if a field is invalid or if the template would drop
// it. The result has the tools only if `includes_tools`.
absl::StatusOr<Conversation> BuildConversation(const ChatRequest& request,
                                               const TemplateTraits& traits, bool includes_tools);

}  // namespace caravan
