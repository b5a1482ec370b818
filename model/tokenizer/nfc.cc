#include "model/tokenizer/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/utf8.h"

namespace caravan::tokenizer {
namespace {

constexpr auto kNfcOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

// True if `code_point` is invariant under NFC and never composes with the preceding character.
// U+11A7 is included because utf8proc 2.8 treats it as a Hangul trailing consonant and drops it.
bool IsStableStarter(char32_t code_point) { return code_point < 0x300 || code_point == 0x11a7; }

int GetCombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

// Sorts the combining marks here, because utf8proc's canonical ordering takes quadratic time.
void AppendComposed(std::vector<int32_t>& decomposed, std::string& text) {
  for (auto end = decomposed.begin(); end != decomposed.end();) {
    const auto marks_begin = std::ranges::find_if(end, decomposed.end(), GetCombiningClass);
    end = std::ranges::find(marks_begin, decomposed.end(), 0, GetCombiningClass);
    if (end - marks_begin > 1) std::ranges::stable_sort(marks_begin, end, {}, GetCombiningClass);
  }
  decomposed.push_back(0);  // utf8proc_reencode writes a NUL terminator.
  const auto num_bytes =
      utf8proc_reencode(decomposed.data(), std::ssize(decomposed) - 1, kNfcOptions);
  text.append(reinterpret_cast<const char*>(decomposed.data()), num_bytes);
  decomposed.clear();
}

}  // namespace

std::string NormalizeNfc(absl::string_view text) {
  std::string composed;
  composed.reserve(text.size());
  std::vector<int32_t> decomposed;
  while (!text.empty()) {
    const absl::string_view character = GetFirstCharacter(text);
    text.remove_prefix(character.size());
    const bool ends_segment =
        text.empty() || IsStableStarter(DecodeCodePoint(GetFirstCharacter(text)));
    if (ends_segment && decomposed.empty() && IsStableStarter(DecodeCodePoint(character))) {
      composed.append(character.data(), character.size());
      continue;
    }
    std::array<int32_t, 4> code_points;  // A canonical decomposition has at most 4 code points.
    const auto num_code_points = utf8proc_decompose_char(
        DecodeCodePoint(character), code_points.data(), code_points.size(), kNfcOptions, nullptr);
    decomposed.insert(decomposed.end(), code_points.begin(), code_points.begin() + num_code_points);
    if (ends_segment) AppendComposed(decomposed, composed);
  }
  return composed;
}

}  // namespace caravan::tokenizer
