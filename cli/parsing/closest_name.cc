#include "cli/parsing/closest_name.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace caravan {
namespace {

// The optimal string alignment distance: the number of insertions, deletions, substitutions and
// transpositions of adjacent characters.
size_t ComputeEditDistance(absl::string_view source, absl::string_view target) {
  std::vector<size_t> row(target.size() + 1);
  std::ranges::iota(row, 0);
  std::vector<size_t> previous_row = row;
  for (size_t i = 1; i <= source.size(); ++i) {
    const std::vector<size_t> second_previous_row = std::exchange(previous_row, row);
    row[0] = i;
    for (size_t j = 1; j <= target.size(); ++j) {
      const size_t substitution_cost = source[i - 1] == target[j - 1] ? 0 : 1;
      row[j] =
          std::min({previous_row[j] + 1, row[j - 1] + 1, previous_row[j - 1] + substitution_cost});
      if (i > 1 && j > 1 && source[i - 1] == target[j - 2] && source[i - 2] == target[j - 1]) {
        row[j] = std::min(row[j], second_previous_row[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string NormalizeName(absl::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of('-'), name.size()));
  std::string normalized_name = absl::AsciiStrToLower(name);
  std::ranges::replace(normalized_name, '_', '-');
  return normalized_name;
}

std::optional<std::string> FindClosestName(absl::string_view name,
                                           std::span<const std::string> candidates) {
  constexpr size_t kMaxNameLength = 100;
  constexpr size_t kMinSubstringLength = 3;
  if (name.size() > kMaxNameLength) return std::nullopt;
  const std::string normalized_name = NormalizeName(name);
  const size_t max_distance = (normalized_name.size() + 1) / 4;

  std::optional<std::string> closest_name;
  size_t min_distance = 0;
  for (const std::string& candidate : candidates) {
    const std::string normalized_candidate = NormalizeName(candidate);
    const size_t distance = ComputeEditDistance(normalized_name, normalized_candidate);
    const bool is_abbreviation_or_extension =
        std::min(normalized_name.size(), normalized_candidate.size()) >= kMinSubstringLength &&
        (absl::StrContains(normalized_candidate, normalized_name) ||
         normalized_name.starts_with(normalized_candidate));
    if (distance > max_distance && !is_abbreviation_or_extension) continue;
    if (closest_name && distance >= min_distance) continue;
    closest_name = candidate;
    min_distance = distance;
  }
  return closest_name;
}

}  // namespace caravan
