// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_GEMM_BLOCK_KERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_GEMM_BLOCK_KERNEL_INL_H_
#undef CARAVAN_KERNELS_CPU_GEMM_BLOCK_KERNEL_INL_H_
#else
#define CARAVAN_KERNELS_CPU_GEMM_BLOCK_KERNEL_INL_H_
#endif

#include <algorithm>
#include <array>

#include "kernels/cpu/gemm/block_layout.h"
#include "kernels/cpu/gemm/byte_products-inl.h"
#include "kernels/cpu/gemm/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// Gemm's micro-kernel for 8-bit activations. It multiplies consecutive groups of a BlockLayout. The
// sums within a group are exact integers, so they do not depend on the tile's shape or the
// instructions.

template <DType kDType, ByteProduct kProduct>
struct BlockGemmArgs {
  // Unpacking weights takes registers. The portable code is long, so its tiles are small.
  static constexpr int kMaxTileRows = kProduct == ByteProduct::kPortable ? 2
                                      : kIsX86Simd && kNumLanes < 16     ? 4
                                                                         : kTileRows;
  // The micro-kernel prefetches once for every kSubgroupSize inputs.
  static constexpr int kPrefetchK = kSubgroupSize;
  static constexpr int kMaxPrefetchBytes =
      kProduct == ByteProduct::kPortable
          ? 64
          : kPrefetchK * kTileColumns * (GetDTypeBits(kDType) + 1) / 8;
  // See GemmArgs. A second row tile makes this GEMM compute-bound.
  static constexpr int kMaxMultiStreamRows = HWY_TARGET == HWY_AVX2 ? kMaxTileRows : 0;

  const ActivationBlock* lhs;
  size_t lhs_stride;
  const uint8_t* rhs;  // The segment's first group, in the panel's first micro-panel.
  size_t micro_panel_bytes;
  size_t block_size;
  size_t blocks_per_group;
  size_t num_blocks;
  int segment_k;  // num_blocks * block_size
  const void* prefetch_address;
  int segment_prefetch_bytes;
  float* output;  // [num_rows][kPanelColumns] The result is added to it.
  size_t output_stride;
  size_t prefetch_stream_stride = 0;
};

// Locates the columns of each vector of a tile within arrays of a BlockLayout.
struct TileColumns {
  HWY_INLINE const uint8_t* GetVector(const uint8_t* array, int v, int bytes_per_column) const {
    return array + v * kNumLanes / kMicroPanelColumns * micro_panel_bytes +
           (first_column + v * kNumLanes % kMicroPanelColumns) * bytes_per_column;
  }

  size_t micro_panel_bytes;
  size_t first_column;  // Within the tile's first micro-panel.
};

// The parameters of a block's two halves, in the int16 halves of each lane.
struct BlockParameters {
  HWY_INLINE Int16Vec GetMultipliers() const {
    return hn::Add(hn::ShiftRight<4>(bytes), hn::Set(kInt16Tag, 1));
  }
  HWY_INLINE Int16Vec GetZeroPoints() const { return hn::And(bytes, hn::Set(kInt16Tag, 15)); }

  Int16Vec bytes;
};

HWY_INLINE BlockParameters LoadBlockParameters(const uint8_t* source) {
  return {hn::PromoteTo(kInt16Tag, hn::LoadU(hn::Rebind<uint8_t, decltype(kInt16Tag)>(), source))};
}

// Multiplies a tile's blocks, in order.
template <int kRows, int kVectors, int kPrefetchLines, int kStreams, DType kDType,
          ByteProduct kProduct>
struct BlockTile {
  using Sums = AccumulatorTile<kRows, kVectors, Int32Vec>;
  static constexpr bool kIsInt4 = kDType == DType::kInt4;

  HWY_INLINE BlockParameters LoadParameters(int v) const {
    return LoadBlockParameters(columns.GetVector(parameters, v, 2));
  }

  HWY_INLINE Int16Vec LoadNegatedSums(int row) const {
    return hn::BitCast(kInt16Tag, BroadcastUint32(&lhs[row * lhs_stride].negated_sums));
  }

  // Returns unsigned bytes. For int32 sums, they include the multipliers.
  HWY_INLINE Int16Vec LoadWeights(int quad, int v) const {
    const uint8_t* const source = codes + (kIsInt4 ? quad / 2 : quad) * BlockLayout::kQuadBytes;
    Int16Vec bytes = hn::LoadU(
        kInt16Tag, reinterpret_cast<const int16_t*>(columns.GetVector(source, v, kQuadSize)));
    if constexpr (!kIsInt4) return bytes;
    bytes = hn::And(quad % 2 == 0 ? bytes : hn::ShiftRight<4>(bytes), hn::Set(kInt16Tag, 0x0f0f));
    if constexpr (kProduct == ByteProduct::kInt16Pairs) return bytes;
    // A code times its multiplier is at most 240, so one int16 product scales two bytes.
    return hn::Mul(bytes, LoadParameters(v).GetMultipliers());
  }

  HWY_INLINE void AccumulateProducts(auto& sums) {
    size_t k = 0;
    do {
      PrefetchLines<kPrefetchLines, kStreams>(prefetch_address, prefetch_stream_stride);
      prefetch_address += prefetch_step_bytes;
#if HWY_TARGET != HWY_EMU128  // Its vectors are loops, which take minutes to compile when unrolled.
#pragma GCC unroll 8
#endif
      for (int quad = 0; quad < kSubgroupSize / kQuadSize; ++quad) {
        ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
          const Uint32Vec lhs_quad =
              BroadcastUint32(&lhs[row * lhs_stride].quads[k + quad * kQuadSize]);
          sums[row][v] = MulAddBytes<kProduct>(LoadWeights(quad, v), lhs_quad, sums[row][v]);
        });
      }
      codes += kSubgroupSize * kMicroPanelColumns * GetDTypeBits(kDType) / 8;
    } while ((k += kSubgroupSize) < block_size);
  }

  HWY_INLINE void AccumulateBlock(Sums& sums) {
    if constexpr (kProduct == ByteProduct::kInt16Pairs) {
      // Partial sums may wrap around. The final ones fit in int16; see kMaxHalfBlockNorm.
      AccumulatorTile<kRows, kVectors, Int16Vec> block_sums;
      ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
        block_sums[row][v] = hn::Mul(LoadParameters(v).GetZeroPoints(), LoadNegatedSums(row));
      });
      AccumulateProducts(block_sums);
      // The parameters are loaded again, and `sums` stays in memory, for lack of registers.
      parameters = HidePointer(parameters);
      std::array<Int16Vec, kVectors> multipliers;
      ForEachTileElement<1, kVectors>([&](int /*row*/, int v) CARAVAN_INLINE_LAMBDA {
        multipliers[v] = LoadParameters(v).GetMultipliers();
      });
      Sums& stored_sums = *HidePointer(&sums);
      ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
        stored_sums[row][v] = MulAddPairs(block_sums[row][v], multipliers[v], stored_sums[row][v]);
      });
    } else {
      AccumulateProducts(sums);
      ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
        Int16Vec offsets = hn::Set(kInt16Tag, 128);
        if constexpr (kIsInt4) {
          offsets = hn::Mul(LoadParameters(v).GetZeroPoints(), LoadParameters(v).GetMultipliers());
        }
        offsets = hn::Sub(offsets, hn::Set(kInt16Tag, GetImplicitZeroPoint(kProduct)));
        sums[row][v] = MulAddPairs(offsets, LoadNegatedSums(row), sums[row][v]);
      });
    }
    ++lhs;
    parameters += BlockLayout::kParameterBytes;
  }

  // `codes` points to the start of the group, and afterwards to the start of the next group.
  HWY_INLINE void AccumulateGroup(size_t num_blocks, float* output, size_t output_stride) {
    const uint8_t* const scales = codes;
    parameters = scales + BlockLayout::kScaleBytes;
    codes = parameters + (kIsInt4 ? num_blocks * BlockLayout::kParameterBytes : 0);
    Sums sums;
    ForEachTileElement<kRows, kVectors>(
        [&](int row, int v) CARAVAN_INLINE_LAMBDA { sums[row][v] = hn::Zero(kInt32Tag); });
    do {
      AccumulateBlock(sums);
    } while (--num_blocks > 0);

    std::array<FloatVec, kVectors> column_scales;
    ForEachTileElement<1, kVectors>([&](int /*row*/, int v) CARAVAN_INLINE_LAMBDA {
      column_scales[v] =
          Load(reinterpret_cast<const float*>(columns.GetVector(scales, v, sizeof(float))));
    });
    FloatVec row_scale;
    ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
      if (v == 0) row_scale = Broadcast((lhs - 1)[row * lhs_stride].scale);
      float* const destination = output + row * output_stride + v * kNumLanes;
      const FloatVec sum = hn::Mul(hn::ConvertTo(kFloatTag, sums[row][v]), row_scale);
      Store(hn::MulAdd(sum, column_scales[v], Load(destination)), destination);
    });
  }

  const TileColumns columns;
  const size_t lhs_stride;
  const size_t block_size;
  const size_t prefetch_step_bytes;
  const size_t prefetch_stream_stride;
  // Each points into the current block.
  const ActivationBlock* lhs;
  const uint8_t* codes;
  const uint8_t* parameters;
  const char* prefetch_address;
};

template <int kRows, int kVectors, int kPrefetchLines, int kStreams = 1, DType kDType,
          ByteProduct kProduct>
HWY_NOINLINE void RunMicroKernel(const BlockGemmArgs<kDType, kProduct>& args, size_t first_row,
                                 size_t first_column, TilePrefetch prefetch) {
  constexpr bool kFillsMicroPanels = kVectors * kNumLanes % kMicroPanelColumns == 0;
  BlockTile<kRows, kVectors, kPrefetchLines, kStreams, kDType, kProduct> tile = {
      .columns = {args.micro_panel_bytes,
                  kFillsMicroPanels ? 0 : first_column % kMicroPanelColumns},
      .lhs_stride = args.lhs_stride,
      .block_size = args.block_size,
      .prefetch_step_bytes = static_cast<size_t>(prefetch.step_bytes),
      .prefetch_stream_stride = args.prefetch_stream_stride,
      .lhs = args.lhs + first_row * args.lhs_stride,
      .codes = args.rhs + first_column / kMicroPanelColumns * args.micro_panel_bytes,
      .prefetch_address = static_cast<const char*>(args.prefetch_address) + prefetch.offset_bytes};
  float* const output = args.output + first_row * args.output_stride + first_column;
  for (size_t block = 0; block < args.num_blocks; block += args.blocks_per_group) {
    tile.AccumulateGroup(std::min(args.blocks_per_group, args.num_blocks - block), output,
                         args.output_stride);
  }
}

template <DType kDType, ByteProduct kProduct>
HWY_INLINE void Gemm(int num_rows, const BlockGemmArgs<kDType, kProduct>& args) {
  if constexpr (HWY_TARGET == HWY_AVX2) {
    if (num_rows == 1) return RunSkinnyGemm<1, 4>(args);
  }
  RunTiles(num_rows, args);
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
