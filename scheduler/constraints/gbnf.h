#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "scheduler/constraints/grammar_builder.h"

namespace caravan {

// Adds the rules of the GBNF grammar `text`, which must be valid UTF-8. Returns the rule named
// root.
absl::StatusOr<ExpressionId> AddGbnfGrammar(absl::string_view text, GrammarBuilder& builder);

}  // namespace caravan
