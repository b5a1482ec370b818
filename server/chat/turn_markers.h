#pragma once

#include <set>

#include "base/ids.h"
#include "model/tokenizer/tokenizer.h"
#include "server/chat/template/template.h"

namespace caravan {

// Returns the added tokens with which `compiled_template` delimits messages, although the tokenizer
// does not mark them special. Examples are DeepSeek's <｜User｜> and Qwen3's <tool_response>.
//
// Markup that the model generates, such as <think> and <tool_call>, is not a turn marker: in an
// assistant message, such a tag must encode to the id that was generated.
std::set<TokenId> DetectTurnMarkers(const jinja::Template& compiled_template,
                                    const Tokenizer& tokenizer);

}  // namespace caravan
