#pragma once

#include <optional>
#include <span>

#include "absl/strings/string_view.h"
#include "scheduler/constraints/grammar_builder.h"
#include "scheduler/constraints/regex.h"

namespace caravan {

// Adds JSON's syntax to a grammar. The only white space is one space after each comma and colon, so
// a model cannot fill its output with white space, and more of its tokens are forced.
class JsonGrammar {
 public:
  struct Property {
    absl::string_view name;
    ExpressionId value;
    bool is_required;
  };

  // Properties other than the declared ones.
  struct AdditionalProperties {
    ExpressionId name;
    ExpressionId value;
    int min_count = 0;
    int max_count = kUnboundedCount;
  };

  // `builder` must outlive this object.
  explicit JsonGrammar(GrammarBuilder& builder);

  GrammarBuilder& builder() { return builder_; }
  ExpressionId any_value() const { return any_value_; }
  ExpressionId any_object() const { return any_object_; }
  ExpressionId any_string() const { return any_string_; }
  ExpressionId any_integer() const { return any_integer_; }
  ExpressionId any_number() const { return any_number_; }

  // A string whose content matches `regex`.
  ExpressionId AddString(const Regex& regex);

  // A string that is none of `names`.
  ExpressionId AddOtherName(std::span<const absl::string_view> names);

  // `prefix`, then `min_count` to `max_count` of `item`.
  ExpressionId AddArray(std::span<const ExpressionId> prefix, ExpressionId item, int min_count,
                        int max_count);

  // `properties` in their order, then the additional ones.
  ExpressionId AddObject(std::span<const Property> properties,
                         const std::optional<AdditionalProperties>& additional_properties);

 private:
  ExpressionId AddStringCharacter(const CharacterSet& characters);
  ExpressionId AddOtherNameSuffix(std::span<const absl::string_view> suffixes, int depth);
  // `min_count` to `max_count` of `element`, separated by commas.
  ExpressionId AddList(ExpressionId element, int min_count, int max_count);
  // Like AddList, with a comma before each element.
  ExpressionId AddListSuffix(ExpressionId element, int min_count, int max_count);

  GrammarBuilder& builder_;
  const ExpressionId quote_;
  const ExpressionId comma_;
  const ExpressionId string_suffix_;  // Everything after the opening quote.
  const ExpressionId any_string_;
  const ExpressionId any_integer_;
  const ExpressionId any_number_;
  const ExpressionId any_object_;
  const ExpressionId any_value_;
};

// Returns the regular expression for a value of JSON Schema's `format`, or nullopt if it is
// unknown.
std::optional<std::string> FindFormatPattern(absl::string_view format);

}  // namespace caravan
