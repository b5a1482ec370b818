#pragma once

#include <algorithm>
#include <cstdint>

namespace caravan {

struct Range {
  int offset;
  int length;
};

// One of the devices that a model is split across.
struct Shard {
  // num_shards must divide `num_heads`, or be a multiple of `num_heads`, which replicates heads.
  constexpr Range GetHeadRange(int num_heads) const {
    return {num_heads * shard_index / num_shards, std::max(1, num_heads / num_shards)};
  }

  // A range starts at a multiple of 8, and has at least 8 columns if
  // `num_columns` >= 8 * num_shards.
  constexpr Range GetColumnRange(int num_columns) const {
    const auto get_boundary = [&](int boundary_index) {
      return boundary_index == num_shards
                 ? num_columns
                 : static_cast<int>(int64_t{num_columns} / 8 * boundary_index / num_shards * 8);
    };
    return {get_boundary(shard_index), get_boundary(shard_index + 1) - get_boundary(shard_index)};
  }

  int shard_index = 0;
  int num_shards = 1;
};

}  // namespace caravan
