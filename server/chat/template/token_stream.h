#pragma once

#include <algorithm>
#include <span>

#include "absl/strings/string_view.h"
#include "server/chat/template/lexer.h"

namespace caravan::jinja {

// A cursor in the tokens of a template. The sandbox's line is that of the last consumed token.
class TokenStream {
 public:
  TokenStream(Sandbox& sandbox, std::span<const Token> tokens)
      : sandbox_(sandbox), tokens_(tokens) {}

  // Returns the kEnd token if `offset` is past the end.
  const Token& PeekToken(size_t offset = 0) const {
    return tokens_[std::min(offset, tokens_.size() - 1)];
  }
  const Token& ConsumeToken();

  // The next three methods match a name or an operator.
  bool IsAt(absl::string_view spelling, size_t offset = 0) const;
  bool ConsumeIf(absl::string_view spelling);
  void ExpectToken(absl::string_view spelling);

  // `description` names `kind` in the error message.
  const Token& ExpectToken(TokenKind kind, absl::string_view description);

  [[noreturn]] void ThrowUnexpectedToken(absl::string_view expected) const;

  // Parses comma-separated items up to and including `closing_bracket`.
  template <typename Function>
  void ParseItems(absl::string_view closing_bracket, Function parse_item) {
    while (!ConsumeIf(closing_bracket)) {
      parse_item();
      if (!ConsumeIf(",")) return ExpectToken(closing_bracket);
    }
  }

 private:
  Sandbox& sandbox_;
  std::span<const Token> tokens_;
};

}  // namespace caravan::jinja
