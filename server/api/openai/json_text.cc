#include "server/api/openai/json_text.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/utf8.h"
#include "server/api/token_text.h"

namespace caravan {

std::string EscapeJsonText(absl::string_view text) {
  if (!IsValidUtf8(text)) return EscapeJsonText(SanitizeUtf8(text));
  std::string escaped;
  escaped.reserve(text.size());
  while (!text.empty()) {
    const absl::string_view character = GetFirstCharacter(text);
    text.remove_prefix(character.size());
    const char32_t code_point = DecodeCodePoint(character);
    if (code_point == '"' || code_point == '\\') {
      escaped += {'\\', character.front()};
    } else if (code_point == '\n') {
      escaped += "\\n";
    } else if (code_point < 0x20 || code_point == 0x85 || code_point == 0x2028 ||
               code_point == 0x2029) {
      absl::StrAppendFormat(&escaped, "\\u%04x", static_cast<int>(code_point));
    } else {
      escaped.append(character.data(), character.size());
    }
  }
  return escaped;
}

std::string QuoteJsonText(absl::string_view text) {
  return absl::StrCat("\"", EscapeJsonText(text), "\"");
}

JsonFragments GenerateEscapedText(absl::string_view text) {
  constexpr size_t kMaxFragmentBytes = 4096;
  while (!text.empty()) {
    const size_t num_bytes =
        std::max<size_t>(1, CountValidUtf8Bytes(text.substr(0, kMaxFragmentBytes)));
    co_yield EscapeJsonText(text.substr(0, num_bytes));
    text.remove_prefix(num_bytes);
  }
}

JsonFragments GenerateTokenIdArray(std::span<const TokenId> token_ids) {
  constexpr size_t kMaxIdsPerFragment = 512;
  co_yield "[";
  for (size_t start = 0; start < token_ids.size(); start += kMaxIdsPerFragment) {
    const auto slice =
        token_ids.subspan(start, std::min(kMaxIdsPerFragment, token_ids.size() - start));
    co_yield absl::StrCat(start == 0 ? "" : ",", absl::StrJoin(slice, ","));
  }
  co_yield "]";
}

}  // namespace caravan
