#include "server/chat/template/serialization.h"

#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/match.h"
#include "base/utf8.h"
#include "server/chat/template/unicode.h"

namespace caravan::jinja {
namespace {

// False if no notation in this file escapes `byte`.
bool MayNeedEscape(char byte) {
  return byte < ' ' || byte > '~' || byte == '"' || byte == '\'' || byte == '\\' || byte == '&' ||
         byte == '<' || byte == '>';
}

// Replaces each character for which `get_escape` returns a non-empty string.
template <typename Function>
void AppendEscaped(Text text, TextBuilder& output, Function get_escape) {
  output.sandbox().ChargeSteps(text.size() / 4);
  size_t run_start = 0;
  for (size_t offset = 0; offset < text.size();) {
    if (!MayNeedEscape(text.view()[offset])) {
      ++offset;
      continue;
    }
    const absl::string_view character = GetFirstCharacter(text.view().substr(offset));
    if (const std::string escape = get_escape(character); !escape.empty()) {
      output.Append(text.GetSubstring(run_start, offset));
      output.Append(escape, text.GetOrigin(offset));
      output.sandbox().ChargeSteps(2);
      run_start = offset + character.size();
    }
    offset += character.size();
  }
  output.Append(text.GetSubstring(run_start, text.size()));
}

// The escape sequences that Python and JSON have in common.
std::string GetCommonEscape(char32_t code_point, char32_t quote) {
  if (code_point == quote || code_point == '\\') return {'\\', static_cast<char>(code_point)};
  if (code_point == '\n') return "\\n";
  if (code_point == '\r') return "\\r";
  return code_point == '\t' ? "\\t" : "";
}

void AppendStringRepr(Text text, TextBuilder& output) {
  const bool uses_double_quotes =
      absl::StrContains(text.view(), '\'') && !absl::StrContains(text.view(), '"');
  const absl::string_view quote = uses_double_quotes ? "\"" : "'";
  output.Append(quote);
  AppendEscaped(text, output, [&](absl::string_view character) {
    const uint32_t code_point = DecodeCodePoint(character);
    std::string escape = GetCommonEscape(code_point, quote.front());
    if (!escape.empty() || IsPrintable(character)) return escape;
    if (code_point <= 0xff) return absl::StrFormat("\\x%02x", code_point);
    return code_point <= 0xffff ? absl::StrFormat("\\u%04x", code_point)
                                : absl::StrFormat("\\U%08x", code_point);
  });
  output.Append(quote);
}

void AppendSequenceRepr(const Value& value, TextBuilder& output) {
  const bool is_tuple = value.type() == Type::kTuple;
  output.Append(is_tuple ? "(" : "[");
  for (absl::string_view separator; const Value& element : value.elements()) {
    output.Append(std::exchange(separator, ", "));
    AppendRepr(element, output);
  }
  if (is_tuple && value.elements().size() == 1) output.Append(",");
  output.Append(is_tuple ? ")" : "]");
}

void AppendDictRepr(const Dict& dict, TextBuilder& output) {
  output.Append("{");
  for (absl::string_view separator; const auto& [key, value] : dict.entries()) {
    output.Append(std::exchange(separator, ", "));
    AppendRepr(key, output);
    output.Append(": ");
    AppendRepr(value, output);
  }
  output.Append("}");
}

class JsonWriter {
 public:
  JsonWriter(Sandbox& sandbox, const JsonOptions& options)
      : sandbox_(sandbox), options_(options), output_(sandbox) {}

  void WriteValue(const Value& value) {
    const Sandbox::DepthGuard guard(sandbox_);
    if (value.is_string()) return WriteString(value.text());
    if (value.type() == Type::kDict) return WriteObject(value.dict());
    if (value.type() != Type::kList && value.type() != Type::kTuple) return WriteScalar(value);
    WriteContainer("[", value.elements(), "]", [&](const Value& element) { WriteValue(element); });
  }

  Text Build() const { return output_.Build(); }

 private:
  void WriteScalar(const Value& value) {
    if (value.is_none()) return output_.Append("null");
    if (value.type() == Type::kBool) return output_.Append(IsTruthy(value) ? "true" : "false");
    if (!value.is_number()) ThrowTypeError("the value of tojson", "JSON serializable", value);
    if (std::isfinite(value.number())) return AppendRepr(value, output_);
    if (std::isnan(value.number())) return output_.Append("NaN");
    output_.Append(value.number() > 0 ? "Infinity" : "-Infinity");
  }

  void WriteString(Text text) {
    output_.Append("\"");
    AppendEscaped(text, output_, [&](absl::string_view character) -> std::string {
      const uint32_t code_point = DecodeCodePoint(character);
      std::string escape = GetCommonEscape(code_point, '"');
      const bool is_literal = code_point >= ' ' && (code_point <= '~' || !options_.ensure_ascii);
      if (!escape.empty() || is_literal) return escape;
      if (code_point == '\b') return "\\b";
      if (code_point == '\f') return "\\f";
      if (code_point <= 0xffff) return absl::StrFormat("\\u%04x", code_point);
      return absl::StrFormat("\\u%04x\\u%04x", 0xd800 + ((code_point - 0x10000) >> 10),
                             0xdc00 + (code_point & 0x3ff));
    });
    output_.Append("\"");
  }

  void WriteObject(const Dict& dict) {
    std::span<const DictEntry> entries = dict.entries();
    if (options_.sort_keys) {
      ArenaVector<DictEntry> sorted_entries(sandbox_, entries.size());
      sorted_entries.AppendRange(entries);
      SortEntries(sandbox_, sorted_entries.span());
      entries = sorted_entries.span();
    }
    WriteContainer("{", entries, "}", [&](const DictEntry& entry) {
      if (entry.key.is_string()) {
        WriteString(entry.key.text());
      } else {
        output_.Append("\"");
        WriteScalar(entry.key);
        output_.Append("\"");
      }
      output_.Append(options_.key_separator);
      WriteValue(entry.value);
    });
  }

  template <typename T, typename Function>
  void WriteContainer(absl::string_view opening_bracket, std::span<const T> elements,
                      absl::string_view closing_bracket, Function write_element) {
    output_.Append(opening_bracket);
    ++indent_level_;
    for (const T& element : elements) {
      if (&element != elements.data()) output_.Append(options_.item_separator);
      WriteLineBreak();
      write_element(element);
    }
    --indent_level_;
    if (!elements.empty()) WriteLineBreak();
    output_.Append(closing_bracket);
  }

  void WriteLineBreak() {
    if (!options_.indent) return;
    output_.Append("\n");
    output_.AppendRepeated(*options_.indent, indent_level_);
  }

  Sandbox& sandbox_;
  const JsonOptions& options_;
  TextBuilder output_;
  int indent_level_ = 0;
};

}  // namespace

std::string FormatInteger(Integer value, int base) {
  std::array<char, 130> buffer;
  return {buffer.begin(), std::to_chars(buffer.begin(), buffer.end(), value, base).ptr};
}

std::string FormatFloat(double value) {
  if (std::isnan(value)) return "nan";
  const bool is_fixed = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  std::array<char, 32> buffer;
  const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(buffer.begin(), std::to_chars(buffer.begin(), buffer.end(), value, format).ptr);
  if (is_fixed && !text.contains('.')) text += ".0";
  return text;
}

Text ConvertToText(Sandbox& sandbox, const Value& value) {
  if (value.is_string()) return value.text();
  TextBuilder builder(sandbox);
  if (!value.is_undefined()) AppendRepr(value, builder);
  return builder.Build();
}

void AppendRepr(const Value& value, TextBuilder& output) {
  const Sandbox::DepthGuard guard(output.sandbox());
  switch (value.type()) {
    case Type::kUndefined:
      return output.Append("Undefined");
    case Type::kNone:
      return output.Append("None");
    case Type::kBool:
      return output.Append(IsTruthy(value) ? "True" : "False");
    case Type::kInt:
      return output.Append(FormatInteger(value.integer()));
    case Type::kFloat:
      return output.Append(FormatFloat(value.number()));
    case Type::kString:
      if (value.is_markup()) output.Append("Markup(");
      AppendStringRepr(value.text(), output);
      return output.Append(value.is_markup() ? ")" : "");
    case Type::kList:
    case Type::kTuple:
      return AppendSequenceRepr(value, output);
    case Type::kDict:
      return AppendDictRepr(value.dict(), output);
    default:
      // Python prints a class name or an address, which is never intended in a prompt.
      ThrowError("converting a %s to text is not supported", GetTypeName(value));
  }
}

Value EscapeHtml(Sandbox& sandbox, const Value& value) {
  if (value.is_markup()) return value;
  TextBuilder builder(sandbox);
  AppendEscaped(ConvertToText(sandbox, value), builder, [](absl::string_view character) {
    constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    const size_t index = absl::string_view("&<>'\"").find(character.front());
    return index < kEntities.size() ? kEntities[index] : "";
  });
  return Value::FromText(builder.Build(), /*is_markup=*/true);
}

Text SerializeJson(Sandbox& sandbox, const Value& value, const JsonOptions& options) {
  JsonWriter writer(sandbox, options);
  writer.WriteValue(value);
  return writer.Build();
}

}  // namespace caravan::jinja
