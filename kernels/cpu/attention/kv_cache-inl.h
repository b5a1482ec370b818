// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_ATTENTION_KV_CACHE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_ATTENTION_KV_CACHE_INL_H_
#undef CARAVAN_KERNELS_CPU_ATTENTION_KV_CACHE_INL_H_
#else
#define CARAVAN_KERNELS_CPU_ATTENTION_KV_CACHE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cpu/gemm/quantize-inl.h"
#include "kernels/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// A value is quantized before the other tokens of its chunk, the K dimension of PV, are known. This
// limit keeps the L2 norm of any column over a chunk below 2^16.
inline constexpr int kMaxInt16ValueMagnitude = 4095;
static_assert(int64_t{kMaxInt16ValueMagnitude} * kMaxInt16ValueMagnitude * kKvChunkTokens <
              int64_t{1} << 32);

HWY_INLINE void ApplyRope(float* head, int num_pairs, const float* cos_sin) {
  int pair = 0;
  for (; pair + kNumLanes <= num_pairs; pair += kNumLanes) {
    const FloatVec cos = Load(cos_sin + pair);
    const FloatVec sin = Load(cos_sin + num_pairs + pair);
    const FloatVec x = Load(head + pair);
    const FloatVec y = Load(head + num_pairs + pair);
    Store(hn::NegMulAdd(y, sin, hn::Mul(x, cos)), head + pair);
    Store(hn::MulAdd(x, sin, hn::Mul(y, cos)), head + num_pairs + pair);
  }
  for (; pair < num_pairs; ++pair) {
    const float x = head[pair];
    const float y = head[num_pairs + pair];
    head[pair] = x * cos_sin[pair] - y * cos_sin[num_pairs + pair];
    head[num_pairs + pair] = y * cos_sin[pair] + x * cos_sin[num_pairs + pair];
  }
}

HWY_INLINE void StoreBf16Key(const float* key, int head_size, int token_in_tile, Bf16Pair* keys) {
  std::array<uint16_t, kMaxHeadSize> bf16_key;
  const hn::Rebind<uint16_t, FloatTag> bf16_tag;
  for (int i = 0; i < head_size; i += kNumLanes) {
    hn::StoreU(hn::TruncateTo(bf16_tag, RoundToBf16(Load(key + i))), bf16_tag, &bf16_key[i]);
  }
  for (int i = 0; i < head_size; i += 2) {
    std::memcpy(keys + GetMicroPanelSize(i) + token_in_tile, &bf16_key[i], sizeof(Bf16Pair));
  }
}

HWY_INLINE void StoreBf16Value(const float* value, int head_size, int token_in_tile,
                               Bf16Pair* values) {
  const int shift = token_in_tile % 2 * 16;
  const Uint32Vec paired_token_mask = hn::Set(kUint32Tag, 0xffff0000U >> shift);
  for (int i = 0; i < head_size; i += kNumLanes) {
    Bf16Pair* const pairs = values + GetValueOffset(token_in_tile, i);
    const Uint32Vec paired_token_bits = hn::And(hn::LoadU(kUint32Tag, pairs), paired_token_mask);
    hn::StoreU(hn::Or(paired_token_bits, hn::ShiftLeftSame(RoundToBf16(Load(value + i)), shift)),
               kUint32Tag, pairs);
  }
}

// A NaN still propagates through the token's key, but only to the queries that attend to the token.
HWY_INLINE void ZeroNonFiniteElements(float* value, int head_size) {
  for (int i = 0; i < head_size; i += kNumLanes) {
    const FloatVec elements = Load(value + i);
    Store(hn::IfThenElseZero(hn::Lt(hn::Abs(elements), Broadcast(3e38F)), elements), value + i);
  }
}

template <typename Pair>
HWY_INLINE void StoreQuantizedKv(const float* key, const float* value, int head_size,
                                 int token_in_tile, const QuantizedKvTile<Pair>& tile) {
  tile.key_scales[token_in_tile] = QuantizeColumn(key, head_size, tile.keys + token_in_tile);

  static_assert(kKvChunkTokens <= kQuantGroupSize);
  constexpr int kMaxMagnitude = std::is_same_v<Pair, Int16Pair> ? kMaxInt16ValueMagnitude : 127;
  const float scale = tile.value_scales[token_in_tile] =
      ComputeAbsMax(value, head_size) / kMaxMagnitude;
  std::array<PairElement<Pair>, kMaxHeadSize> quantized_value;
  QuantizeValues(value, head_size, scale, quantized_value.data());
  for (int offset = 0; offset < head_size; offset += kMicroPanelColumns) {
    auto* const pairs =
        reinterpret_cast<std::byte*>(tile.values + GetValueOffset(token_in_tile, offset));
    for (int i = 0; i < kMicroPanelColumns; ++i) {
      std::memcpy(pairs + (2 * i + token_in_tile % 2) * sizeof(Pair) / 2,
                  &quantized_value[offset + i], sizeof(Pair) / 2);
    }
  }
}

HWY_INLINE void DequantizePairs(const Int8Pair* source, FloatVec even_scale, FloatVec odd_scale,
                                Bf16Pair* output) {
  const auto [even_elements, odd_elements] = LoadFloatPairs(source);
  hn::StoreU(hn::Or(RoundToBf16(hn::Mul(even_elements, even_scale)),
                    hn::ShiftLeft<16>(RoundToBf16(hn::Mul(odd_elements, odd_scale)))),
             kUint32Tag, output);
}

// Writes `tile` to `output` in the layout of a bf16 tile.
HWY_INLINE void DequantizeKvTile(const QuantizedKvTile<Int8Pair>& tile, int head_size,
                                 Bf16Pair* output) {
  const size_t num_pairs = GetMicroPanelSize(head_size);
  for (size_t i = 0; i < num_pairs; i += kNumLanes) {
    const FloatVec key_scales = Load(tile.key_scales + i % kMicroPanelColumns);
    DequantizePairs(tile.keys + i, key_scales, key_scales, output + i);
    const float* const value_scales =
        tile.value_scales + i / kMicroPanelColumns * 2 % kKvTileTokens;
    DequantizePairs(tile.values + i, Broadcast(value_scales[0]), Broadcast(value_scales[1]),
                    output + num_pairs + i);
  }
}

inline void ApplyRopeAndCacheTile(const AttentionArgs& args, const QueryTile& query_tile,
                                  const float* rope_table) {
  const KvLayer& kv = args.kv;
  const auto get_kv_tile = [&](int head) {
    return kv.GetTile(GetPhysicalTileIndex(query_tile.block_table,
                                           query_tile.first_position / kKvTileTokens, head,
                                           kv.num_kv_heads, kv.tiles_per_block));
  };
  for (int head = 0; head < kv.num_kv_heads; ++head)
    PrefetchForWrite(get_kv_tile(head), kv.tile_size);
  for (int i = 0; i < query_tile.num_tokens; ++i) {
    const size_t token_index = query_tile.first_token_index + i;
    const int position = query_tile.first_position + i;
    float* const qkv = args.qkv.data + token_index * args.qkv.stride;
    for (int head = 0; head < args.num_heads + kv.num_kv_heads; ++head) {
      ApplyRope(qkv + head * kv.head_size, args.num_rope_pairs,
                rope_table + token_index * 2 * args.num_rope_pairs);
    }
    for (int head = 0; head < kv.num_kv_heads; ++head) {
      const float* const key = qkv + (args.num_heads + head) * kv.head_size;
      float* const value = qkv + (args.num_heads + kv.num_kv_heads + head) * kv.head_size;
      ZeroNonFiniteElements(value, kv.head_size);
      Bf16Pair* const kv_tile = get_kv_tile(head);
      const int token_in_tile = position % kKvTileTokens;
      if (kv.dtype == DType::kInt8) {
        StoreQuantizedKv(key, value, kv.head_size, token_in_tile,
                         QuantizedKvTile<Int8Pair>(kv_tile, kv.head_size));
      } else if (kv.dtype == DType::kInt16) {
        StoreQuantizedKv(key, value, kv.head_size, token_in_tile,
                         QuantizedKvTile<Int16Pair>(kv_tile, kv.head_size));
      } else {
        StoreBf16Key(key, kv.head_size, token_in_tile, kv_tile);
        StoreBf16Value(value, kv.head_size, token_in_tile,
                       kv_tile + GetMicroPanelSize(kv.head_size));
      }
    }
  }
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
