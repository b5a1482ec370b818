#pragma once

// The analyses of a flattened conjunction that concern individual values.

#include <optional>
#include <span>
#include <vector>

#include "scheduler/constraints/schema_document.h"

namespace caravan {

using JsonValues = std::vector<const OrderedJson*>;

// Returns the values of enum and const that satisfy all of the conjunction's keywords, or nullopt
// if it has neither. Fails if a keyword cannot be checked against a value of enum or const.
absl::StatusOr<std::optional<JsonValues>> ListAllowedValues(const Conjunction& conjunction,
                                                            SchemaDocument& document);

// A grammar can enforce oneOf only as anyOf. Fails unless no value that is generated for one of the
// flattened `branches` of the array `one_of` can satisfy another.
absl::Status CheckBranchesAreExclusive(const OrderedJson& one_of,
                                       std::span<const Conjunction> branches,
                                       SchemaDocument& document);

// Returns the schemas of the properties that are generated beyond those of `properties` and
// `required`, or nullopt if there are none.
std::optional<Conjunction> FindAdditionalPropertySchemas(const Conjunction& conjunction);

}  // namespace caravan
