#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/scheduler/constraints/language_expectations.h"

namespace caravan {
namespace {

void ExpectSchemaLanguage(const std::string& schema, const std::vector<std::string>& accepted,
                          const std::vector<std::string>& rejected) {
  ExpectLanguage({Constraint::Kind::kJsonSchema, schema}, accepted, rejected);
}

void ExpectSchemaError(const std::string& schema, const std::string& message) {
  ExpectTranslationError({Constraint::Kind::kJsonSchema, schema}, message);
}

TEST(JsonSchemaTest, AnyObjectHasFixedWhiteSpaceAndValidStrings) {
  ExpectLanguage({Constraint::Kind::kJsonObject},
                 {"{}", R"({"a": [1, -2.5e3, {"b": null}], "é\n\u00e9": true})"},
                 {"[]", "1", " {}", "{} ", "{ }", R"({"a":  1})", "{\"a\":\n1}", R"({"a": 01})",
                  R"({"a": 1e999})", "{\"a\nb\": 1}", R"({"\ud800": 1})", R"({"a": 1,})"});
}

TEST(JsonSchemaTest, PropertiesFollowTheSchemaOrderAndOptionalPropertiesMayBeOmitted) {
  ExpectSchemaLanguage(
      R"({"properties": {"z": {"const": 1}, "y\"": {"const": 2}, "x": {"const": 3}, "w": {"const": 4},
          "v": false}, "required": ["x"]})",
      {R"({"x": 3})", R"({"z": 1, "x": 3})", R"({"y\"": 2, "x": 3, "w": 4})",
       R"({"z": 1, "y\"": 2, "x": 3, "w": 4})"},
      {"{}", R"({"z": 1})", R"({"x": 3, "z": 1})", R"({, "x": 3})", R"({"x": 3, "u": 5})",
       R"({"x": 3, "v": 5})"});
  ExpectSchemaLanguage(R"({"properties": {"a": {}, "b": {}}})",
                       {"{}", R"({"b": 1})", R"({"a": 1, "b": 1})"}, {R"({, "b": 1})"});
  ExpectSchemaLanguage(R"({"type": "object", "required": ["a"]})", {R"({"a": []})"}, {"{}"});
  ExpectSchemaLanguage(R"({"type": "object", "properties": {}})", {"{}"}, {R"({"a": 1})"});
}

TEST(JsonSchemaTest, AnAdditionalPropertyCannotRepeatADeclaredName) {
  ExpectSchemaLanguage(
      R"({"properties": {"age": {"type": "integer"}, "a": {"type": "null"}},
          "additionalProperties": {"type": "boolean"}, "maxProperties": 4})",
      {R"({"age": 1, "ab": true})", R"({"": true, "other": false})"},
      {R"({"age": 1, "age": true})", R"({"a": true})", R"({"\u0061": true})", R"({"b": 1})",
       R"({"b": true, "c": true, "d": true})"});
  ExpectSchemaLanguage(
      R"({"type": "object", "propertyNames": {"pattern": "^[a-c]$"}, "minProperties": 1})",
      {R"({"a": 1, "c": "x"})"}, {"{}", R"({"d": 1})"});
}

TEST(JsonSchemaTest, ArraysHaveBoundedLengthsAndPrefixes) {
  ExpectSchemaLanguage(R"({"items": {"const": 1}, "minItems": 2, "maxItems": 3})",
                       {"[1, 1]", "[1, 1, 1]"}, {"[]", "[1]", "[1, 1, 1, 1]", "[1, 2]"});
  ExpectSchemaLanguage(R"({"prefixItems": [{"const": 1}, {"const": 2}]})", {"[1, 2]"},
                       {"[2, 1]", "[1, 2, 3]"});
  ExpectSchemaLanguage(
      R"({"items": [{"const": 1}], "additionalItems": {"const": 2}, "maxItems": 3})",
      {"[1]", "[1, 2, 2]"}, {"[1, 1]", "[1, 2, 2, 2]"});
  ExpectSchemaLanguage(R"({"type": "array", "items": false})", {"[]"}, {"[1]"});
}

TEST(JsonSchemaTest, StringLengthsCountCharactersAndCombineWithPatterns) {
  ExpectSchemaLanguage(R"({"minLength": 2, "maxLength": 3})", {R"("ab")", R"("é中😀")"},
                       {R"("é")", R"("abcd")", R"("\n")", "\"a\t\"", "\"\xED\xA0\x80z\""});
  ExpectSchemaLanguage(R"({"pattern": "^x[a-z]+$", "minLength": 3, "maxLength": 4})",
                       {R"("xab")", R"("xabc")"}, {R"("xa")", R"("xabcd")"});
  ExpectSchemaLanguage(R"({"pattern": "^a|b$|cd"})", {R"("ax")", R"("xb")", R"("xcdx")"},
                       {R"("xa")", R"("bx")", R"("c")"});
  ExpectSchemaLanguage(R"({"pattern": "^\"\\\\\n.$"})", {R"("\"\\\nx")"}, {R"("\"\\\n"")"});
  ExpectSchemaLanguage(R"({"format": "uri", "minLength": 1, "maxLength": 2083})",
                       {R"("https://www.example.com/a?b=c")"}, {R"("example")"});
}

TEST(JsonSchemaTest, AHostnameHasNoLabelAboveTheLimitOfDns) {
  ExpectSchemaLanguage(R"({"format": "hostname"})", {R"("a-b.example.org")"},
                       {"\"" + std::string(64, 'a') + ".org\"", R"("-a.org")"});
}

TEST(JsonSchemaTest, ADateMustExist) {
  ExpectSchemaLanguage(
      R"({"format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("1999-12-31")"},
      {R"("2023-02-29")", R"("1900-02-29")", R"("2024-04-31")", R"("2024-13-01")"});
}

TEST(JsonSchemaTest, IntegerBoundsAndDivisorsAreExact) {
  for (const auto [minimum, maximum, divisor] : std::vector<std::array<int, 3>>{{-125, 1203, 1},
                                                                                {7, 7, 1},
                                                                                {0, 99, 1},
                                                                                {-1000, -19, 1},
                                                                                {-1200, 1100, 2},
                                                                                {-30, 900, 150}}) {
    const auto grammar = CompileTestConstraint(
        {Constraint::Kind::kJsonSchema,
         absl::StrFormat(
             R"({"type": "integer", "minimum": %d, "exclusiveMaximum": %g, "multipleOf": %d})",
             minimum, maximum + 0.5, divisor)});
    ASSERT_OK(grammar);
    for (int value = -1300; value <= 1300; ++value) {
      ASSERT_EQ(MatchesText(**grammar, absl::StrCat(value)),
                value >= minimum && value <= maximum && value % divisor == 0)
          << value << " with the minimum " << minimum;
    }
  }
  ExpectSchemaLanguage(
      R"({"type": "integer", "maximum": 18446744073709551615, "exclusiveMinimum": -1})",
      {"0", "18446744073709551615"}, {"-0", "-1", "00", "18446744073709551616"});
  ExpectSchemaLanguage(R"({"type": "number", "multipleOf": 97})", {"0", "-97", "97097"},
                       {"98", "9.7"});
}

TEST(JsonSchemaTest, NumberBoundsAreEnforcedAfterConversionToDouble) {
  const auto grammar = CompileTestConstraint(
      {Constraint::Kind::kJsonSchema, R"({"exclusiveMinimum": -1.25, "maximum": 10.07})"});
  ASSERT_OK(grammar);
  for (int hundredths = -200; hundredths <= 1200; ++hundredths) {
    ASSERT_EQ(MatchesText(**grammar, absl::StrCat(hundredths / 100.0)),
              hundredths > -125 && hundredths <= 1007)
        << hundredths;
  }
  ExpectSchemaLanguage(R"({"exclusiveMinimum": 0, "exclusiveMaximum": 1000})",
                       {"0.000000000000001", "999.999999999999", "1.0"},
                       {"0", "0.0", "-0.5", "999.999999999999999", "1000", "1e1", "1."});
}

TEST(JsonSchemaTest, SiblingKeywordsAllApply) {
  ExpectSchemaLanguage(R"({"type": "integer", "enum": [1, 2.5, "a", 7, 8], "maximum": 7})",
                       {"1", "7"}, {"2.5", "\"a\"", "8"});
  ExpectSchemaLanguage(R"({"$ref": "#/$defs/a~1b%20c", "maximum": 5,
                           "$defs": {"a/b c": {"type": "integer", "minimum": 3}}})",
                       {"3", "5"}, {"2", "6", "4.5"});
  ExpectSchemaLanguage(R"({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 1})",
                       {"null", "\"a\""}, {"\"ab\""});
  ExpectSchemaLanguage(
      R"({"allOf": [{"properties": {"a": {"minimum": 1}}, "required": ["a"]},
                    {"properties": {"a": {"maximum": 2}, "b": {"const": 0}}, "required": ["b"]}]})",
      {R"({"a": 2, "b": 0})"}, {R"({"a": 2})", R"({"a": 3, "b": 0})", R"({"a": 0, "b": 0})"});
  ExpectSchemaLanguage(
      R"({"allOf": [{"properties": {"a": {}}, "additionalProperties": false}, {"properties": {"b": {}}}]})",
      {R"({"a": 1})"}, {R"({"a": 1, "b": 1})"});
}

TEST(JsonSchemaTest, ReferencesMayBeRecursive) {
  ExpectSchemaLanguage(R"({"type": ["array", "null"], "items": {"$ref": "#"}})",
                       {"null", "[[], [null, [[]]]]"}, {"[1]"});
}

TEST(JsonSchemaTest, OneOfRequiresBranchesThatExcludeEachOther) {
  ExpectSchemaLanguage(R"({"oneOf": [{"type": "string"}, {"enum": [1, 2]}, {"const": 3}]})",
                       {"\"\"", "2", "3"}, {"4"});
  ExpectSchemaLanguage(
      R"({"required": ["kind"], "oneOf": [{"properties": {"kind": {"const": "a"}}},
                                          {"properties": {"kind": {"const": "b"}, "x": {}}}]})",
      {R"({"kind": "a"})", R"({"kind": "b", "x": 1})"}, {R"({"kind": "a", "x": 1})"});
  ExpectSchemaLanguage(R"({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
                       {R"({"a": 1})", R"({"b": 1})"}, {R"({"a": 1, "b": 1})"});
  for (const char* branches :
       {R"([{"type": "integer"}, {"type": "number"}])", R"([{"type": "null"}, {"minLength": 1}])",
        R"([{"const": 1}, {"const": 1.0}])",
        R"([{"properties": {"a": {"const": 1}}}, {"properties": {"a": {"const": 2}}}])"}) {
    ExpectSchemaError(absl::StrCat(R"({"oneOf": )", branches, "}"), "#/oneOf cannot be enforced");
  }
}

TEST(JsonSchemaTest, AKeywordThatCannotBeEnforcedIsAnErrorWithItsPath) {
  for (const char* keyword : {"not", "if", "contains", "dependentRequired", "patternProperties",
                              "unevaluatedProperties", "$dynamicRef", "$id", "requierd"}) {
    ExpectSchemaError(absl::StrFormat(R"({"properties": {"a/b": {"items": {"%s": {}}}}})", keyword),
                      absl::StrFormat("#/properties/a~1b/items/%s cannot be enforced", keyword));
  }
  ExpectSchemaError(R"({"anyOf": [{}, {"uniqueItems": true}]})", "#/anyOf/1/uniqueItems cannot be");
  ExpectSchemaError(R"({"format": "color"})", "#/format cannot be enforced: the format color");
  ExpectSchemaError(R"({"format": "date", "pattern": "^2"})",
                    "#/format cannot be enforced together");
  ExpectSchemaError(R"({"enum": ["a"], "pattern": "b"})", "#/pattern cannot be enforced together");
  ExpectSchemaError(R"({"enum": [[1]], "minItems": 2})", "#/minItems cannot be enforced together");
  ExpectSchemaError(R"({"pattern": "^(ab?)+$", "maxLength": 9})", "#/maxLength cannot be enforced");
  ExpectSchemaError(R"j({"pattern": "(?!a)"})j", "#/pattern cannot be enforced: the lookaround");
  ExpectSchemaError(R"({"multipleOf": 0.01})", "#/multipleOf is 0.01");
  ExpectSchemaError(R"({"multipleOf": 101})", "#/multipleOf is 101");
  ExpectSchemaError(R"({"minProperties": 2})", "#/minProperties cannot be enforced");
  ExpectSchemaError(R"({"properties": {"a": {}}, "maxProperties": 0})",
                    "#/maxProperties cannot be");
}

TEST(JsonSchemaTest, AMalformedOrUnsatisfiableSchemaIsAnErrorWithItsPath) {
  ExpectSchemaError("{", "line 1");
  ExpectSchemaError("[]", "# has the JSON type array");
  ExpectSchemaError(R"({"type": "str"})", "#/type is \"str\", but must be");
  ExpectSchemaError(R"({"minItems": -1})", "#/minItems is -1, but must be");
  ExpectSchemaError(R"({"exclusiveMinimum": true})", "#/exclusiveMinimum is true");
  ExpectSchemaError(R"({"$ref": "#/$defs/a"})", "#/$ref is \"#/$defs/a\", which does not exist");
  ExpectSchemaError(R"({"$ref": "other.json"})", "#/$ref is \"other.json\", but must be");
  ExpectSchemaError("false", "# allows no value");
  ExpectSchemaError(R"({"properties": {"a": {"minimum": 2, "maximum": 1}}, "required": ["a"]})",
                    "#/properties/a allows no value");
  ExpectSchemaError(R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})",
                    "allows no value");
}

TEST(JsonSchemaTest, AnExponentialExpansionIsRejected) {
  std::string schema = R"({"allOf": [{})";
  for (int i = 0; i < 28; ++i) schema += R"(, {"anyOf": [{"minimum": 1}, {"maximum": 9}]})";
  ExpectSchemaError(schema + "]}", "the schema is too complex");
}

}  // namespace
}  // namespace caravan
