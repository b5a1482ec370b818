#pragma once

#include <initializer_list>
#include <span>
#include <vector>

namespace caravan {

inline constexpr char32_t kMaxCodePoint = 0x10FFFF;

// An immutable set of code points.
class CharacterSet {
 public:
  // Both ends are inclusive.
  struct Range {
    char32_t first;
    char32_t last;

    auto operator<=>(const Range&) const = default;
  };

  CharacterSet() = default;
  // `ranges` may be unsorted and may overlap.
  explicit CharacterSet(std::vector<Range> ranges);
  CharacterSet(std::initializer_list<Range> ranges) : CharacterSet(std::vector(ranges)) {}

  // Sorted, and neither overlapping nor adjacent.
  std::span<const Range> ranges() const { return ranges_; }

  int CountCodePoints() const;
  bool Contains(char32_t code_point) const;
  CharacterSet ComputeComplement() const;
  CharacterSet ComputeDifference(const CharacterSet& other) const;

 private:
  std::vector<Range> ranges_;
};

}  // namespace caravan
