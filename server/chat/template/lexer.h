#pragma once

#include <cstdint>
#include <span>

#include "absl/strings/string_view.h"
#include "server/chat/template/value.h"

namespace caravan::jinja {

enum class TokenKind : uint8_t {
  kText,
  kOutputBegin,
  kOutputEnd,
  kBlockBegin,
  kBlockEnd,
  kName,
  kLiteral,
  kOperator,
  kEnd,
};

struct Token {
  TokenKind kind;
  int line;
  absl::string_view spelling;
  Value value;  // Of a kText or kLiteral token.
};

// Applies trim_blocks, lstrip_blocks and whitespace control, and removes comments. `source` must be
// valid UTF-8. The result is in the arena, and ends with a kEnd token.
std::span<const Token> TokenizeSource(Sandbox& sandbox, absl::string_view source);

}  // namespace caravan::jinja
