// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_GEMM_BLOCK_QUANTIZE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_GEMM_BLOCK_QUANTIZE_INL_H_
#undef CARAVAN_KERNELS_CPU_GEMM_BLOCK_QUANTIZE_INL_H_
#else
#define CARAVAN_KERNELS_CPU_GEMM_BLOCK_QUANTIZE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "kernels/cpu/gemm/block_layout.h"
#include "kernels/cpu/gemm/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// Quantization of activations to int8, as ActivationBlocks.

// Bounds the L1 norm of half a block, after rounding each value by up to 0.5, so that its dot
// product with int4 weights fits in int16. It exceeds the norm of nearly all real activations.
inline constexpr float kMaxHalfBlockNorm = 32767.0F / 15 - 0.5F * kSubgroupSize - 1;

// A group has an outlier if its values below kOutlierLevel steps average under kMinMeanLevel steps.
inline constexpr float kOutlierLevel = 32;
inline constexpr float kMinMeanLevel = 2;

// Zero-padded to whole blocks.
using GroupValues = std::array<float, kMaxBlockGroupSize>;

HWY_INLINE float ComputeInt8Scale(const GroupValues& values, int num_values) {
  float max_norm = 0;
  for (int offset = 0; offset < num_values; offset += kSubgroupSize) {
    FloatVec norm = hn::Zero(kFloatTag);
    for (int i = 0; i < kSubgroupSize; i += kNumLanes) {
      norm = hn::Add(norm, hn::Abs(Load(&values[offset + i])));
    }
    max_norm = std::max(max_norm, ReduceSum(norm));
  }
  // std::max returns its first argument if that is NaN.
  return std::max(ComputeAbsMax(values.data(), num_values) / 127, max_norm / kMaxHalfBlockNorm);
}

// Writes the quads, sums and scale of `blocks`, and replaces `values` with their rounding errors.
// Returns whether the group has an outlier.
HWY_INLINE bool QuantizeGroupToInt8(GroupValues& values, int block_size,
                                    std::span<ActivationBlock> blocks) {
  const int half_size = block_size / 2;
  const float scale = ComputeInt8Scale(values, blocks.size() * block_size);
  const FloatVec inverse_scale = Broadcast(1 / scale);
  const hn::Rebind<int8_t, FloatTag> int8_tag;
  FloatVec inlier_margin_sum = hn::Zero(kFloatTag);
  float* source = values.data();
  for (ActivationBlock& block : blocks) {
    std::array<std::array<int16_t, kSubgroupSize / 2>, 2> pairs{};
    for (int half = 0; half < 2; ++half) {
      FloatVec sum = hn::Zero(kFloatTag);
      for (int i = 0; i < half_size; i += kNumLanes, source += kNumLanes) {
        const FloatVec exact_levels = hn::Mul(Load(source), inverse_scale);
        const Int32Vec codes = hn::NearestInt(exact_levels);
        const FloatVec levels = hn::ConvertTo(kFloatTag, codes);
        hn::StoreU(hn::DemoteTo(int8_tag, codes), int8_tag,
                   reinterpret_cast<int8_t*>(pairs[half].data()) + i);
        sum = hn::Add(sum, levels);
        // Exact zeros, such as padding, have no rounding error.
        const FloatVec magnitudes = hn::Abs(exact_levels);
        const auto is_inlier = hn::And(hn::Gt(magnitudes, hn::Zero(kFloatTag)),
                                       hn::Lt(magnitudes, Broadcast(kOutlierLevel)));
        inlier_margin_sum =
            hn::Add(inlier_margin_sum,
                    hn::IfThenElseZero(is_inlier, hn::Sub(magnitudes, Broadcast(kMinMeanLevel))));
        Store(hn::NegMulAdd(levels, Broadcast(scale), Load(source)), source);
      }
      block.negated_sums[half] = std::isnan(scale) ? 0 : static_cast<int16_t>(-ReduceSum(sum));
    }
    std::array<int16_t, kSubgroupSize> interleaved_pairs;
    for (int i = 0; i < kSubgroupSize / 2; ++i) {
      interleaved_pairs[2 * i] = pairs[0][i];
      interleaved_pairs[2 * i + 1] = pairs[1][i];
    }
    std::memcpy(block.quads.data(), interleaved_pairs.data(), kMaxBlockSize);
    block.scale = scale;
  }
  return ReduceSum(inlier_margin_sum) < 0;
}

// `row` and `residual` each have layout.num_blocks elements. Only the groups of `residual` that
// have an outlier are written.
template <typename Operand>
void QuantizeRowToInt8(std::span<const Operand> input, const BlockLayout& layout,
                       ActivationBlock* row, ActivationBlock* residual) {
  row->residual_group_end = 0;
  for (int group = 0; group < layout.num_groups(); ++group) {
    const size_t first_block = group * layout.blocks_per_group;
    const size_t num_blocks = layout.CountBlocks(group);
    const auto source = input.subspan(group * layout.group_size);
    const size_t num_values = std::min<size_t>(source.size(), layout.group_size);
    alignas(64) GroupValues values;
    if constexpr (std::is_same_v<Operand, float>) {
      std::copy_n(source.begin(), num_values, values.begin());
    } else {
      std::ranges::transform(source.first(num_values), values.begin(), FromBf16);
    }
    std::fill(values.begin() + num_values, values.begin() + num_blocks * layout.block_size, 0);
    const bool has_outlier =
        QuantizeGroupToInt8(values, layout.block_size, {row + first_block, num_blocks});
    row[first_block].has_residual = has_outlier;
    if (has_outlier) {
      row->residual_group_end = group + 1;
      QuantizeGroupToInt8(values, layout.block_size, {residual + first_block, num_blocks});
    }
  }
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
