#include "kernels/quantization/quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>
#include <vector>

#include "base/numbers.h"

namespace caravan {
namespace {

// Smaller weights become zero, so that the reciprocal of a scale is finite.
constexpr float kMinAbsMax = 1e-30F;

// Returns NaN if any value is not finite. The number of values is a multiple of kSubgroupSize.
float FindAbsMax(std::span<const float> values) {
  // Non-negative floats, NaN included, are ordered as their bits are.
  int32_t max_bits = std::bit_cast<int32_t>(kMinAbsMax);
  for (const float value : values) {
    max_bits = std::max(max_bits, std::bit_cast<int32_t>(std::abs(value)));
  }
  const auto abs_max = std::bit_cast<float>(max_bits);
  return std::isfinite(abs_max) ? abs_max : NAN;
}

// Rounds to nearest, ties to even, for magnitudes below 2^22.
template <typename Value>
Value RoundToInteger(Value value) {
  return value + 0x1.8p23F - 0x1.8p23F;
}

void QuantizeRowTo8Bits(std::span<const float> values, int row, QuantizedMatrix& matrix) {
  const bool is_fp8 = matrix.dtype == DType::kFp8;
  const float scale = matrix.scales[row] = FindAbsMax(values) / (is_fp8 ? kMaxFp8 : 127);
  if (std::isnan(scale)) return;
  const float inverse_scale = 1 / scale;
  if (is_fp8) {
    std::ranges::transform(values, matrix.GetCodes(row), [=](float value) {
      return static_cast<uint8_t>(ToFp8(value * inverse_scale));
    });
  } else {
    std::ranges::transform(values, matrix.GetCodes(row), [=](float value) {
      return static_cast<int>(RoundToInteger(value * inverse_scale)) + 128;
    });
  }
}

// The int4 search handles one subgroup in each lane, so it needs no reduction across lanes.
using Lanes = float __attribute__((vector_size(16)));
constexpr int kLaneCount = sizeof(Lanes) / sizeof(float);
constexpr int kSubgroupTileSize = kLaneCount * kSubgroupSize;
constexpr int kTilesPerGroup = kInt4GroupSize / kSubgroupTileSize;

// kLaneCount consecutive subgroups, transposed.
using SubgroupTile = std::array<Lanes, kSubgroupSize>;

SubgroupTile LoadSubgroupTile(const float* values) {
  SubgroupTile tile;
  for (int i = 0; i < kSubgroupSize; ++i) {
    tile[i] = Lanes{values[i], values[kSubgroupSize + i], values[2 * kSubgroupSize + i],
                    values[3 * kSubgroupSize + i]};
  }
  return tile;
}

#ifdef __SSE__
// GCC compiles the equivalent expressions below to four instructions each.
Lanes GetLaneMin(Lanes first, Lanes second) { return __builtin_ia32_minps(first, second); }
Lanes GetLaneMax(Lanes first, Lanes second) { return __builtin_ia32_maxps(first, second); }
#else
Lanes GetLaneMin(Lanes first, Lanes second) { return first < second ? first : second; }
Lanes GetLaneMax(Lanes first, Lanes second) { return first > second ? first : second; }
#endif

Lanes ClampLanes(Lanes values, float min_value, float max_value) {
  return GetLaneMin(GetLaneMax(values, Lanes{} + min_value), Lanes{} + max_value);
}

// The range of each subgroup's values, extended to include zero.
struct ValueRange {
  Lanes min_value{};
  Lanes max_value{};
};

ValueRange FindValueRange(const SubgroupTile& values) {
  ValueRange range;
  for (const Lanes value : values) {
    range = {GetLaneMin(range.min_value, value), GetLaneMax(range.max_value, value)};
  }
  return range;
}

// The 16 levels of each subgroup: multiplier * (code - zero_point), in units of the group's scale.
struct Int4Grid {
  // Returns code - zero_point for a value in units of the multiplier.
  Lanes FindNearestLevel(Lanes value) const {
    return RoundToInteger(GetLaneMin(GetLaneMax(value, -zero_point), 15 - zero_point));
  }

  Lanes multiplier;
  Lanes zero_point;
};

Lanes ComputeSquaredError(const SubgroupTile& values, const SubgroupTile& importance,
                          float inverse_scale, const Int4Grid& grid) {
  const Lanes inverse_step = inverse_scale / grid.multiplier;
  Lanes sum{};
  for (int i = 0; i < kSubgroupSize; ++i) {
    const Lanes value = values[i] * inverse_step;
    const Lanes error = value - grid.FindNearestLevel(value);
    sum += importance[i] * error * error;
  }
  return sum * grid.multiplier * grid.multiplier;
}

// Tries the multipliers around the one that spans the range, and for each the two zero points that
// are closest to centering the range.
Int4Grid SearchGrid(const SubgroupTile& values, const SubgroupTile& importance,
                    const ValueRange& range, float inverse_scale) {
  const Lanes spanning_multiplier =
      RoundToInteger((range.max_value - range.min_value) * inverse_scale / 15);
  const Lanes center = (range.max_value + range.min_value) * inverse_scale / 2;
  Int4Grid best_grid = {Lanes{} + 1, Lanes{} + 8};
  Lanes min_error = Lanes{} + INFINITY;
  for (const float multiplier_offset : {0, -1, 1, -2, 2}) {
    const Lanes multiplier = ClampLanes(spanning_multiplier + multiplier_offset, 1, 16);
    for (const float center_code : {7, 8}) {
      const Int4Grid grid = {multiplier,
                             ClampLanes(RoundToInteger(center_code - center / multiplier), 0, 15)};
      const Lanes error = ComputeSquaredError(values, importance, inverse_scale, grid);
      const auto is_better = error < min_error;
      best_grid = {is_better ? grid.multiplier : best_grid.multiplier,
                   is_better ? grid.zero_point : best_grid.zero_point};
      min_error = GetLaneMin(error, min_error);
    }
  }
  return best_grid;
}

// `values` and `importance` are the group's, padded to kInt4GroupSize with zero values.
void QuantizeGroupToInt4(const float* values, const SubgroupTile* importance, size_t row, int group,
                         QuantizedMatrix& matrix) {
  float& scale = matrix.scales[row * matrix.num_groups() + group];
  scale = FindAbsMax({values, kInt4GroupSize});
  if (std::isnan(scale)) return;

  std::array<SubgroupTile, kTilesPerGroup> tiles;
  std::array<ValueRange, kTilesPerGroup> ranges;
  float max_width = kMinAbsMax;
  for (int tile_index = 0; tile_index < kTilesPerGroup; ++tile_index) {
    tiles[tile_index] = LoadSubgroupTile(values + tile_index * kSubgroupTileSize);
    ranges[tile_index] = FindValueRange(tiles[tile_index]);
    for (int lane = 0; lane < kLaneCount; ++lane) {
      max_width = std::max(max_width,
                           ranges[tile_index].max_value[lane] - ranges[tile_index].min_value[lane]);
    }
  }
  // The widest subgroup spans 15 steps with a multiplier of 16.
  scale = max_width / (15 * 16);
  const float inverse_scale = 1 / scale;

  for (int tile_index = 0; tile_index < kTilesPerGroup; ++tile_index) {
    const Int4Grid grid =
        SearchGrid(tiles[tile_index], importance[tile_index], ranges[tile_index], inverse_scale);
    const Lanes inverse_step = inverse_scale / grid.multiplier;
    const int first_subgroup = (group * kTilesPerGroup + tile_index) * kLaneCount;
    for (int lane = 0; lane < std::min(kLaneCount, matrix.num_subgroups() - first_subgroup);
         ++lane) {
      const size_t subgroup = row * matrix.num_subgroups() + first_subgroup + lane;
      matrix.multipliers[subgroup] = static_cast<uint8_t>(grid.multiplier[lane]);
      matrix.zero_points[subgroup] = static_cast<uint8_t>(grid.zero_point[lane]);
      const float zero_point = grid.zero_point[lane];
      const float lane_inverse_step = inverse_step[lane];
      std::ranges::transform(
          std::span(values + tile_index * kSubgroupTileSize + lane * kSubgroupSize, kSubgroupSize),
          &matrix.codes[subgroup * kSubgroupSize], [=](float value) {
            return static_cast<int>(
                std::clamp(RoundToInteger(value * lane_inverse_step) + zero_point, 0.0F, 15.0F));
          });
    }
  }
}

// Returns the weight of each input's squared error. An input's magnitude is only an estimate, so
// the mean is added: no input is ignored.
std::vector<SubgroupTile> ComputeImportance(std::span<const float> input_magnitudes,
                                            int num_columns) {
  std::vector<float> importance(num_columns, 1);
  const double sum_of_squares = std::inner_product(input_magnitudes.begin(), input_magnitudes.end(),
                                                   input_magnitudes.begin(), double{0});
  if (std::isnormal(sum_of_squares)) {
    for (const auto [input, magnitude] : std::views::enumerate(input_magnitudes)) {
      importance[input] += magnitude * magnitude / sum_of_squares * input_magnitudes.size();
    }
  }
  std::vector<SubgroupTile> tiles;
  for (int i = 0; i < num_columns; i += kSubgroupTileSize)
    tiles.push_back(LoadSubgroupTile(&importance[i]));
  return tiles;
}

}  // namespace

QuantizedMatrix QuantizeMatrix(ThreadPool& thread_pool, std::span<const TensorView> parts,
                               DType dtype, std::span<const float> input_magnitudes) {
  constexpr int kRowsPerTask = 16;
  int num_rows = 0;
  for (const TensorView& part : parts) num_rows += part.num_rows;
  const int num_inputs = parts.front().num_columns;
  const int num_padded_inputs = RoundUp(num_inputs, kInt4GroupSize);
  QuantizedMatrix matrix = QuantizedMatrix::Allocate(
      dtype, num_rows, num_inputs, dtype == DType::kInt4 ? kInt4GroupSize : num_padded_inputs);
  const std::vector<SubgroupTile> importance =
      ComputeImportance(input_magnitudes, num_padded_inputs);

  const auto quantize_row = [&](std::span<const float> values, int row) {
    if (dtype != DType::kInt4) {
      return QuantizeRowTo8Bits(values.first(matrix.num_columns), row, matrix);
    }
    for (int group = 0; group < matrix.num_groups(); ++group) {
      QuantizeGroupToInt4(&values[group * kInt4GroupSize], &importance[group * kTilesPerGroup], row,
                          group, matrix);
    }
  };
  int first_row = 0;
  for (const TensorView& part : parts) {
    thread_pool.ParallelFor(CeilDiv(part.num_rows, kRowsPerTask), [&](int task_index, int) {
      std::vector<float> values(num_padded_inputs);
      const int end_row = std::min(part.num_rows, (task_index + 1) * kRowsPerTask);
      for (int row = task_index * kRowsPerTask; row < end_row; ++row) {
        part.ReadRow(row, values.data());
        quantize_row(values, first_row + row);
      }
    });
    first_row += part.num_rows;
  }
  return matrix;
}

}  // namespace caravan
