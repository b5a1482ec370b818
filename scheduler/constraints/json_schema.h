#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "scheduler/constraints/json_grammar.h"

namespace caravan {

// Adds a grammar that matches only JSON that satisfies `schema_text`. A keyword that it cannot
// enforce is an error that has the keyword's path.
//
// xgrammar's own converter is not used, because it drops keywords: the siblings of $ref, enum and
// anyOf, all but one term of allOf, minLength or maxLength with pattern, and others.
absl::StatusOr<ExpressionId> AddJsonSchema(absl::string_view schema_text,
                                           JsonGrammar& json_grammar);

}  // namespace caravan
