#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace caravan {

// Immutable lists of integers, in compressed sparse row format.
class CsrLists {
 public:
  struct Entry {
    int list_index;
    int value;
  };

  CsrLists() = default;

  // A counting sort of `entries`. The order within a list is unspecified.
  CsrLists(int num_lists, std::span<const Entry> entries)
      : offsets_(num_lists + 1), values_(entries.size()) {
    for (const Entry& entry : entries) ++offsets_[entry.list_index];
    std::partial_sum(offsets_.begin(), offsets_.end(), offsets_.begin());
    for (const Entry& entry : entries) values_[--offsets_[entry.list_index]] = entry.value;
  }

  std::span<const int> operator[](int list_index) const {
    return {values_.data() + offsets_[list_index], values_.data() + offsets_[list_index + 1]};
  }

  int num_values() const { return std::ssize(values_); }

  int64_t CountHeapBytes() const {
    return (offsets_.capacity() + values_.capacity()) * sizeof(int);
  }

 private:
  std::vector<int> offsets_;  // [num_lists + 1]
  std::vector<int> values_;
};

}  // namespace caravan
