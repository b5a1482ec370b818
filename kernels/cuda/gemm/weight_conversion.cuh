#pragma once

#include "kernels/cuda/gemm/weight_layout.h"
#include "kernels/cuda/vectors.cuh"

// Exact conversions of quantized weights to bf16, with one FMA for each pair of weights.
//
// The bf16 whose bits are the integer n, up to 255, has the value n * 2^-133. So a masked code is
// already a valid operand, and one FMA applies its multiplier and its zero point. The result is an
// integer of at most eight bits times kIntegerWeightUnit, so it is not rounded.

namespace caravan::cuda {

// Multiplying 16 bits by this copies them to both halves of a word.
inline constexpr uint32_t kBothHalves = 0x00010001;

template <float kValue>
inline constexpr uint32_t kBf16Pair = static_cast<uint32_t>(ToBf16(kValue)) * kBothHalves;

// The parameters that the weights of one 16-byte load share.
struct GroupParameters {
  float scale;
  uint32_t zero_point;  // An element of WeightFormat::zero_points.
};

template <DType kDType>
__device__ __forceinline__ GroupParameters LoadGroupParameters(const WeightFormat& format,
                                                               size_t output, int k) {
  const int group_shift = __ffs(format.group_size) - 1;
  const int num_groups = ((format.num_stored_inputs - 1) >> group_shift) + 1;
  const size_t group = output * num_groups + (k >> group_shift);
  GroupParameters parameters = {format.scales[group], 0};
  if constexpr (kDType == DType::kInt8) {
    parameters.zero_point = format.zero_points[group];
  } else if constexpr (kDType == DType::kInt4) {
    parameters.zero_point =
        format.zero_points[(output * format.num_stored_inputs + k) / kInt4ChunkInputs];
  }
  return parameters;
}

// Converts the weights that share one GroupParameters::zero_point.
template <DType kDType>
class WeightConverter {
 public:
  __device__ __forceinline__ explicit WeightConverter(uint32_t zero_point) {
    const uint32_t parameters = zero_point * kBothHalves;
    if constexpr (kDType == DType::kInt4) {
      // The unit in the last place of 128 is 1, so the first operand is 127 + multiplier.
      high_factor_ = FmaBf16Pairs((parameters & kLowCodes) | kBf16Pair<128.0F>, kBf16Pair<0x1p119F>,
                                  kBf16Pair<-127 * 0x1p119F>);
      factor_ = FmaBf16Pairs(high_factor_, kBf16Pair<16.0F>, 0);
      offset_ = FmaBf16Pairs((parameters & kHighCodes) | kSignBits, high_factor_, 0);
    } else if constexpr (kDType == DType::kInt8) {
      factor_ = kBf16Pair<0x1p123F>;
      offset_ = FmaBf16Pairs(parameters | kSignBits, factor_, 0);
    } else {
      factor_ = kBf16Pair<0x1p120F>;  // The exponent biases of bf16 and FP8 differ by 120.
    }
  }

  // Returns four pairs of bf16: the eight unscaled weights whose codes start at `codes.x`.
  __device__ __forceinline__ uint4 ConvertCodes(uint2 codes) const {
    if constexpr (kDType == DType::kInt4) {
      return {FmaBf16Pairs(codes.x & kLowCodes, factor_, offset_),
              FmaBf16Pairs(codes.x & kHighCodes, high_factor_, offset_),
              FmaBf16Pairs(codes.x >> 8 & kLowCodes, factor_, offset_),
              FmaBf16Pairs(codes.x >> 8 & kHighCodes, high_factor_, offset_)};
    } else {
      return {ConvertBytePair(codes.x, 0x4140), ConvertBytePair(codes.x, 0x4342),
              ConvertBytePair(codes.y, 0x4140), ConvertBytePair(codes.y, 0x4342)};
    }
  }

 private:
  static constexpr uint32_t kSignBits = 0x8000 * kBothHalves;
  static constexpr uint32_t kLowCodes = 0x0f * kBothHalves;
  static constexpr uint32_t kHighCodes = 0xf0 * kBothHalves;  // These are 16 times their codes.

  __device__ __forceinline__ uint32_t ConvertBytePair(uint32_t word, uint32_t selectors) const {
    uint32_t pair = __byte_perm(word, 0, selectors);
    if constexpr (kDType == DType::kFp8) {
      // The addition carries the sign from bit 11 to bit 15.
      pair = (pair * 16 + 0x7800 * kBothHalves) & 0x87f0 * kBothHalves;
    }
    return FmaBf16Pairs(pair, factor_, offset_);
  }

  uint32_t factor_ = 0;
  uint32_t high_factor_ = 0;  // For kHighCodes.
  uint32_t offset_ = 0;
};

struct EightWeights {
  Vec4 low;
  Vec4 high;
};

// Returns the scaled weights from stored input `k`, which is a multiple of 8.
template <DType kDType>
__device__ __forceinline__ EightWeights DequantizeWeights(const Matrix& matrix, int output, int k) {
  const uint8_t* const row = GetWeightRow(matrix, output);
  const uint2 codes = kDType == DType::kInt4
                          ? uint2{*reinterpret_cast<const uint32_t*>(row + k / 2), 0}
                          : *reinterpret_cast<const uint2*>(row + k);
  const GroupParameters group = LoadGroupParameters<kDType>(matrix.format, output, k);
  const uint4 pairs = WeightConverter<kDType>(group.zero_point).ConvertCodes(codes);
  return {UnpackBf16({pairs.x, pairs.y}) * group.scale,
          UnpackBf16({pairs.z, pairs.w}) * group.scale};
}

}  // namespace caravan::cuda
