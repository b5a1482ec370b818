#include "server/chat/template/string_formatting.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "server/chat/template/operators.h"
#include "server/chat/template/serialization.h"

namespace caravan::jinja {
namespace {

struct FieldFormat {
  std::optional<Text> fill;
  char alignment = 0;  // '<', '>' or '^'. By default, only strings are left-aligned.
  bool shows_plus = false;
  bool pads_with_zeros = false;
  int width = 0;
  std::optional<int> precision;
  char conversion = 0;
};

// A cursor in a format string.
class FormatScanner {
 public:
  explicit FormatScanner(Text text) : text_(text) {}

  bool is_at_end() const { return text_.empty(); }
  absl::string_view view() const { return text_.view(); }

  Text ConsumeBytes(size_t num_bytes) {
    const Text prefix = text_.GetSubstring(0, std::min(num_bytes, text_.size()));
    text_ = text_.GetSubstring(prefix.size(), text_.size());
    return prefix;
  }

  Text ConsumeUntil(absl::string_view delimiters) {
    return ConsumeBytes(view().find_first_of(delimiters));
  }

  // Returns 0 unless the next byte is among `characters`.
  char ConsumeOneOf(absl::string_view characters) {
    if (is_at_end() || !absl::StrContains(characters, view().front())) return 0;
    return ConsumeBytes(1).view().front();
  }

  // Parses [width][.precision].
  void ConsumeDimensions(FieldFormat& format) {
    format.width = ConsumeNumber();
    if (ConsumeOneOf(".")) format.precision = ConsumeNumber();
  }

 private:
  int ConsumeNumber() {
    constexpr int kMaxNumber = 10'000;
    int number = 0;
    while (const char digit = ConsumeOneOf("0123456789")) {
      number = 10 * number + (digit - '0');
      if (number > kMaxNumber) ThrowError("a format's width or precision exceeds %d", kMaxNumber);
    }
    return number;
  }

  Text text_;
};

std::string FormatNumber(Sandbox& sandbox, const Value& value, const FieldFormat& format) {
  if (!value.is_number()) ThrowTypeError("a value with a numeric format", "a number", value);
  const int precision = format.precision.value_or(6);
  sandbox.ChargeSteps(100 + precision);
  switch (format.conversion) {
    case 'e':
      return absl::StrFormat("%.*e", precision, value.number());
    case 'f':
      return absl::StrFormat("%.*f", precision, value.number());
    case 'g':
      return absl::StrFormat("%.*g", precision, value.number());
    default:
      if (format.precision) ThrowError("a precision requires the format e, f, g or s");
  }
  if (value.is_integral()) {
    return FormatInteger(value.integer(),
                         format.conversion == 'x' ? 16 : (format.conversion == 'o' ? 8 : 10));
  }
  if (format.conversion == 0) return FormatFloat(value.number());
  if (format.conversion != 'd') ThrowTypeError("a value with the format x or o", "int", value);
  return absl::StrFormat("%.0f", std::trunc(value.number()) + 0.0);
}

void AppendField(const Value& value, const FieldFormat& format, TextBuilder& output) {
  Sandbox& sandbox = output.sandbox();
  const bool is_text =
      format.conversion == 's' ||
      (format.conversion == 0 && (!value.is_number() || value.type() == Type::kBool));
  Text text;
  if (is_text) {
    text = ConvertToText(sandbox, value);
    if (format.precision) {
      text = text.GetSubstring(0, GetCharacterOffset(sandbox, text.view(), *format.precision));
    }
  } else {
    std::string number = FormatNumber(sandbox, value, format);
    if (format.shows_plus && number.front() != '-') number.insert(0, "+");
    if (format.pads_with_zeros && format.alignment != '<' && number.size() < format.width) {
      number.insert(number.find_first_not_of("+-"), format.width - number.size(), '0');
    }
    text = Text::FromCopy(sandbox, number);
  }
  const int64_t padding =
      format.width - static_cast<int64_t>(CountCharacters(sandbox, text.view()));
  const char alignment = format.alignment != 0 ? format.alignment : (is_text ? '<' : '>');
  const int64_t left_padding = alignment == '<' ? 0 : (alignment == '>' ? padding : padding / 2);
  const Text fill = format.fill.value_or(Text::FromView(sandbox, " "));
  output.AppendRepeated(fill, left_padding);
  output.Append(text);
  output.AppendRepeated(fill, padding - left_padding);
}

Value ConvertToRepr(Sandbox& sandbox, const Value& value) {
  TextBuilder builder(sandbox);
  AppendRepr(value, builder);
  return Value::FromText(builder.Build());
}

// Parses the flags, the dimensions and the conversion that follow a percent sign.
FieldFormat ParsePrintfFormat(FormatScanner& scanner) {
  FieldFormat format{.alignment = '>'};
  while (const char flag = scanner.ConsumeOneOf("-+0")) {
    if (flag == '-') format.alignment = '<';
    format.shows_plus |= flag == '+';
    format.pads_with_zeros |= flag == '0';
  }
  scanner.ConsumeDimensions(format);
  format.conversion = scanner.ConsumeOneOf("srdixoefg");
  if (format.conversion == 0) ThrowError("the conversion '%%%s' is not supported", scanner.view());
  if (format.conversion == 'i') format.conversion = 'd';
  return format;
}

FieldFormat ParseBraceFormat(Sandbox& sandbox, Text specification) {
  FormatScanner scanner(specification);
  FieldFormat format;
  const size_t fill_bytes = GetCharacterOffset(sandbox, scanner.view(), 1);
  if (scanner.view().find_first_of("<>^", fill_bytes) == fill_bytes) {
    format.fill = scanner.ConsumeBytes(fill_bytes);
  }
  format.alignment = scanner.ConsumeOneOf("<>^");
  format.shows_plus = scanner.ConsumeOneOf("+") != 0;
  format.pads_with_zeros = format.alignment == 0 && scanner.ConsumeOneOf("0") != 0;
  scanner.ConsumeDimensions(format);
  format.conversion = scanner.ConsumeOneOf("sdxoefg");
  if (!scanner.is_at_end()) ThrowError("the format '%s' is not supported", specification.view());
  return format;
}

// An empty `name` selects the positional argument at `next_index`.
Value GetFieldValue(Sandbox& sandbox, absl::string_view name, const Arguments& arguments,
                    size_t& next_index) {
  size_t index = name.empty() ? next_index++ : 0;
  if ((name.empty() || absl::SimpleAtoi(name, &index)) && index < arguments.positional.size()) {
    return arguments.positional[index];
  }
  sandbox.ChargeSteps(arguments.keywords.size());
  for (const auto& [key, value] : arguments.keywords) {
    if (key.text().view() == name) return value;
  }
  ThrowError("format has no argument for the field {%s}", name);
}

}  // namespace

Text FormatPrintfStyle(Sandbox& sandbox, Text format, const Value& operand) {
  sandbox.ChargeSteps(format.size());
  const ValueSpan values =
      operand.type() == Type::kTuple ? operand.elements() : ValueSpan(&operand, 1);
  size_t num_used_values = 0;
  TextBuilder output(sandbox);
  for (FormatScanner scanner(format); !scanner.is_at_end();) {
    output.Append(scanner.ConsumeUntil("%"));
    if (!scanner.ConsumeOneOf("%")) break;
    if (absl::StartsWith(scanner.view(), "%")) {
      output.Append(scanner.ConsumeBytes(1));
      continue;
    }
    Value value;
    if (scanner.ConsumeOneOf("(")) {
      if (operand.type() != Type::kDict) ThrowTypeError("the right operand of %", "dict", operand);
      value = GetItem(sandbox, operand, Value::FromText(scanner.ConsumeUntil(")")));
      CheckIsDefined(value);
      scanner.ConsumeOneOf(")");
    } else if (num_used_values < values.size()) {
      value = values[num_used_values++];
    } else {
      ThrowError("a format string needs more than %d arguments", values.size());
    }
    FieldFormat field_format = ParsePrintfFormat(scanner);
    if (field_format.conversion == 'r') {
      value = ConvertToRepr(sandbox, value);
      field_format.conversion = 's';
    }
    AppendField(value, field_format, output);
  }
  // Python treats any other subscriptable operand as a mapping, whose keys need not be used.
  const bool is_mapping =
      operand.type() == Type::kDict || operand.type() == Type::kList || operand.is_undefined();
  if (num_used_values < values.size() && !is_mapping) {
    ThrowError("a format string uses %d of its %d arguments", num_used_values, values.size());
  }
  return output.Build();
}

Text FormatBraceStyle(Sandbox& sandbox, Text format, const Arguments& arguments) {
  sandbox.ChargeSteps(format.size());
  size_t next_index = 0;
  TextBuilder output(sandbox);
  for (FormatScanner scanner(format); !scanner.is_at_end();) {
    output.Append(scanner.ConsumeUntil("{}"));
    const char brace = scanner.ConsumeOneOf("{}");
    if (brace == 0) break;
    if (!scanner.is_at_end() && scanner.view().front() == brace) {
      output.Append(scanner.ConsumeBytes(1));
      continue;
    }
    FormatScanner field(scanner.ConsumeUntil("}"));
    if (brace == '}' || !scanner.ConsumeOneOf("}")) {
      ThrowError("a format string has an unmatched '%c'", brace);
    }
    Value value = GetFieldValue(sandbox, field.ConsumeUntil("!:").view(), arguments, next_index);
    if (field.ConsumeOneOf("!")) {
      const absl::string_view conversion = field.ConsumeUntil(":").view();
      if (conversion != "r" && conversion != "s") {
        ThrowError("the conversion '!%s' is not supported", conversion);
      }
      value = conversion == "r" ? ConvertToRepr(sandbox, value)
                                : Value::FromText(ConvertToText(sandbox, value));
    }
    field.ConsumeOneOf(":");
    AppendField(value, ParseBraceFormat(sandbox, field.ConsumeBytes(format.size())), output);
  }
  return output.Build();
}

}  // namespace caravan::jinja
