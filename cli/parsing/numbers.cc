#include "cli/parsing/numbers.h"

#include <charconv>
#include <cmath>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace caravan {
namespace {

// Returns std::errc() on success. std::from_chars accepts neither whitespace nor a plus sign.
template <typename Number>
std::errc ConvertDecimal(absl::string_view text, Number& number) {
  text = absl::StripAsciiWhitespace(text);
  if (!absl::StartsWith(text, "+-")) absl::ConsumePrefix(&text, "+");
  // For a long double that starts with "n" or "i", libstdc++ reads up to the next null character.
  const std::string terminated_text(text);
  const char* const text_end = std::to_address(terminated_text.end());
  const auto [end, error] = std::from_chars(terminated_text.data(), text_end, number);
  return end == text_end ? error : std::errc::invalid_argument;
}

template <typename Integer>
absl::StatusOr<Integer> ParseDecimalInteger(absl::string_view text, absl::string_view type_name) {
  Integer integer = 0;
  const std::errc error = ConvertDecimal(text, integer);
  if (error == std::errc()) return integer;
  if (error == std::errc::result_out_of_range) {
    return InvalidArgument("%s is out of range [%d, %d]", text, std::numeric_limits<Integer>::min(),
                           std::numeric_limits<Integer>::max());
  }
  return InvalidArgument("expected a %s, not \"%s\"", type_name, text);
}

// `unit` is lowercase.
std::optional<long double> GetUnitBytes(absl::string_view unit) {
  constexpr absl::string_view kPrefixes = "kmgtpe";
  absl::ConsumeSuffix(&unit, "b");
  if (unit.empty()) return 1;
  const long double base = absl::ConsumeSuffix(&unit, "i") ? 1024 : 1000;
  const size_t prefix_index = kPrefixes.find(unit);
  if (unit.size() != 1 || prefix_index == absl::string_view::npos) return std::nullopt;
  return std::pow(base, prefix_index + 1);
}

}  // namespace

absl::StatusOr<int64_t> ParseInt64(absl::string_view text) {
  return ParseDecimalInteger<int64_t>(text, "decimal integer");
}

absl::StatusOr<uint64_t> ParseUint64(absl::string_view text) {
  return ParseDecimalInteger<uint64_t>(text, "non-negative decimal integer");
}

absl::StatusOr<double> ParseFiniteNumber(absl::string_view text) {
  float float_value = 0;
  const std::errc error = ConvertDecimal(text, float_value);
  if (error == std::errc::result_out_of_range) {
    return InvalidArgument("%s is out of range for a 32-bit float", text);
  }
  double number = 0;
  if (ConvertDecimal(text, number) != std::errc() || !std::isfinite(number)) {
    return InvalidArgument("expected a finite decimal number, not \"%s\"", text);
  }
  return number;
}

absl::StatusOr<int64_t> ParseByteSize(absl::string_view text) {
  const absl::string_view trimmed_text = absl::StripAsciiWhitespace(text);
  absl::string_view digits = trimmed_text;
  while (!digits.empty() && absl::ascii_isalpha(digits.back())) digits.remove_suffix(1);
  const std::optional<long double> unit_bytes =
      GetUnitBytes(absl::AsciiStrToLower(trimmed_text.substr(digits.size())));
  long double num_units = 0;  // Its 64-bit significand represents every int64_t.
  if (!unit_bytes || ConvertDecimal(digits, num_units) != std::errc() || !(num_units >= 0)) {
    return InvalidArgument("expected a size such as 500MB or 1.5GiB, not \"%s\"", text);
  }
  const long double num_bytes = num_units * *unit_bytes;
  if (num_bytes > std::numeric_limits<int64_t>::max()) {
    return InvalidArgument("%s is out of range; the maximum is %d bytes", text,
                           std::numeric_limits<int64_t>::max());
  }
  if ((*unit_bytes == 1 || num_bytes < 1) && num_bytes != std::floor(num_bytes)) {
    return InvalidArgument("%s is not a whole number of bytes; use a unit, as in 1.5GiB", text);
  }
  return std::llround(num_bytes);
}

}  // namespace caravan
