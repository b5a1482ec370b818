#pragma once

#include <cstdint>

#include "absl/numeric/int128.h"
#include "absl/status/statusor.h"
#include "base/ordered_json.h"
#include "scheduler/constraints/grammar_builder.h"

namespace caravan {

// A range of integers, or of decimals with up to kNumFractionDigits digits after the point.
class NumberRange {
 public:
  static constexpr int kMaxIntegerDigits = 20;
  static constexpr int kNumFractionDigits = 15;

  explicit NumberRange(bool is_integer);

  // `bound` is a JSON number. Each bound is rounded inward, so that a decimal in the range also
  // satisfies it after a client has converted that decimal to a double.
  void ApplyMinimum(const OrderedJson& bound, bool is_exclusive);
  void ApplyMaximum(const OrderedJson& bound, bool is_exclusive);

  // Adds the numbers of the range that are multiples of `divisor`, which must be 1 unless the range
  // is of integers. They have no exponent. Fails if the divisor needs too large a grammar.
  absl::StatusOr<ExpressionId> AddNumbers(int64_t divisor, GrammarBuilder& builder) const;

 private:
  // Returns the first unit in the range of `bound`. `direction` is 1 for a minimum, otherwise -1.
  absl::int128 ConvertBound(const OrderedJson& bound, bool is_exclusive, int direction) const;

  const int num_fraction_digits_;
  // In units of the last fraction digit.
  absl::int128 max_units_;
  absl::int128 min_units_;
};

}  // namespace caravan
