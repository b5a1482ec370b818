#include "scheduler/constraints/character_set.h"

#include <algorithm>
#include <utility>

namespace caravan {

CharacterSet::CharacterSet(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  for (const Range& range : ranges) {
    if (!ranges_.empty() && range.first <= ranges_.back().last + 1) {
      ranges_.back().last = std::max(ranges_.back().last, range.last);
    } else {
      ranges_.push_back(range);
    }
  }
}

int CharacterSet::CountCodePoints() const {
  int count = 0;
  for (const auto [first, last] : ranges_) count += last - first + 1;
  return count;
}

bool CharacterSet::Contains(char32_t code_point) const {
  const auto range = std::ranges::lower_bound(ranges_, code_point, {}, &Range::last);
  return range != ranges_.end() && range->first <= code_point;
}

CharacterSet CharacterSet::ComputeComplement() const {
  CharacterSet complement;
  char32_t next_code_point = 0;
  for (const auto [first, last] : ranges_) {
    if (first > next_code_point) complement.ranges_.push_back({next_code_point, first - 1});
    next_code_point = last + 1;
  }
  if (next_code_point <= kMaxCodePoint) {
    complement.ranges_.push_back({next_code_point, kMaxCodePoint});
  }
  return complement;
}

CharacterSet CharacterSet::ComputeDifference(const CharacterSet& other) const {
  std::vector<Range> excluded_ranges = ComputeComplement().ranges_;
  excluded_ranges.append_range(other.ranges_);
  return CharacterSet(std::move(excluded_ranges)).ComputeComplement();
}

}  // namespace caravan
