// The filters that convert or format a single value.

#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/numbers.h"
#include "server/chat/template/builtins.h"
#include "server/chat/template/serialization.h"
#include "server/chat/template/string_formatting.h"
#include "server/chat/template/string_methods.h"
#include "server/chat/template/unicode.h"

namespace caravan::jinja {
namespace {

Value ApplyDefault(const Call& call) {
  const bool is_missing = call.self().is_undefined() || (call.GetBool(1) && !IsTruthy(call.self()));
  return is_missing ? call.GetArgument(0, Value::FromText({})) : call.self();
}

Value ApplyEscape(const Call& call) { return EscapeHtml(call.sandbox(), call.self()); }

template <CaseConversion kConversion>
Value ApplyCase(const Call& call) {
  return Value::FromText(ConvertCase(call.sandbox(), call.GetSelfText(), kConversion),
                         call.self().is_markup() && kConversion != CaseConversion::kTitleFilter);
}

Value ApplyTrim(const Call& call) {
  return Value::FromText(StripText(call.sandbox(), call.GetSelfText(),
                                   call.GetArgument(0, Value::MakeNone()), StripSide::kBoth),
                         call.self().is_markup());
}

Value ApplyReplace(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  const Text pattern = ConvertToText(sandbox, call.GetArgument(0));
  const Text replacement = ConvertToText(sandbox, call.GetArgument(1));
  return Value::FromText(
      ReplaceText(sandbox, call.GetSelfText(), pattern, replacement, call.GetInt(2, -1)));
}

Value ApplyFormat(const Call& call) {
  const auto [positional, keywords] = call.arguments();
  Value operand = Value::FromElements(positional, Type::kTuple);
  if (!keywords.empty()) {
    if (!positional.empty()) ThrowError("format has both positional and keyword arguments");
    operand = FindGlobalFunction("dict")->function(call);
  }
  return Value::FromText(FormatPrintfStyle(call.sandbox(), call.GetSelfText(), operand));
}

// The argument at `index` is a string, or a number of spaces.
Text GetIndentation(const Call& call, int index, int default_width) {
  const Value width = call.GetArgument(index, Value::FromInt(default_width));
  if (width.is_string()) return width.text();
  if (!width.is_integral()) ThrowTypeError("an indentation", "int or str", width);
  TextBuilder builder(call.sandbox());
  builder.AppendRepeated(Text::FromView(call.sandbox(), " "), ClampToIndex(width.integer()));
  return builder.Build();
}

Value ApplyIndent(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  if (!call.self().is_string()) ThrowTypeError("the value of indent", "str", call.self());
  const Text indentation = GetIndentation(call, 0, /*default_width=*/4);
  // The extra line break makes SplitLines return a final empty line.
  const Text text =
      TextBuilder::Concatenate(sandbox, call.self().text(), Text::FromView(sandbox, "\n"));
  const Origin line_break_origin =
      text.FindOrigin(Origin::kCaller) < text.size() ? Origin::kCaller : Origin::kTemplate;
  TextBuilder builder(sandbox);
  for (bool is_first = true; const Value& line : SplitLines(sandbox, text, false)) {
    if (!is_first) builder.Append("\n", line_break_origin);
    if (is_first ? call.GetBool(1) : call.GetBool(2) || !line.text().empty()) {
      builder.Append(indentation);
    }
    builder.Append(line.text());
    is_first = false;
  }
  return Value::FromText(builder.Build(), call.self().is_markup());
}

Value ApplyToJson(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  JsonOptions options = {.ensure_ascii = call.GetBool(0), .sort_keys = call.GetBool(3)};
  if (call.HasArgument(1)) options.indent = GetIndentation(call, 1, /*default_width=*/0);
  if (call.HasArgument(2)) {
    const ValueSpan separators = IterateValue(sandbox, call.GetArgument(2));
    if (separators.size() != 2 || !separators[0].is_string() || !separators[1].is_string()) {
      ThrowError("the argument 'separators' of tojson must be a pair of strings");
    }
    options.item_separator = separators[0].text();
    options.key_separator = separators[1].text();
  } else {
    options.item_separator = Text::FromView(sandbox, options.indent ? "," : ", ");
    options.key_separator = Text::FromView(sandbox, ": ");
  }
  return Value::FromText(SerializeJson(sandbox, call.self(), options));
}

// Returns the string without surrounding whitespace and without underscores between digits.
std::string NormalizeNumeral(const Call& call) {
  const absl::string_view text =
      StripText(call.sandbox(), call.self().text(), Value::MakeNone(), StripSide::kBoth).view();
  call.sandbox().ChargeSteps(text.size());
  const auto is_digit = [&](size_t i) {
    return i < text.size() && text[i] >= '0' && text[i] <= '9';
  };
  std::string numeral;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) numeral += text[i];
  }
  return numeral;
}

std::optional<double> ConvertToFloat(const Call& call) {
  CheckIsDefined(call.self());
  if (call.self().is_number()) return call.self().number();
  if (!call.self().is_string()) return std::nullopt;
  const std::string numeral = NormalizeNumeral(call);
  double number = 0;
  const bool is_hexadecimal = numeral.find_first_of("xX") != std::string::npos;
  if (is_hexadecimal || !absl::SimpleAtod(numeral, &number)) return std::nullopt;
  return number;
}

Value ApplyFloat(const Call& call) {
  const std::optional<double> number = ConvertToFloat(call);
  return number ? Value::FromFloat(*number) : call.GetArgument(0, Value::FromFloat(0));
}

Value ApplyInt(const Call& call) {
  if (call.self().is_integral()) return Value::FromInt(call.self().integer());
  if (call.self().is_string()) {
    const int64_t base = call.GetInt(1, 10);
    if (base < 2 || base > 36) ThrowError("the base of int must be from 2 to 36, not %d", base);
    const std::string numeral = NormalizeNumeral(call);
    char* end = nullptr;
    errno = 0;
    const int64_t integer = std::strtoll(numeral.c_str(), &end, base);
    if (errno == 0 && !numeral.empty() && end == numeral.c_str() + numeral.size()) {
      return Value::FromInt(integer);
    }
  }
  const std::optional<double> number = ConvertToFloat(call);
  if (!number || !std::isfinite(*number)) return call.GetArgument(0, Value::FromInt(0));
  if (std::abs(*number) >= 0x1p126) ThrowError("%g exceeds the integer limit of 126 bits", *number);
  return Value::FromInt(static_cast<Integer>(*number));
}

Value ApplyAbs(const Call& call) {
  const Value& value = call.self();
  if (!value.is_number()) ThrowTypeError("the value of abs", "a number", value);
  if (!value.is_integral()) return Value::FromFloat(std::abs(value.number()));
  return Value::FromInt(value.integer() < 0 ? -value.integer() : value.integer());
}

Value ApplyRound(const Call& call) {
  constexpr int kMaxPrecision = 100;
  const Value& value = call.self();
  if (!value.is_number()) ThrowTypeError("the value of round", "a number", value);
  const int64_t precision = call.GetInt(0);
  if (precision < 0 || precision > kMaxPrecision) {
    ThrowError("the precision of round must be from 0 to %d, not %d", kMaxPrecision, precision);
  }
  const absl::string_view method = call.HasArgument(1) ? call.GetText(1).view() : "common";
  if (method == "ceil" || method == "floor") {
    const double scale = std::pow(10.0, precision);
    const double scaled = value.number() * scale;
    // Python rounds to an integer, which has no negative zero.
    return Value::FromFloat((method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale +
                            0.0);
  }
  if (method != "common") ThrowError("round has no method '%s'", method);
  if (value.is_integral()) return Value::FromInt(value.integer());
  // Like Python, this rounds the exact decimal expansion, with ties to even.
  call.sandbox().ChargeSteps(100 + precision);
  const std::string digits = absl::StrFormat("%.*f", static_cast<int>(precision), value.number());
  double rounded = 0;
  return absl::SimpleAtod(digits, &rounded) ? Value::FromFloat(rounded) : value;
}

constexpr Builtin kScalarFilters[] = {
    {"abs", ApplyAbs},
    {"capitalize", ApplyCase<CaseConversion::kCapitalize>},
    {"d", ApplyDefault, {"default_value", "boolean"}},
    {"default", ApplyDefault, {"default_value", "boolean"}},
    {"e", ApplyEscape},
    {"escape", ApplyEscape},
    {"float", ApplyFloat, {"default"}},
    {"format", ApplyFormat, {}, Builtin::kVariadic},
    {"indent", ApplyIndent, {"width", "first", "blank"}},
    {"int", ApplyInt, {"default", "base"}},
    {"lower", ApplyCase<CaseConversion::kLower>},
    {"replace", ApplyReplace, {"old", "new", "count"}, 2},
    {"round", ApplyRound, {"precision", "method"}},
    {"safe", [](const Call& call) { return Value::FromText(call.GetSelfText(), true); }},
    {"string",
     [](const Call& call) { return Value::FromText(call.GetSelfText(), call.self().is_markup()); }},
    {"title", ApplyCase<CaseConversion::kTitleFilter>},
    {"tojson", ApplyToJson, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", ApplyTrim, {"chars"}},
    {"upper", ApplyCase<CaseConversion::kUpper>},
};

}  // namespace

const Builtin* FindScalarFilter(absl::string_view name) {
  return FindBuiltin(kScalarFilters, name);
}

}  // namespace caravan::jinja
