#pragma once

#include <optional>

#include "scheduler/constraints/constraint.h"
#include "server/api/openai/field_reader.h"

namespace caravan {

// Reads `response_format`, and vLLM's `structured_outputs` and older `guided_*` fields. At most one
// of them may constrain the output.
void ReadConstraintFields(FieldReader& root, std::optional<Constraint>& constraint);

}  // namespace caravan
