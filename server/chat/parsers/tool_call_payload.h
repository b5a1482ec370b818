#pragma once

#include <vector>

#include "absl/strings/string_view.h"
#include "server/chat/chat_request.h"

namespace caravan {

// Parses the text that follows a start marker: `header`, which may be empty, and then `value`,
// which a BracketScanner has accepted. Returns no call if any part is malformed. Each call has a
// valid name, the model's text of a JSON object as its arguments, and the model's id if it wrote
// one.
std::vector<ToolCall> ParseToolCallPayload(absl::string_view start_marker, absl::string_view header,
                                           absl::string_view value);

}  // namespace caravan
