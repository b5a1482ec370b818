#include "scheduler/constraints/schema_document.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr int64_t kMaxSchemaSteps = 50'000'000;
constexpr int kMaxConjunctionSize = 64;

int ParseTypeNames(const OrderedJson& names) {
  if (names.is_array()) {
    int types = 0;
    for (const OrderedJson& name : names) {
      if (!name.is_string() || ParseTypeNames(name) == 0) return 0;
      types |= ParseTypeNames(name);
    }
    return types;
  }
  constexpr std::array<std::pair<absl::string_view, int>, 7> kTypes = {{{"null", kJsonNull},
                                                                        {"boolean", kJsonBoolean},
                                                                        {"integer", kJsonInteger},
                                                                        {"number", kJsonNumber},
                                                                        {"string", kJsonString},
                                                                        {"array", kJsonArray},
                                                                        {"object", kJsonObject}}};
  for (const auto& [name, types] : kTypes) {
    if (names.is_string() && names.get_ref<const std::string&>() == name) return types;
  }
  return 0;
}

// The form that a keyword's value must have.
struct ValueForm {
  absl::string_view description;
  bool (*matches)(const OrderedJson& value);
};

bool IsSchema(const OrderedJson& value) { return value.is_object() || value.is_boolean(); }

constexpr ValueForm kAnyForm = {"", [](const OrderedJson&) { return true; }};
constexpr ValueForm kSchemaForm = {"an object or a boolean", IsSchema};
constexpr ValueForm kItemsForm = {"a schema or an array of schemas", [](const OrderedJson& value) {
                                    return IsSchema(value) || value.is_array();
                                  }};
constexpr ValueForm kListForm = {"an array that is not empty", [](const OrderedJson& value) {
                                   return value.is_array() && !value.empty();
                                 }};
constexpr ValueForm kObjectForm = {"an object",
                                   [](const OrderedJson& value) { return value.is_object(); }};
constexpr ValueForm kStringForm = {"a string",
                                   [](const OrderedJson& value) { return value.is_string(); }};
constexpr ValueForm kBooleanForm = {"a boolean",
                                    [](const OrderedJson& value) { return value.is_boolean(); }};
constexpr ValueForm kNumberForm = {"a number",
                                   [](const OrderedJson& value) { return value.is_number(); }};
constexpr ValueForm kCountForm = {"an integer of 0 or more", [](const OrderedJson& value) {
                                    return GetJsonType(value) == kJsonInteger &&
                                           value.get<double>() >= 0;
                                  }};
constexpr ValueForm kNamesForm = {"an array of strings", [](const OrderedJson& value) {
                                    return value.is_array() &&
                                           std::ranges::all_of(value, &OrderedJson::is_string);
                                  }};
constexpr ValueForm kTypeForm = {
    "null, boolean, integer, number, string, array or object, or an array of those names",
    [](const OrderedJson& value) { return ParseTypeNames(value) != 0; }};

struct Keyword {
  absl::string_view name;
  const ValueForm* form = &kAnyForm;
  int implied_types = 0;
};

constexpr auto kKeywords = std::to_array<Keyword>({
    {"type", &kTypeForm},
    {"enum", &kListForm},
    {"const"},
    {"$ref", &kStringForm},
    {"allOf", &kListForm},
    {"anyOf", &kListForm},
    {"oneOf", &kListForm},
    {"properties", &kObjectForm, kJsonObject},
    {"required", &kNamesForm, kJsonObject},
    {"additionalProperties", &kSchemaForm, kJsonObject},
    {"propertyNames", &kSchemaForm, kJsonObject},
    {"minProperties", &kCountForm, kJsonObject},
    {"maxProperties", &kCountForm, kJsonObject},
    {"items", &kItemsForm, kJsonArray},
    {"prefixItems", &kListForm, kJsonArray},
    {"additionalItems", &kSchemaForm, kJsonArray},
    {"minItems", &kCountForm, kJsonArray},
    {"maxItems", &kCountForm, kJsonArray},
    {"uniqueItems", &kBooleanForm, kJsonArray},
    {"minLength", &kCountForm, kJsonString},
    {"maxLength", &kCountForm, kJsonString},
    {"pattern", &kStringForm, kJsonString},
    {"format", &kStringForm, kJsonString},
    {"minimum", &kNumberForm, kJsonNumber},
    {"maximum", &kNumberForm, kJsonNumber},
    {"exclusiveMinimum", &kNumberForm, kJsonNumber},
    {"exclusiveMaximum", &kNumberForm, kJsonNumber},
    {"multipleOf", &kNumberForm, kJsonNumber},
});

// Keywords that restrict no value.
constexpr auto kAnnotations = std::to_array<absl::string_view>(
    {"$comment", "$defs", "$schema", "contentEncoding", "contentMediaType", "default",
     "definitions", "deprecated", "description", "discriminator", "example", "examples", "nullable",
     "readOnly", "title", "writeOnly"});

const Keyword* FindSupportedKeyword(absl::string_view name) {
  const auto* const keyword = std::ranges::find(kKeywords, name, &Keyword::name);
  return keyword == kKeywords.end() ? nullptr : keyword;
}

// Returns the JSON pointer from `value` to `target`.
std::optional<std::string> FindJsonPointer(const OrderedJson& value, const OrderedJson& target) {
  if (&value == &target) return "";
  if (!value.is_structured()) return std::nullopt;
  for (const auto& item : value.items()) {
    if (const std::optional<std::string> suffix = FindJsonPointer(item.value(), target)) {
      return absl::StrCat("/", absl::StrReplaceAll(item.key(), {{"~", "~0"}, {"/", "~1"}}),
                          *suffix);
    }
  }
  return std::nullopt;
}

std::string DecodePointerToken(absl::string_view token) {
  std::string decoded;
  for (size_t i = 0; i < token.size(); ++i) {
    int byte = 0;
    const bool is_escape = token[i] == '%' && i + 2 < token.size() &&
                           absl::SimpleHexAtoi(token.substr(i + 1, 2), &byte);
    decoded += is_escape ? static_cast<char>(byte) : token[i];
    if (is_escape) i += 2;
  }
  return absl::StrReplaceAll(decoded, {{"~1", "/"}, {"~0", "~"}});
}

}  // namespace

int GetJsonType(const OrderedJson& value) {
  if (value.is_number()) {
    return std::trunc(value.get<double>()) == value.get<double>() ? kJsonInteger : kJsonFraction;
  }
  if (value.is_structured()) return value.is_array() ? kJsonArray : kJsonObject;
  if (value.is_string()) return kJsonString;
  return value.is_boolean() ? kJsonBoolean : kJsonNull;
}

int GetKeywordTypes(absl::string_view keyword) {
  const Keyword* const supported_keyword = FindSupportedKeyword(keyword);
  return supported_keyword == nullptr ? 0 : supported_keyword->implied_types;
}

std::vector<const OrderedJson*> Conjunction::FindKeyword(absl::string_view keyword) const {
  const std::string key(keyword);
  std::vector<const OrderedJson*> values;
  for (const OrderedJson* schema : schemas) {
    if (const auto value = schema->find(key); value != schema->end()) values.push_back(&*value);
  }
  return values;
}

int Conjunction::GetDeclaredTypes() const {
  if (std::ranges::any_of(schemas, [](const OrderedJson* schema) { return *schema == false; })) {
    return 0;
  }
  int types = kAllJsonTypes;
  for (const OrderedJson* names : FindKeyword("type")) types &= ParseTypeNames(*names);
  return types;
}

int Conjunction::GetImpliedTypes() const {
  int types = 0;
  for (const OrderedJson* schema : schemas) {
    if (!schema->is_object()) continue;
    for (const auto& item : schema->items()) types |= GetKeywordTypes(item.key());
  }
  return types;
}

int Conjunction::GetGeneratedTypes() const {
  const int implied_types = FindKeyword("type").empty() ? GetImpliedTypes() : 0;
  return GetDeclaredTypes() & (implied_types == 0 ? kAllJsonTypes : implied_types);
}

const OrderedJson* Conjunction::FindUnresolvedUnion() const {
  for (const absl::string_view keyword : {"anyOf", "oneOf"}) {
    for (const OrderedJson* branches : FindKeyword(keyword)) {
      if (!std::ranges::contains(resolved_unions, branches)) return branches;
    }
  }
  return nullptr;
}

Conjunction Conjunction::GetPropertySchemas(const std::string& name) const {
  Conjunction property;
  for (const OrderedJson* schema : schemas) {
    const auto properties = schema->find("properties");
    if (properties != schema->end() && properties->contains(name)) {
      property.schemas.push_back(&properties->at(name));
    } else if (schema->contains("additionalProperties")) {
      property.schemas.push_back(&schema->at("additionalProperties"));
    }
  }
  return property;
}

absl::Status SchemaDocument::ChargeSteps(int64_t num_steps) {
  num_steps_ += num_steps;
  if (num_steps_ <= kMaxSchemaSteps) return absl::OkStatus();
  return InvalidArgument("the schema is too complex: its translation exceeds %d steps",
                         kMaxSchemaSteps);
}

absl::Status SchemaDocument::CreateError(const OrderedJson& value,
                                         absl::string_view message) const {
  return InvalidArgument("#%.512s %s", FindJsonPointer(root_, value).value_or(""), message);
}

absl::Status SchemaDocument::CheckKeywords(const OrderedJson& schema) const {
  if (!IsSchema(schema)) {
    return CreateError(schema, absl::StrCat("has the JSON type ", schema.type_name(),
                                            ", but a schema is an object or a boolean"));
  }
  if (schema.is_boolean()) return absl::OkStatus();
  for (const auto& item : schema.items()) {
    const absl::string_view name = item.key();
    // A nested $id would change the base of references.
    if (std::ranges::contains(kAnnotations, name) || absl::StartsWith(name, "x-") ||
        (name == "$id" && &schema == &root_)) {
      continue;
    }
    const Keyword* const keyword = FindSupportedKeyword(name);
    if (keyword == nullptr) {
      return CreateError(
          item.value(),
          absl::StrFormat("cannot be enforced: the keyword %.64s is not supported", name));
    }
    if (!keyword->form->matches(item.value())) {
      return CreateError(item.value(), absl::StrFormat("is %.64s, but must be %s",
                                                       item.value().dump(-1, ' ', true),
                                                       keyword->form->description));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const OrderedJson*> SchemaDocument::ResolveReference(const OrderedJson& reference) {
  const auto& uri = reference.get_ref<const std::string&>();
  if (uri == "#") return &root_;
  if (!uri.starts_with("#/")) {
    return CreateError(
        reference, absl::StrFormat("is \"%.128s\", but must be \"#\" or start with \"#/\"", uri));
  }
  const OrderedJson* target = &root_;
  for (const absl::string_view token : absl::StrSplit(absl::string_view(uri).substr(2), '/')) {
    RETURN_IF_ERROR(ChargeSteps(2 * target->size() + token.size()));
    const std::string key = DecodePointerToken(token);
    size_t index = 0;
    if (target->is_array() && absl::SimpleAtoi(key, &index) && index < target->size()) {
      target = &target->at(index);
    } else if (target->contains(key)) {
      target = &target->at(key);
    } else {
      return CreateError(reference, absl::StrFormat("is \"%.128s\", which does not exist", uri));
    }
  }
  return target;
}

absl::StatusOr<Conjunction> SchemaDocument::FlattenSchemas(Conjunction conjunction) {
  // Covers the searches for every keyword that the callers make in one schema.
  constexpr int kStepsPerKey = 100;
  std::vector<const OrderedJson*> pending_schemas = std::exchange(conjunction.schemas, {});
  for (size_t i = 0; i < pending_schemas.size(); ++i) {
    const OrderedJson& schema = *pending_schemas[i];
    RETURN_IF_ERROR(ChargeSteps(kStepsPerKey * (schema.size() + 2)));
    if (std::ranges::contains(conjunction.schemas, &schema)) continue;
    if (conjunction.schemas.size() == kMaxConjunctionSize) {
      return CreateError(schema, absl::StrCat("is combined with more than ", kMaxConjunctionSize,
                                              " schemas through $ref, allOf, anyOf and oneOf"));
    }
    conjunction.schemas.push_back(&schema);
    if (checked_schemas_.insert(&schema).second) RETURN_IF_ERROR(CheckKeywords(schema));
    if (schema.contains("$ref")) {
      ASSIGN_OR_RETURN(pending_schemas.emplace_back(), ResolveReference(schema.at("$ref")));
    }
    if (!schema.contains("allOf")) continue;
    for (const OrderedJson& term : schema.at("allOf")) pending_schemas.push_back(&term);
  }
  return conjunction;
}

}  // namespace caravan
