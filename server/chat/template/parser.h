#pragma once

#include "absl/strings/string_view.h"
#include "server/chat/template/syntax_tree.h"

namespace caravan::jinja {

// Throws on a syntax error or an unsupported construct. The nodes are in the arena of `sandbox`.
Program ParseProgram(Sandbox& sandbox, absl::string_view source);

}  // namespace caravan::jinja
