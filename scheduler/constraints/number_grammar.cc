#include "scheduler/constraints/number_grammar.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"

namespace caravan {
namespace {

// A divisor needs a rule for each remainder at each digit, or else a list of the multiples.
constexpr int kMaxAutomatonDivisor = 100;
constexpr int kMaxListedMultiples = 1024;
constexpr int kMaxUnboundedMultipleDigits = 9;

absl::int128 ComputePowerOfTen(int exponent) {
  return exponent == 0 ? 1 : 10 * ComputePowerOfTen(exponent - 1);
}

// Adds the expressions for ranges of non-negative numbers, digit by digit.
class MagnitudeWriter {
 public:
  MagnitudeWriter(int num_fraction_digits, int divisor, GrammarBuilder& builder)
      : num_fraction_digits_(num_fraction_digits),
        divisor_(divisor),
        builder_(builder),
        any_digit_(builder.AddCharacter({{'0', '9'}})) {
    for (int digit = 0; digit < 10; ++digit)
      digits_[digit] = builder.AddLiteral(absl::StrCat(digit));
  }

  // Both bounds are inclusive, and in units of the last fraction digit.
  ExpressionId AddRange(absl::int128 min_units, absl::int128 max_units) {
    std::vector<ExpressionId> alternatives;
    std::vector<int> complete_lengths;  // Every number with so many integer digits is in range.
    for (int length = 1; length <= NumberRange::kMaxIntegerDigits; ++length) {
      const int width = length + num_fraction_digits_;
      const absl::int128 first = length == 1 ? 0 : ComputePowerOfTen(width - 1);
      const absl::int128 last = ComputePowerOfTen(width) - 1;
      if (std::max(first, min_units) > std::min(last, max_units)) continue;
      if (divisor_ == 1 && length > 1 && min_units <= first && last <= max_units) {
        complete_lengths.push_back(length);
        continue;
      }
      const std::string lower = absl::StrFormat("%0*d", width, std::max(first, min_units));
      const std::string upper = absl::StrFormat("%0*d", width, std::min(last, max_units));
      alternatives.push_back(AddDigits(width, lower, upper, /*remainder=*/0));
    }
    if (!complete_lengths.empty()) {
      alternatives.push_back(
          builder_.AddSequence({builder_.AddCharacter({{'1', '9'}}),
                                builder_.AddRepeat(any_digit_, complete_lengths.front() - 1,
                                                   complete_lengths.back() - 1),
                                AddAnyDigits(num_fraction_digits_)}));
    }
    return builder_.AddChoice(std::move(alternatives));
  }

 private:
  // Adds the last `width` digits. A bound is empty if the earlier digits already satisfy it.
  ExpressionId AddDigits(int width, absl::string_view lower, absl::string_view upper,
                         int remainder) {
    if (width == 0) return remainder == 0 ? builder_.AddLiteral("") : builder_.AddChoice({});
    if (lower.find_first_not_of('0') == absl::string_view::npos) lower = {};
    if (upper.find_first_not_of('9') == absl::string_view::npos) upper = {};
    if (!lower.empty() || !upper.empty()) return AddNextDigit(width, lower, upper, remainder);
    if (divisor_ == 1) return AddAnyDigits(width);
    const std::pair key = {width, remainder};
    if (!rules_.contains(key)) {
      const ExpressionId body = AddNextDigit(width, lower, upper, remainder);
      rules_[key] = builder_.AddRule(body);
    }
    return rules_[key];
  }

  ExpressionId AddNextDigit(int width, absl::string_view lower, absl::string_view upper,
                            int remainder) {
    const int first_digit = lower.empty() ? 0 : lower.front() - '0';
    const int last_digit = upper.empty() ? 9 : upper.front() - '0';
    std::vector<ExpressionId> alternatives;
    for (int digit = first_digit; digit <= last_digit; ++digit) {
      const bool equals_lower = !lower.empty() && digit == first_digit;
      const bool equals_upper = !upper.empty() && digit == last_digit;
      const ExpressionId suffix =
          AddDigits(width - 1, equals_lower ? lower.substr(1) : "",
                    equals_upper ? upper.substr(1) : "", (10 * remainder + digit) % divisor_);
      ExpressionId prefix = digits_[digit];
      if (divisor_ == 1 && !equals_lower && !equals_upper) {
        // The digits between the bounds have the same suffix.
        const char32_t first_character = '0' + std::exchange(digit, last_digit - !upper.empty());
        prefix = builder_.AddCharacter({{first_character, static_cast<char32_t>('0' + digit)}});
      }
      alternatives.push_back(builder_.AddSequence({prefix, suffix}));
    }
    ExpressionId digits = builder_.AddChoice(std::move(alternatives));
    if (width == num_fraction_digits_) {
      digits = builder_.AddSequence({builder_.AddLiteral("."), digits});
    }
    // Omitted fraction digits are zeros.
    return width <= num_fraction_digits_ && lower.empty() ? builder_.AddOptional(digits) : digits;
  }

  ExpressionId AddAnyDigits(int width) {
    if (width < num_fraction_digits_) return builder_.AddRepeat(any_digit_, 0, width);
    const int num_integer_digits = width - num_fraction_digits_;
    const ExpressionId integer_digits =
        builder_.AddRepeat(any_digit_, num_integer_digits, num_integer_digits);
    if (num_fraction_digits_ == 0) return integer_digits;
    const ExpressionId fraction = builder_.AddSequence(
        {builder_.AddLiteral("."), builder_.AddRepeat(any_digit_, 1, num_fraction_digits_)});
    return builder_.AddSequence({integer_digits, builder_.AddOptional(fraction)});
  }

  const int num_fraction_digits_;
  const int divisor_;
  GrammarBuilder& builder_;
  const ExpressionId any_digit_;
  std::array<ExpressionId, 10> digits_;
  absl::flat_hash_map<std::pair<int, int>, ExpressionId> rules_;  // By width and remainder.
};

}  // namespace

NumberRange::NumberRange(bool is_integer)
    : num_fraction_digits_(is_integer ? 0 : kNumFractionDigits),
      max_units_(ComputePowerOfTen(kMaxIntegerDigits + num_fraction_digits_) - 1),
      min_units_(-max_units_) {}

void NumberRange::ApplyMinimum(const OrderedJson& bound, bool is_exclusive) {
  min_units_ = std::max(min_units_, ConvertBound(bound, is_exclusive, 1));
}

void NumberRange::ApplyMaximum(const OrderedJson& bound, bool is_exclusive) {
  max_units_ = std::min(max_units_, ConvertBound(bound, is_exclusive, -1));
}

absl::int128 NumberRange::ConvertBound(const OrderedJson& bound, bool is_exclusive,
                                       int direction) const {
  if (bound.is_number_integer() && num_fraction_digits_ == 0) {
    const absl::int128 integer = bound.is_number_unsigned() ? absl::int128(bound.get<uint64_t>())
                                                            : absl::int128(bound.get<int64_t>());
    return integer + (is_exclusive ? direction : 0);
  }
  double value = std::clamp(bound.get<double>(), -1e21, 1e21);
  const bool may_be_rounded = bound.is_number_integer() && std::abs(value) >= 0x1p53;
  if (is_exclusive || may_be_rounded) value = std::nextafter(value, direction * HUGE_VAL);

  // The shortest decimal that converts to `value`. A subnormal has 326 characters.
  std::array<char, 400> buffer;
  const char* const end =
      std::to_chars(buffer.begin(), buffer.end(), std::abs(value), std::chars_format::fixed).ptr;
  const absl::string_view decimal(buffer.data(), end - buffer.data());
  const size_t point_index = std::min(decimal.find('.'), decimal.size());
  const size_t end_index = point_index + 1 + num_fraction_digits_;
  absl::int128 magnitude = 0;
  for (size_t i = 0; i < end_index; ++i) {
    if (i != point_index) magnitude = 10 * magnitude + (i < decimal.size() ? decimal[i] - '0' : 0);
  }
  const int sign = value < 0 ? -1 : 1;
  const bool is_truncated = decimal.size() > end_index;
  return sign * magnitude + (is_truncated && sign == direction ? direction : 0);
}

absl::StatusOr<ExpressionId> NumberRange::AddNumbers(int64_t divisor,
                                                     GrammarBuilder& builder) const {
  absl::int128 min_units = min_units_;
  absl::int128 max_units = max_units_;
  std::vector<ExpressionId> alternatives;
  if (divisor > 1 && (max_units - min_units) / divisor < kMaxListedMultiples) {
    for (absl::int128 value = min_units / divisor * divisor; value <= max_units; value += divisor) {
      if (value < min_units) continue;
      alternatives.push_back(builder.AddLiteral(absl::StrFormat("%d", value)));
    }
    return builder.AddChoice(std::move(alternatives));
  }
  if (divisor > kMaxAutomatonDivisor) {
    return InvalidArgument(
        "is %d, but a divisor above %d needs bounds that allow at most %d multiples", divisor,
        kMaxAutomatonDivisor, kMaxListedMultiples);
  }
  if (divisor > 1) {
    const absl::int128 unbounded_units = ComputePowerOfTen(kMaxIntegerDigits) - 1;
    const absl::int128 default_span = ComputePowerOfTen(kMaxUnboundedMultipleDigits) - 1;
    const absl::int128 zero = 0;
    if (max_units_ == unbounded_units) {
      max_units = std::min(max_units_, std::max(min_units_, zero) + default_span);
    }
    if (min_units_ == -unbounded_units) {
      min_units = std::max(min_units_, std::min(max_units_, zero) - default_span);
    }
  }
  MagnitudeWriter writer(num_fraction_digits_, divisor, builder);
  const ExpressionId negative_numbers =
      builder.AddSequence({builder.AddLiteral("-"),
                           writer.AddRange(std::max<absl::int128>(-max_units, 1), -min_units)});
  return builder.AddChoice({writer.AddRange(min_units, max_units), negative_numbers});
}

}  // namespace caravan
