// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_ATTENTION_ATTENTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_ATTENTION_ATTENTION_INL_H_
#undef CARAVAN_KERNELS_CPU_ATTENTION_ATTENTION_INL_H_
#else
#define CARAVAN_KERNELS_CPU_ATTENTION_ATTENTION_INL_H_
#endif

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "kernels/cpu/attention/kv_cache-inl.h"
#include "kernels/cpu/gemm/gemm-inl.h"
#include "kernels/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// Attention for one SharedPrefixGroup and one KV head. A query is one query head of one token. All
// the query heads of the KV head are processed together, so they share every key and value load.
template <typename Lhs, typename RhsPair>
class AttentionKernel {
 public:
  AttentionKernel(const AttentionArgs& args, const AttentionTask& task,
                  const int64_t* kv_tile_indices, float* scratch)
      : args_(args),
        group_(*task.group),
        kv_head_(task.kv_head),
        head_size_(args.kv.head_size),
        accumulator_stride_(PadToPanels(head_size_)),
        query_stride_(head_size_ + (kIsInt16 ? kInt16PerScale : 0)),
        queries_per_token_(args.num_heads / args.kv.num_kv_heads),
        num_queries_(group_.num_tokens * queries_per_token_),
        kv_tile_indices_(kv_tile_indices),
        dequantized_chunk_(reinterpret_cast<Bf16Pair*>(scratch)),
        scores_(scratch + kKvChunkTokens * head_size_),
        probs_(reinterpret_cast<Lhs*>(scores_ + kMaxSliceQueries * kScoreStride)),
        accumulators_(scores_ + 2 * kMaxSliceQueries * kScoreStride),
        queries_(reinterpret_cast<Lhs*>(accumulators_ + num_queries_ * accumulator_stride_)),
        exp_sums_(accumulators_ + 2 * num_queries_ * accumulator_stride_),
        max_scores_(exp_sums_ + num_queries_ * kNumLanes) {}

  void ComputeAttention(GemmInput output) {
    for (int token = 0; const QueryTile& tile : group_.query_tiles) {
      for (int i = 0; i < tile.num_tokens; ++i) {
        tokens_[token++] = {tile.first_token_index + i, tile.first_position + i};
      }
    }
    for (int query = 0; query < num_queries_; ++query) {
      PrefetchForWrite(GetOutputAddress(query, output), head_size_);
      InitializeQuery(query);
    }
    for (const AttentionPass& pass : group_.passes) RunPass(pass);
    for (int query = 0; query < num_queries_; ++query) WriteOutput(query, output);
  }

 private:
  static constexpr bool kIsInt16 = std::is_same_v<Lhs, int16_t>;
  // PV's column scales. The values' per-token scales are multiplied into probs_ instead.
  static constexpr auto kUnitScales = [] {
    std::array<float, kPanelColumns> scales;
    scales.fill(1);
    return scales;
  }();

  // A range of queries, and the KV tiles of one chunk that they attend to.
  struct Slice {
    int first_query;
    int num_queries;
    int first_kv_position;
    int num_kv_tiles;
    // The byte range that this slice prefetches in each half of each tile of the next chunk.
    int prefetch_offset_bytes;
    int prefetch_bytes;
  };

  void RunPass(const AttentionPass& pass) {
    const int num_queries = pass.num_tokens * queries_per_token_;
    const int num_slices = CeilDiv(num_queries, kMaxSliceQueries);
    const int prefetch_bytes = GetHalfTileBytes() / num_slices;
    const int first_tile_in_window = FindFirstTileInWindow(pass);
    kv_tile_indices_ += first_tile_in_window - pass.first_kv_tile;
    for (int first_tile = first_tile_in_window, num_tiles = 0; first_tile < pass.end_kv_tile;
         first_tile += num_tiles) {
      num_tiles =
          std::min(kTilesPerChunk - first_tile % kTilesPerChunk, pass.end_kv_tile - first_tile);
      for (int i = 0; i < num_tiles; ++i) {
        kv_tiles_[i] = args_.kv.GetTile(kv_tile_indices_[i]);
        prefetch_tiles_[i] =
            reinterpret_cast<const char*>(args_.kv.GetTile(kv_tile_indices_[kTilesPerChunk + i]));
      }
      kv_tile_indices_ += num_tiles;
      if constexpr (kIsInt16) {
        GatherScales(num_tiles);
      } else if (args_.kv.dtype == DType::kInt8) {
        DequantizeChunk(num_tiles);
      }

      for (int i = 0, query_offset = 0; i < num_slices; ++i) {
        const Slice slice = {
            .first_query = pass.first_token_index * queries_per_token_ + query_offset,
            .num_queries = (num_queries - query_offset) / (num_slices - i),
            .first_kv_position = first_tile * kKvTileTokens,
            .num_kv_tiles = num_tiles,
            .prefetch_offset_bytes = i * prefetch_bytes,
            .prefetch_bytes = prefetch_bytes};
        ComputeQk(slice);
        UpdateOnlineSoftmax(slice);
        AccumulatePv(slice);
        query_offset += slice.num_queries;
      }
    }
  }

  // All layers share one plan, so a layer with a smaller window skips the first tiles of a pass.
  int FindFirstTileInWindow(const AttentionPass& pass) const {
    const std::span tokens(&tokens_[pass.first_token_index], pass.num_tokens);
    const int min_position = std::ranges::min(tokens, {}, &QueryToken::position).position;
    return std::clamp((min_position + 1 - args_.window_size) / kKvTileTokens, pass.first_kv_tile,
                      pass.end_kv_tile);
  }

  int GetHalfTileBytes() const { return args_.kv.tile_size * sizeof(Bf16Pair) / 2; }

  // Each KSegment prefetches half a tile. ComputeQk covers the first num_kv_tiles halves, and
  // AccumulatePv the remaining halves.
  const char* GetPrefetchAddress(int half_tile) const {
    return prefetch_tiles_[half_tile / 2] + half_tile % 2 * GetHalfTileBytes();
  }

  const RhsPair* GetKeys(int tile) const {
    return reinterpret_cast<const RhsPair*>(kv_tiles_[tile]);
  }

  void GatherScales(int num_tiles) {
    for (int i = 0; i < num_tiles; ++i) {
      const QuantizedKvTile<RhsPair> tile(kv_tiles_[i], head_size_);
      std::copy_n(tile.key_scales, kKvTileTokens, &key_scales_[i * kKvTileTokens]);
      std::copy_n(tile.value_scales, kKvTileTokens, &value_scales_[i * kKvTileTokens]);
    }
  }

  void DequantizeChunk(int num_tiles) {
    for (int i = 0; i < num_tiles; ++i) {
      Bf16Pair* const bf16_tile = dequantized_chunk_ + 2 * i * GetMicroPanelSize(head_size_);
      DequantizeKvTile(QuantizedKvTile<Int8Pair>(kv_tiles_[i], head_size_), head_size_, bf16_tile);
      kv_tiles_[i] = bf16_tile;
    }
  }

  // The offset of `query` in a [num_tokens][stride] tensor whose rows start with the query heads.
  size_t GetQueryOffset(int query, size_t stride) const {
    return tokens_[query / queries_per_token_].batch_index * stride +
           (kv_head_ * queries_per_token_ + query % queries_per_token_) * head_size_;
  }

  Activation<Lhs>* GetOutputAddress(int query, GemmInput output) const {
    return static_cast<Activation<Lhs>*>(output.data) + GetQueryOffset(query, output.stride);
  }

  void InitializeQuery(int query) {
    const float* const source = args_.qkv.data + GetQueryOffset(query, args_.qkv.stride);
    Lhs* const lhs = queries_ + query * query_stride_;
    if constexpr (kIsInt16) QuantizeRow(source, head_size_, lhs);
    for (int i = 0; i < accumulator_stride_; i += kNumLanes) {
      if constexpr (!kIsInt16) {
        if (i < head_size_) Store(Load(source + i), lhs + i);
      }
      Store(hn::Zero(kFloatTag), accumulators_ + query * accumulator_stride_ + i);
    }
    // Finite, because the first chunk may be entirely outside the query's sliding window.
    max_scores_[query] = kLowestFloat;
    Store(hn::Zero(kFloatTag), exp_sums_ + query * kNumLanes);
  }

  // K is split into four segments, so that a panel has one prefetch address for each of its tiles.
  // K is split into two if head_size_ / 4 is not a multiple of 8, as Gemm requires.
  void ComputeQk(const Slice& slice) {
    const int num_segments = head_size_ % 32 == 0 ? kMicroPanelsPerPanel : 2;
    const int segment_k = head_size_ / num_segments;
    for (int first_tile = 0; first_tile < slice.num_kv_tiles; first_tile += kMicroPanelsPerPanel) {
      std::array<KSegment<RhsPair>, kMicroPanelsPerPanel> segments;
      for (int micro_panel = 0; micro_panel < kMicroPanelsPerPanel; ++micro_panel) {
        const int tile = std::min(first_tile + micro_panel, slice.num_kv_tiles - 1);
        for (int segment = 0; segment < num_segments; ++segment) {
          segments[segment].micro_panels[micro_panel] =
              GetKeys(tile) + segment * GetMicroPanelSize(segment_k);
        }
        segments[micro_panel].prefetch_address =
            GetPrefetchAddress(tile) + slice.prefetch_offset_bytes;
      }
      Gemm<Lhs, RhsPair>(slice.num_queries,
                         {.lhs = queries_ + slice.first_query * query_stride_,
                          .lhs_stride = query_stride_,
                          .segments = std::span(segments).first(num_segments),
                          .segment_k = segment_k,
                          .segment_prefetch_bytes = slice.prefetch_bytes,
                          .output = scores_ + first_tile * kKvTileTokens,
                          .output_stride = kScoreStride,
                          .accumulate = false,
                          .column_scales = &key_scales_[first_tile * kKvTileTokens]});
    }
  }

  // Applies the sliding-window and causal masks to `scores`, and returns their maximum.
  HWY_INLINE float MaskAndReduceMax(int query, const Slice& slice, float* scores) const {
    const int num_kv_tokens = slice.num_kv_tiles * kKvTileTokens;
    const int causal_end =
        tokens_[query / queries_per_token_].position + 1 - slice.first_kv_position;
    std::fill_n(scores, std::clamp(causal_end - args_.window_size, 0, num_kv_tokens), -kInfinity);
    if (causal_end < num_kv_tokens) {
      for (int i = 0; i < kKvTileTokens; i += kNumLanes) {
        Store(Broadcast(-kInfinity), scores + causal_end + i);
      }
    }
    return ReduceMax(scores, num_kv_tokens);
  }

  // Works in base 2. All maxima are computed first, so that the reductions' latencies overlap.
  void UpdateOnlineSoftmax(const Slice& slice) {
    const float scale = args_.score_scale;
    std::array<float, kMaxSliceQueries> new_max_scores;
    for (int i = 0; i < slice.num_queries; ++i) {
      const int query = slice.first_query + i;
      new_max_scores[i] = std::max(
          max_scores_[query], scale * MaskAndReduceMax(query, slice, scores_ + i * kScoreStride));
    }

    const int num_kv_tokens = slice.num_kv_tiles * kKvTileTokens;
    const int head_size = head_size_;
    for (int i = 0; i < slice.num_queries; ++i) {
      const int query = slice.first_query + i;
      const FloatVec rescale =
          Exp2(Broadcast(std::exchange(max_scores_[query], new_max_scores[i]) - new_max_scores[i]));
      float* const accumulator = accumulators_ + query * accumulator_stride_;
      for (int j = 0; j < head_size; j += kNumLanes) {
        Store(hn::Mul(Load(accumulator + j), rescale), accumulator + j);
      }

      float* const scores = scores_ + i * kScoreStride;
      Lhs* const probs = probs_ + i * kScoreStride;
      const FloatVec max_score = Broadcast(new_max_scores[i]);
      FloatVec exp_sum = hn::Zero(kFloatTag);
      FloatVec sum_of_squares = Broadcast(kMinSumOfSquares);
      for (int j = 0; j < num_kv_tokens; j += kNumLanes) {
        const FloatVec prob = FastExp2(hn::MulSub(Load(scores + j), Broadcast(scale), max_score));
        exp_sum = hn::Add(exp_sum, prob);
        if constexpr (kIsInt16) {
          const FloatVec scaled_prob = hn::Mul(prob, Load(&value_scales_[j]));
          sum_of_squares = hn::MulAdd(scaled_prob, scaled_prob, sum_of_squares);
          Store(scaled_prob, scores + j);
        } else {
          Store(prob, probs + j);
        }
      }
      Store(hn::MulAdd(Load(exp_sums_ + query * kNumLanes), rescale, exp_sum),
            exp_sums_ + query * kNumLanes);
      if constexpr (kIsInt16)
        QuantizeGroup(scores, num_kv_tokens, ReduceSum(sum_of_squares), probs);
    }
  }

  // Each KV tile is one KSegment. A panel that extends past the head repeats the last micro-panel,
  // whose results go to the padding of accumulators_.
  void AccumulatePv(const Slice& slice) {
    constexpr size_t kMicroPanelSize = GetMicroPanelSize(kKvTileTokens);
    const int num_panels = accumulator_stride_ / kPanelColumns;
    const int last_micro_panel = head_size_ / kMicroPanelColumns - 1;
    const int prefetch_bytes = slice.prefetch_bytes / num_panels;
    for (int panel = 0; panel < num_panels; ++panel) {
      const int prefetch_offset_bytes = slice.prefetch_offset_bytes + panel * prefetch_bytes;
      std::array<KSegment<RhsPair>, kTilesPerChunk> segments;
      for (int tile = 0; tile < slice.num_kv_tiles; ++tile) {
        const RhsPair* const values = GetKeys(tile) + GetMicroPanelSize(head_size_);
        for (int micro_panel = 0; micro_panel < kMicroPanelsPerPanel; ++micro_panel) {
          segments[tile].micro_panels[micro_panel] =
              values + std::min(panel * kMicroPanelsPerPanel + micro_panel, last_micro_panel) *
                           kMicroPanelSize;
        }
        segments[tile].prefetch_address =
            GetPrefetchAddress(slice.num_kv_tiles + tile) + prefetch_offset_bytes;
      }
      Gemm<Lhs, RhsPair>(slice.num_queries,
                         {.lhs = probs_,
                          .lhs_stride = kScoreStride,
                          .segments = std::span(segments).first(slice.num_kv_tiles),
                          .segment_k = kKvTileTokens,
                          .segment_prefetch_bytes = prefetch_bytes,
                          .output = accumulators_ + slice.first_query * accumulator_stride_ +
                                    panel * kPanelColumns,
                          .output_stride = static_cast<size_t>(accumulator_stride_),
                          .accumulate = true,
                          .column_scales = kUnitScales.data()});
    }
  }

  void WriteOutput(int query, GemmInput output) {
    auto* const destination = GetOutputAddress(query, output);
    const FloatVec scale = Broadcast(1 / ReduceSum(Load(exp_sums_ + query * kNumLanes)));
    for (int i = 0; i < head_size_; i += kNumLanes) {
      Store(hn::Mul(Load(accumulators_ + query * accumulator_stride_ + i), scale), destination + i);
    }
  }

  const AttentionArgs& args_;
  const SharedPrefixGroup& group_;
  const int kv_head_;
  const int head_size_;
  const int accumulator_stride_;
  const size_t query_stride_;
  const int queries_per_token_;
  const int num_queries_;
  const int64_t* kv_tile_indices_;  // Advances by one chunk at a time.

  Bf16Pair* const dequantized_chunk_;  // A bf16 copy of one chunk of an int8 cache.
  float* const scores_;                // [kMaxSliceQueries][kScoreStride]
  Lhs* const probs_;                   // [kMaxSliceQueries][kScoreStride] Unnormalized.
  float* const accumulators_;          // [num_queries][accumulator_stride] The running PV.
  Lhs* const queries_;                 // [num_queries][query_stride]
  float* const exp_sums_;    // [num_queries][kNumLanes] The softmax denominator, per lane.
  float* const max_scores_;  // [num_queries] The running maximum scaled score.
  struct QueryToken {
    int batch_index;
    int position;
  };
  std::array<QueryToken, kKvTileTokens> tokens_;
  std::array<Bf16Pair*, kTilesPerChunk> kv_tiles_;  // The tiles of the current chunk.
  std::array<const char*, kTilesPerChunk> prefetch_tiles_;
  alignas(64) std::array<float, kKvChunkTokens> key_scales_{};
  alignas(64) std::array<float, kKvChunkTokens> value_scales_;
};

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
