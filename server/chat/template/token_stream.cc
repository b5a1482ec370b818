#include "server/chat/template/token_stream.h"

#include "absl/strings/str_cat.h"

namespace caravan::jinja {

const Token& TokenStream::ConsumeToken() {
  const Token& token = tokens_.front();
  if (token.kind != TokenKind::kEnd) tokens_ = tokens_.subspan(1);
  sandbox_.set_line(token.line);
  return token;
}

bool TokenStream::IsAt(absl::string_view spelling, size_t offset) const {
  const Token& token = PeekToken(offset);
  return (token.kind == TokenKind::kName || token.kind == TokenKind::kOperator) &&
         token.spelling == spelling;
}

bool TokenStream::ConsumeIf(absl::string_view spelling) {
  if (!IsAt(spelling)) return false;
  ConsumeToken();
  return true;
}

void TokenStream::ExpectToken(absl::string_view spelling) {
  if (!ConsumeIf(spelling)) ThrowUnexpectedToken(absl::StrCat("'", spelling, "'"));
}

const Token& TokenStream::ExpectToken(TokenKind kind, absl::string_view description) {
  if (PeekToken().kind != kind) ThrowUnexpectedToken(description);
  return ConsumeToken();
}

void TokenStream::ThrowUnexpectedToken(absl::string_view expected) const {
  sandbox_.set_line(PeekToken().line);
  if (PeekToken().kind == TokenKind::kEnd)
    ThrowError("expected %s, but the template ends", expected);
  ThrowError("expected %s, not '%s'", expected, PeekToken().spelling);
}

}  // namespace caravan::jinja
