// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_GEMM_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_GEMM_GEMM_INL_H_
#undef CARAVAN_KERNELS_CPU_GEMM_GEMM_INL_H_
#else
#define CARAVAN_KERNELS_CPU_GEMM_GEMM_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <type_traits>

#include "base/numbers.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// The GEMM of the linear layers and of attention's QK and PV. `Lhs`, the element type of the left
// operand, is Bf16 if the CPU has a bf16 dot product, and otherwise float or int16_t. The right
// operand is packed as `RhsPair`: Bf16Pair, Int16Pair, Int8Pair or Fp8Pair. With an int16 left
// operand, the total K is at most kQuantGroupSize.

// The type that an operation writes for a later GEMM. An int16 operand is written as floats,
// because its scale depends on a whole quantization group.
template <typename Lhs>
using Activation = std::conditional_t<std::is_same_v<Lhs, int16_t>, float, Lhs>;

template <typename Lhs>
using AccumulatorTag =
    hn::Rebind<std::conditional_t<std::is_same_v<Lhs, int16_t>, int32_t, float>, FloatTag>;

inline constexpr int kTileRows = 6;
// The accumulators use 24 of 32 vector registers, or 12 of 16; the operands use the remainder.
inline constexpr int kTileVectors = HWY_ARCH_X86 && kNumLanes < 16 ? 2 : 4;
inline constexpr int kTileColumns = kTileVectors * kNumLanes;

// A core reads memory faster as several sequential streams than as one. Each is a micro-panel.
inline constexpr int kPrefetchStreams = kMicroPanelsPerPanel;

// A contiguous range of a panel along K. A panel of the paged KV cache has many segments.
template <typename RhsPair>
struct KSegment {
  std::array<const RhsPair*, kMicroPanelsPerPanel> micro_panels;
  const void* prefetch_address;
};

template <typename Lhs, typename RhsPair>
struct GemmArgs {
  static constexpr int kMaxTileRows = kTileRows;
  // The K loop prefetches once per iteration. The int16 loop is unrolled because its loop overhead
  // would otherwise be significant.
  static constexpr int kPrefetchK = std::is_same_v<Lhs, int16_t> ? 8 : 2;
  // A tile prefetches at most as many bytes as it reads.
  static constexpr int kMaxPrefetchBytes = kPrefetchK / 2 * kTileColumns * sizeof(RhsPair);
  // Up to this row count, the GEMM is bound by memory and prefetches kPrefetchStreams streams.
  static constexpr int kMaxMultiStreamRows =
      HWY_TARGET == HWY_AVX2 && std::is_same_v<Lhs, int16_t> ? 2 * kTileRows : 0;

  const Lhs* lhs;
  size_t lhs_stride;
  std::span<const KSegment<RhsPair>> segments;
  int segment_k;               // A multiple of 8.
  int segment_prefetch_bytes;  // For each stream. At most the size of a segment.
  float* output;               // [num_rows][kPanelColumns]
  size_t output_stride;
  bool accumulate;             // If true, the result is added to `output`.
  const float* column_scales;  // [kPanelColumns] Used only if the right operand is quantized.
  int lhs_scale_offset = 0;    // From the end of the segments to an int16 row's scale, in elements.
  size_t prefetch_stream_stride = 0;  // In bytes. 0 selects a single stream.
};

template <int kRows, size_t kVectors, typename Vec = FloatVec>
using AccumulatorTile = std::array<std::array<Vec, kVectors>, kRows>;

HWY_INLINE Uint32Vec LoadBf16Pairs(const Bf16Pair* source) { return hn::LoadU(kUint32Tag, source); }

HWY_INLINE Uint32Vec PackBf16Pairs(FloatPairs pairs) {
  return hn::Or(hn::ShiftRight<16>(hn::BitCast(kUint32Tag, pairs[0])),
                hn::BitCast(kUint32Tag, pairs[1]));
}

// Every int8 is exactly representable in bf16.
HWY_INLINE Uint32Vec LoadBf16Pairs(const Int8Pair* source) {
  return PackBf16Pairs(LoadFloatPairs(source));
}

// So is every Fp8.
HWY_INLINE Uint32Vec LoadBf16Pairs(const Fp8Pair* source) {
  return PackBf16Pairs(LoadFloatPairs(source));
}

// Each overload of AccumulatePair is the rank-2 update for k and k + 1. `load_rhs(v)` returns
// vector v of the right operand.

template <int kRows, size_t kVectors>
HWY_INLINE void AccumulatePair(const float* lhs, size_t stride, auto load_rhs,
                               AccumulatorTile<kRows, kVectors>& sums) {
#pragma GCC unroll 2
  for (int k = 0; k < 2; ++k) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const FloatVec lhs_value = Broadcast(lhs[row * stride + k]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = hn::MulAdd(lhs_value, load_rhs(v)[k], sums[row][v]);
      }
    }
  }
}

HWY_INLINE Uint32Vec BroadcastUint32(const void* source) {
  uint32_t bits;
  std::memcpy(&bits, source, sizeof(bits));
  return hn::Set(kUint32Tag, bits);
}

#if HWY_TARGET == HWY_AVX3
// Highway 1.0 has neither this instruction nor a target that includes it.
HWY_INLINE FloatVec MulAddBf16(Uint32Vec lhs, Uint32Vec rhs, FloatVec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(lhs.raw), "v"(rhs.raw));
  return sum;
}

template <int kRows, size_t kVectors>
HWY_INLINE void AccumulatePair(const Bf16* lhs, size_t stride, auto load_rhs,
                               AccumulatorTile<kRows, kVectors>& sums) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    const Uint32Vec lhs_pair = BroadcastUint32(lhs + row * stride);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      sums[row][v] = MulAddBf16(lhs_pair, load_rhs(v), sums[row][v]);
  }
}
#endif

// On these targets, pmaddwd does twice as many multiplications as a float instruction.
inline constexpr bool kUsesInt16Gemm = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SSE4;

inline constexpr hn::Repartition<int16_t, FloatTag> kInt16Tag;
using Int16Vec = hn::Vec<decltype(kInt16Tag)>;

HWY_INLINE Int32Vec MulAddInt16(Int16Vec lhs, Int16Vec rhs, Int32Vec sum) {
  Int32Vec unused_sum;
  sum = hn::ReorderWidenMulAccumulate(kInt32Tag, lhs, rhs, sum, unused_sum);
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SSE4
  asm("" : "+x"(sum.raw));  // Prevents reassociation of the additions, which spills registers.
#endif
  return sum;
}

template <int kRows, size_t kVectors>
HWY_INLINE void AccumulatePair(const int16_t* lhs, size_t stride, auto load_rhs,
                               AccumulatorTile<kRows, kVectors, Int32Vec>& sums) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    const Int16Vec lhs_pair = hn::BitCast(kInt16Tag, BroadcastUint32(lhs + row * stride));
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      sums[row][v] = MulAddInt16(lhs_pair, load_rhs(v), sums[row][v]);
  }
}

// Loads one vector of the right operand, in the type that AccumulatePair needs for `Lhs`.
template <typename Lhs, typename RhsPair>
HWY_INLINE auto LoadRhs(const RhsPair* source) {
  if constexpr (std::is_same_v<Lhs, float>) {
    return LoadFloatPairs(source);
  } else if constexpr (std::is_same_v<Lhs, Bf16>) {
    return LoadBf16Pairs(source);
  } else if constexpr (std::is_same_v<RhsPair, Int16Pair>) {
    return hn::BitCast(kInt16Tag, hn::LoadU(kInt32Tag, source));
  } else {
    const hn::Rebind<int8_t, hn::Repartition<Lhs, FloatTag>> int8_tag;
    return hn::PromoteTo(kInt16Tag, hn::LoadU(int8_tag, reinterpret_cast<const int8_t*>(source)));
  }
}

// The range that one tile prefetches, relative to each KSegment::prefetch_address.
struct TilePrefetch {
  int offset_bytes;
  int step_bytes;  // For each kPrefetchK inputs.
};

template <int kLinesPerStream, int kStreams = 1>
HWY_INLINE void PrefetchLines(const char* address, size_t stream_stride = 0) {
#pragma GCC unroll 64
  for (int i = 0; i < kLinesPerStream * kStreams; ++i) {
    __builtin_prefetch(address + i % kStreams * stream_stride + i / kStreams * 64, 0, 2);
  }
}

// Calls `function(row, v)` in a fully unrolled loop.
template <int kRows, int kVectors>
HWY_INLINE void ForEachTileElement(auto function) {
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) function(i / kVectors, i % kVectors);
}

template <int kRows, int kVectors, int kPrefetchLines, int kStreams = 1, typename Lhs,
          typename RhsPair>
HWY_NOINLINE void RunMicroKernel(const GemmArgs<Lhs, RhsPair>& args, size_t first_row,
                                 size_t first_column, TilePrefetch prefetch) {
  // A tile as wide as the panel starts at column 0; the assignment enables constant folding.
  if constexpr (kVectors * kNumLanes == kPanelColumns) first_column = 0;
  constexpr bool kIsInt16 = std::is_same_v<Lhs, int16_t>;
  AccumulatorTile<kRows, kVectors, hn::Vec<AccumulatorTag<Lhs>>> sums;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = hn::Zero(AccumulatorTag<Lhs>());
  }

  const Lhs* lhs = args.lhs + first_row * args.lhs_stride;
  for (const KSegment<RhsPair>& segment : args.segments) {
    const char* prefetch_address =
        static_cast<const char*>(segment.prefetch_address) + prefetch.offset_bytes;
    std::array<const RhsPair*, kVectors> rhs;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      rhs[v] = segment.micro_panels[first_column / kMicroPanelColumns +
                                    v * kNumLanes / kMicroPanelColumns] +
               first_column % kMicroPanelColumns + v * kNumLanes % kMicroPanelColumns;
    }
    for (size_t offset = 0; offset < GetMicroPanelSize(args.segment_k);) {
      PrefetchLines<kPrefetchLines, kStreams>(prefetch_address, args.prefetch_stream_stride);
      prefetch_address += prefetch.step_bytes;
#pragma GCC unroll 4
      for (int i = 0; i < GemmArgs<Lhs, RhsPair>::kPrefetchK / 2;
           ++i, offset += kMicroPanelColumns, lhs += 2) {
        const auto load_rhs = [&](int v) HWY_ATTR { return LoadRhs<Lhs>(rhs[v] + offset); };
        AccumulatePair<kRows>(lhs, args.lhs_stride, load_rhs, sums);
      }
    }
  }

  float* const output = args.output + first_row * args.output_stride + first_column;
  const size_t output_stride = args.output_stride;
  const bool accumulate = args.accumulate;
  const float* const column_scales = args.column_scales;
  const size_t lhs_stride = args.lhs_stride;
  lhs += args.lhs_scale_offset;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* const destination = output + i / kVectors * output_stride + i % kVectors * kNumLanes;
    FloatVec sum;
    if constexpr (kIsInt16) {
      const Uint32Vec row_scale = BroadcastUint32(lhs + i / kVectors * lhs_stride);
      sum = hn::Mul(hn::ConvertTo(kFloatTag, sums[i / kVectors][i % kVectors]),
                    hn::BitCast(kFloatTag, row_scale));
    } else {
      sum = sums[i / kVectors][i % kVectors];
    }
    if constexpr (!std::is_same_v<RhsPair, Bf16Pair>) {
      sum = hn::Mul(sum, Load(column_scales + first_column + i % kVectors * kNumLanes));
    }
    Store(accumulate ? hn::Add(Load(destination), sum) : sum, destination);
  }
}

template <int kRows, int kVectors, typename Args>
HWY_INLINE void DispatchMicroKernel(int num_rows, const Args& args, int first_row, int first_column,
                                    TilePrefetch prefetch) {
  if constexpr (kRows > 1) {
    if (num_rows < kRows) {
      return DispatchMicroKernel<kRows - 1, kVectors>(num_rows, args, first_row, first_column,
                                                      prefetch);
    }
  }
  constexpr int kMaxPrefetchLines = CeilDiv(Args::kMaxPrefetchBytes * kVectors / kTileVectors, 64);
  if constexpr (Args::kMaxMultiStreamRows > 0) {
    if (args.prefetch_stream_stride != 0) {
      constexpr int kLinesPerStream = CeilDiv(kMaxPrefetchLines, kPrefetchStreams);
      return RunMicroKernel<kRows, kVectors, kLinesPerStream, kPrefetchStreams>(
          args, first_row, first_column, prefetch);
    }
  }
  if (prefetch.step_bytes > 64) {
    RunMicroKernel<kRows, kVectors, kMaxPrefetchLines>(args, first_row, first_column, prefetch);
  } else {
    RunMicroKernel<kRows, kVectors, 1>(args, first_row, first_column, prefetch);
  }
}

// With at most three rows, AVX2 has enough registers to read several micro-panels at once. The
// hardware prefetcher handles these long sequential streams faster than software prefetching does.
template <int kRows, int kMicroPanels>
HWY_INLINE void RunSkinnyGemm(const auto& args) {
  for (int column = 0; column < kPanelColumns; column += kMicroPanels * kMicroPanelColumns) {
    RunMicroKernel<kRows, kMicroPanels * kMicroPanelColumns / kNumLanes, 0>(args, 0, column, {});
  }
}

// Each output is accumulated in order of increasing k, so it is bitwise independent of the tiling.
// The prefetches are distributed over all tiles, so memory reads overlap the whole GEMM. `Args`
// selects the micro-kernel.
template <int kNumColumns = kPanelColumns, typename Args>
HWY_INLINE void RunTiles(int num_rows, const Args& args) {
  constexpr int kColumnStep = std::min(kNumColumns, kTileColumns);
  const int num_row_tiles = CeilDiv(num_rows, Args::kMaxTileRows);
  const int num_steps = args.segment_k / Args::kPrefetchK;
  const int total_step_count = num_row_tiles * (kNumColumns / kColumnStep) * num_steps;
  TilePrefetch prefetch = {.offset_bytes = 0,
                           .step_bytes = CeilDiv(args.segment_prefetch_bytes, total_step_count)};
  for (int column = 0; column < kNumColumns; column += kColumnStep) {
    for (int tile = 0, row = 0; tile < num_row_tiles; ++tile) {
      const int num_tile_rows = (num_rows - row) / (num_row_tiles - tile);
      DispatchMicroKernel<Args::kMaxTileRows, kColumnStep / kNumLanes>(num_tile_rows, args, row,
                                                                       column, prefetch);
      row += num_tile_rows;
      prefetch.offset_bytes += prefetch.step_bytes * num_steps;
    }
  }
}

template <typename Lhs, typename RhsPair>
HWY_INLINE void Gemm(int num_rows, const GemmArgs<Lhs, RhsPair>& args) {
  if constexpr (HWY_TARGET == HWY_AVX2) {
    // Excludes attention, in which K is split into segments or is a single KV tile.
    if (args.segments.size() == 1 && args.segment_k > kMicroPanelColumns) {
      if (num_rows == 1) return RunSkinnyGemm<1, 4>(args);
      if constexpr (std::is_same_v<RhsPair, Int16Pair>) {
        if (num_rows == 2) return RunSkinnyGemm<2, 2>(args);
        if (num_rows == 3) return RunSkinnyGemm<3, 2>(args);
      }
    }
  }
  RunTiles(num_rows, args);
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
