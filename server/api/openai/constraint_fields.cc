#include "server/api/openai/constraint_fields.h"

#include <string>

#include "absl/strings/str_cat.h"

namespace caravan {
namespace {

void ReadConstraint(FieldReader field, Constraint::Kind kind,
                    std::optional<Constraint>& constraint) {
  if (field.is_null()) return;
  if (constraint)
    return field.SetError(absl::StrCat("cannot be combined with ", constraint->field));
  constraint = {.kind = kind, .field = field.GetPath()};
  if (kind == Constraint::Kind::kJsonSchema) {
    field.ReadJsonText(constraint->text);
  } else if (kind == Constraint::Kind::kChoices) {
    field.ReadValue(constraint->choices);
  } else if (kind != Constraint::Kind::kJsonObject) {
    field.ReadValue(constraint->text);
  }
}

void ReadResponseFormat(FieldReader& format, std::optional<Constraint>& constraint) {
  std::string type;
  format["type"].RequireValue().ReadValue(type);
  format["type"].RequireOneOf({R"("text")", R"("json_object")", R"("json_schema")"});
  if (type == "json_object") ReadConstraint(format, Constraint::Kind::kJsonObject, constraint);
  if (type != "json_schema") return;
  format["json_schema"].RequireValue().ReadObject([&](FieldReader& definition) {
    // The name and description are annotations, and a schema is always enforced.
    std::string annotation;
    bool is_strict = false;
    definition["name"].ReadValue(annotation);
    definition["description"].ReadValue(annotation);
    definition["strict"].ReadValue(is_strict);
    ReadConstraint(definition["schema"].RequireValue(), Constraint::Kind::kJsonSchema, constraint);
  });
}

void ReadStructuredOutputs(FieldReader& outputs, std::optional<Constraint>& constraint) {
  using enum Constraint::Kind;
  ReadConstraint(outputs["json"], kJsonSchema, constraint);
  ReadConstraint(outputs["regex"], kRegex, constraint);
  ReadConstraint(outputs["grammar"], kGrammar, constraint);
  ReadConstraint(outputs["choice"], kChoices, constraint);
  bool is_json_object = false;
  outputs["json_object"].ReadValue(is_json_object);
  if (is_json_object) ReadConstraint(outputs["json_object"], kJsonObject, constraint);
  // The white space of JSON output is fixed, which satisfies either value.
  outputs["disable_any_whitespace"].RequireOneOf({"false", "true"});
  outputs["disable_additional_properties"].RequireOneOf({"false"});
}

}  // namespace

void ReadConstraintFields(FieldReader& root, std::optional<Constraint>& constraint) {
  using enum Constraint::Kind;
  root["response_format"].ReadObject(
      [&](FieldReader& format) { ReadResponseFormat(format, constraint); });
  root["structured_outputs"].ReadObject(
      [&](FieldReader& outputs) { ReadStructuredOutputs(outputs, constraint); });
  ReadConstraint(root["guided_json"], kJsonSchema, constraint);
  ReadConstraint(root["guided_regex"], kRegex, constraint);
  ReadConstraint(root["guided_grammar"], kGrammar, constraint);
  ReadConstraint(root["guided_choice"], kChoices, constraint);
}

}  // namespace caravan
