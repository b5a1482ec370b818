#include "model/checkpoint/quantization/module_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/status.h"
#include "base/text.h"

namespace caravan {
namespace {

// A module's name has about 40 characters.
constexpr int kMaxMatchSteps = 100'000;

absl::Status MakePatternError(absl::string_view pattern, int error_code) {
  std::array<char, 256> reason{};
  pcre2_get_error_message(error_code, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
  return InvalidArgument("the module pattern \"%s\" is invalid: %s",
                         EscapeControlCharacters(pattern), reason.data());
}

}  // namespace

absl::StatusOr<ModulePattern> ModulePattern::Compile(absl::string_view pattern) {
  std::string text(pattern);
  int error_code = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.c_str()), text.size(),
                                   PCRE2_ANCHORED, &error_code, &error_offset, nullptr);
  if (code == nullptr) return MakePatternError(pattern, error_code);
  return ModulePattern(std::move(text), {code, pcre2_code_free});
}

absl::StatusOr<bool> ModulePattern::MatchName(absl::string_view module_name) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(context.get(), kMaxMatchSteps);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(module_name.data()),
                                 module_name.size(), 0, 0, match_data.get(), context.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) return MakePatternError(pattern_, result);
  return result >= 0;
}

}  // namespace caravan
