#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ordered_json.h"

namespace caravan {

// A set of JSON types. The type "number" is kJsonInteger | kJsonFraction.
enum JsonTypes : uint8_t {
  kJsonNull = 1,
  kJsonBoolean = 2,
  kJsonInteger = 4,
  kJsonFraction = 8,
  kJsonString = 16,
  kJsonArray = 32,
  kJsonObject = 64,
  kJsonNumber = kJsonInteger | kJsonFraction,
  kAllJsonTypes = 127,
};

// A number without a fractional part is an integer.
int GetJsonType(const OrderedJson& value);

// Returns the types that `keyword` restricts, or 0 if it is not specific to a type.
int GetKeywordTypes(absl::string_view keyword);

// Schemas that one value must all satisfy. The pointers are into one SchemaDocument.
struct Conjunction {
  // Returns the value of `keyword` in each schema that has it.
  std::vector<const OrderedJson*> FindKeyword(absl::string_view keyword) const;

  // The types that the `type` keywords allow. 0 if a schema is `false`.
  int GetDeclaredTypes() const;
  // The types that the other keywords restrict.
  int GetImpliedTypes() const;
  // The types to generate. Without `type`, they are the implied types, if there are any.
  int GetGeneratedTypes() const;

  // Returns the array of the first anyOf or oneOf that is not in resolved_unions, or null.
  const OrderedJson* FindUnresolvedUnion() const;

  // The schemas of the property `name`.
  Conjunction GetPropertySchemas(const std::string& name) const;

  auto operator<=>(const Conjunction&) const = default;

  std::vector<const OrderedJson*> schemas;
  // The anyOf and oneOf arrays of which `schemas` already has a branch.
  std::vector<const OrderedJson*> resolved_unions;
};

// A parsed JSON schema. It resolves references, checks keywords, and limits the work on it.
class SchemaDocument {
 public:
  explicit SchemaDocument(OrderedJson root) : root_(std::move(root)) {}
  SchemaDocument(const SchemaDocument&) = delete;
  SchemaDocument& operator=(const SchemaDocument&) = delete;

  const OrderedJson& root() const { return root_; }

  // Appends the schemas that $ref and allOf imply. Fails unless every keyword of every schema of
  // the result is supported and well formed.
  absl::StatusOr<Conjunction> FlattenSchemas(Conjunction conjunction);

  // Counts steps of about one comparison each. Fails once the total exceeds kMaxSchemaSteps.
  absl::Status ChargeSteps(int64_t num_steps);

  // INVALID_ARGUMENT: "PATH MESSAGE". The JSON pointer of a keyword's value ends with the keyword.
  absl::Status CreateError(const OrderedJson& value, absl::string_view message) const;

 private:
  absl::Status CheckKeywords(const OrderedJson& schema) const;
  absl::StatusOr<const OrderedJson*> ResolveReference(const OrderedJson& reference);

  const OrderedJson root_;
  absl::flat_hash_set<const OrderedJson*> checked_schemas_;
  int64_t num_steps_ = 0;
};

}  // namespace caravan
