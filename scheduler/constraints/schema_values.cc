#include "scheduler/constraints/schema_values.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/status.h"

namespace caravan {
namespace {

// A long double represents every 64-bit integer.
long double GetExactNumber(const OrderedJson& number) { return number.get<long double>(); }

// Returns nullopt if `keyword` applies to `value` but is not checked here.
std::optional<bool> SatisfiesKeyword(const OrderedJson& value, absl::string_view keyword,
                                     const OrderedJson& argument) {
  if (value.is_number()) {
    const long double number = GetExactNumber(value);
    if (keyword == "minimum") return number >= GetExactNumber(argument);
    if (keyword == "maximum") return number <= GetExactNumber(argument);
    if (keyword == "exclusiveMinimum") return number > GetExactNumber(argument);
    if (keyword == "exclusiveMaximum") return number < GetExactNumber(argument);
    if (keyword == "multipleOf") return std::fmod(number, GetExactNumber(argument)) == 0;
    return true;
  }
  if (value.is_string()) {
    if (keyword == "pattern" || keyword == "format") return std::nullopt;
    if (keyword != "minLength" && keyword != "maxLength") return true;
    const long double length = std::ranges::count_if(
        value.get_ref<const std::string&>(), [](char byte) { return (byte & 0xC0) != 0x80; });
    return keyword == "minLength" ? length >= GetExactNumber(argument)
                                  : length <= GetExactNumber(argument);
  }
  if (GetKeywordTypes(keyword) == GetJsonType(value)) return std::nullopt;
  return true;
}

absl::StatusOr<bool> SatisfiesSchema(const OrderedJson& value, const OrderedJson& schema,
                                     SchemaDocument& document) {
  if (!schema.is_object()) return true;
  for (const auto& item : schema.items()) {
    const std::optional<bool> is_satisfied = SatisfiesKeyword(value, item.key(), item.value());
    if (!is_satisfied) {
      return document.CreateError(item.value(), "cannot be enforced together with enum or const");
    }
    if (!*is_satisfied) return false;
  }
  return true;
}

// The types and values that a flattened conjunction generates and accepts.
struct ValueSummary {
  const Conjunction* conjunction;
  int generated_types;
  int accepted_types;
  std::optional<JsonValues> values;
};

absl::StatusOr<ValueSummary> SummarizeValues(const Conjunction& conjunction,
                                             SchemaDocument& document) {
  ASSIGN_OR_RETURN(std::optional<JsonValues> values, ListAllowedValues(conjunction, document));
  if (!values) {
    const int declared_types = conjunction.GetDeclaredTypes();
    const bool has_union = conjunction.FindUnresolvedUnion() != nullptr;
    return ValueSummary{&conjunction, has_union ? declared_types : conjunction.GetGeneratedTypes(),
                        declared_types};
  }
  int types = 0;
  for (const OrderedJson* value : *values) types |= GetJsonType(*value);
  return ValueSummary{&conjunction, types, types, std::move(values)};
}

// True if no value of `generator` is in `acceptor`, based on types and listed values.
absl::StatusOr<bool> HaveDisjointValues(const ValueSummary& generator, const ValueSummary& acceptor,
                                        SchemaDocument& document) {
  const int shared_types = generator.generated_types & acceptor.accepted_types;
  if (shared_types == 0) return true;
  // Equal objects may list their keys in different orders.
  if (!generator.values || !acceptor.values || (shared_types & (kJsonArray | kJsonObject)) != 0) {
    return false;
  }
  RETURN_IF_ERROR(document.ChargeSteps(4 * generator.values->size() * acceptor.values->size()));
  const auto are_equal = [](const OrderedJson* a, const OrderedJson* b) { return *a == *b; };
  return std::ranges::find_first_of(*generator.values, *acceptor.values, are_equal) ==
         generator.values->end();
}

int64_t CountPropertyNames(const Conjunction& conjunction) {
  int64_t count = 0;
  for (const absl::string_view keyword : {"properties", "required"}) {
    for (const OrderedJson* names : conjunction.FindKeyword(keyword)) count += names->size();
  }
  return count;
}

bool CanGenerateProperty(const Conjunction& conjunction, const OrderedJson& name) {
  if (conjunction.FindUnresolvedUnion() != nullptr || FindAdditionalPropertySchemas(conjunction)) {
    return true;
  }
  return std::ranges::any_of(conjunction.FindKeyword("properties"),
                             [&](const OrderedJson* properties) {
                               return properties->contains(name.get_ref<const std::string&>());
                             }) ||
         std::ranges::any_of(conjunction.FindKeyword("required"), [&](const OrderedJson* names) {
           return std::ranges::contains(*names, name);
         });
}

// True if `acceptor` requires a property that `generator` never has, or if a required property of
// `generator` is a discriminator.
absl::StatusOr<bool> HaveDisjointObjects(const Conjunction& generator, const Conjunction& acceptor,
                                         SchemaDocument& document) {
  const int64_t num_names = 32 + CountPropertyNames(generator) + CountPropertyNames(acceptor);
  RETURN_IF_ERROR(document.ChargeSteps(num_names * num_names / 4));
  for (const OrderedJson* names : acceptor.FindKeyword("required")) {
    for (const OrderedJson& name : *names) {
      if (!CanGenerateProperty(generator, name)) return true;
    }
  }
  for (const OrderedJson* names : generator.FindKeyword("required")) {
    for (const OrderedJson& name : *names) {
      const auto& key = name.get_ref<const std::string&>();
      ASSIGN_OR_RETURN(const Conjunction generated_property,
                       document.FlattenSchemas(generator.GetPropertySchemas(key)));
      ASSIGN_OR_RETURN(const Conjunction accepted_property,
                       document.FlattenSchemas(acceptor.GetPropertySchemas(key)));
      ASSIGN_OR_RETURN(ValueSummary generated, SummarizeValues(generated_property, document));
      ASSIGN_OR_RETURN(const ValueSummary accepted, SummarizeValues(accepted_property, document));
      // An unresolved union of `generator` may add schemas to the property.
      generated.generated_types = generated.accepted_types;
      ASSIGN_OR_RETURN(const bool are_disjoint, HaveDisjointValues(generated, accepted, document));
      if (are_disjoint) return true;
    }
  }
  return false;
}

absl::StatusOr<bool> AreExclusive(const ValueSummary& generator, const ValueSummary& acceptor,
                                  SchemaDocument& document) {
  ASSIGN_OR_RETURN(const bool are_disjoint, HaveDisjointValues(generator, acceptor, document));
  const int shared_types = generator.generated_types & acceptor.accepted_types;
  if (are_disjoint || shared_types != kJsonObject || generator.values) return are_disjoint;
  return HaveDisjointObjects(*generator.conjunction, *acceptor.conjunction, document);
}

}  // namespace

absl::StatusOr<std::optional<JsonValues>> ListAllowedValues(const Conjunction& conjunction,
                                                            SchemaDocument& document) {
  std::vector<JsonValues> lists;
  for (const OrderedJson* value : conjunction.FindKeyword("const")) lists.push_back({value});
  for (const OrderedJson* values : conjunction.FindKeyword("enum")) {
    JsonValues& list = lists.emplace_back();
    for (const OrderedJson& value : *values) list.push_back(&value);
  }
  if (lists.empty()) return std::nullopt;

  int64_t num_steps_per_value = 0;
  for (const JsonValues& list : std::span(lists).subspan(1)) num_steps_per_value += 4 * list.size();
  for (const OrderedJson* schema : conjunction.schemas) num_steps_per_value += 50 * schema->size();
  const int types = conjunction.GetDeclaredTypes();
  JsonValues allowed_values;
  for (const OrderedJson* value : lists.front()) {
    const int64_t num_bytes = std::ssize(value->dump());
    RETURN_IF_ERROR(
        document.ChargeSteps(num_steps_per_value + num_bytes * std::ssize(conjunction.schemas)));
    bool is_allowed = (GetJsonType(*value) & types) != 0;
    for (const JsonValues& list : std::span(lists).subspan(1)) {
      is_allowed = is_allowed && std::ranges::any_of(list, [&](const OrderedJson* listed_value) {
                     return *listed_value == *value;
                   });
    }
    for (const OrderedJson* schema : conjunction.schemas) {
      if (!is_allowed) break;
      ASSIGN_OR_RETURN(is_allowed, SatisfiesSchema(*value, *schema, document));
    }
    if (is_allowed) allowed_values.push_back(value);
  }
  return allowed_values;
}

absl::Status CheckBranchesAreExclusive(const OrderedJson& one_of,
                                       std::span<const Conjunction> branches,
                                       SchemaDocument& document) {
  RETURN_IF_ERROR(document.ChargeSteps(4 * branches.size() * branches.size()));
  std::vector<ValueSummary> summaries;
  for (const Conjunction& branch : branches) {
    ASSIGN_OR_RETURN(summaries.emplace_back(), SummarizeValues(branch, document));
  }
  for (int i = 0; i < summaries.size(); ++i) {
    for (int j = 0; j < summaries.size(); ++j) {
      if (i == j) continue;
      ASSIGN_OR_RETURN(const bool are_exclusive,
                       AreExclusive(summaries[i], summaries[j], document));
      if (are_exclusive) continue;
      return document.CreateError(
          one_of,
          absl::StrFormat("cannot be enforced: a value may satisfy both branch %d and branch "
                          "%d. Use anyOf, or add a required const property to each branch",
                          i, j));
    }
  }
  return absl::OkStatus();
}

std::optional<Conjunction> FindAdditionalPropertySchemas(const Conjunction& conjunction) {
  Conjunction additional = {conjunction.FindKeyword("additionalProperties")};
  const bool has_names =
      !conjunction.FindKeyword("properties").empty() || CountPropertyNames(conjunction) > 0;
  const auto is_false = [](const OrderedJson* schema) { return *schema == false; };
  if (additional.schemas.empty() && has_names) return std::nullopt;
  if (std::ranges::any_of(additional.schemas, is_false)) return std::nullopt;
  return additional;
}

}  // namespace caravan
