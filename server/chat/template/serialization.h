#pragma once

#include <optional>
#include <string>

#include "server/chat/template/text.h"
#include "server/chat/template/value.h"

// Converts values to text as Python does. An escape sequence has the origin of the character that
// it replaces; digits and punctuation have the template's origin.

namespace caravan::jinja {

std::string FormatInteger(Integer value, int base = 10);
std::string FormatFloat(double value);

// Python's str() and repr().
Text ConvertToText(Sandbox& sandbox, const Value& value);
void AppendRepr(const Value& value, TextBuilder& output);

// markupsafe.escape.
Value EscapeHtml(Sandbox& sandbox, const Value& value);

// The arguments of json.dumps.
struct JsonOptions {
  bool ensure_ascii = false;
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
  bool sort_keys = false;
};

Text SerializeJson(Sandbox& sandbox, const Value& value, const JsonOptions& options);

}  // namespace caravan::jinja
