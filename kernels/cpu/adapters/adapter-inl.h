// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_ADAPTERS_ADAPTER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_ADAPTERS_ADAPTER_INL_H_
#undef CARAVAN_KERNELS_CPU_ADAPTERS_ADAPTER_INL_H_
#else
#define CARAVAN_KERNELS_CPU_ADAPTERS_ADAPTER_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/adapters/adapter_task.h"
#include "kernels/cpu/gemm/gemm-inl.h"
#include "kernels/cpu/gemm/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// Runs an AdapterTask: for each update, a shrink GEMM with `a` and an expand GEMM with `b`. One
// thread does both, so they need no barrier between them.
template <typename Lhs, typename RhsPair>
class AdapterKernel {
 public:
  AdapterKernel(const AdapterTask& task, float* scratch)
      : task_(task),
        num_rows_(static_cast<int>(task.rows.size())),
        products_{scratch, num_rows_, kMaxAdapterRank, kRankStride},
        scaled_products_{reinterpret_cast<Lhs*>(products_.GetRow(kMaxAdapterTaskRows)), num_rows_,
                         kMaxAdapterRank, kRankStride},
        inputs_{reinterpret_cast<Lhs*>(products_.GetRow(2 * kMaxAdapterTaskRows)), num_rows_,
                task.input.num_columns, GetInputStride(task.input.num_columns)} {}

  void ComputeDeltas() const {
    GatherInputs();
    int column = task_.first_column;
    for (const PackedUpdate& update : task_.updates) {
      const int first_column = std::max(column, update.first_column);
      const int end_column = std::min(task_.end_column, update.first_column + update.b.num_outputs);
      if (first_column >= end_column) continue;
      ZeroDeltas(column, first_column);
      RunShrinkGemm(update.a);
      ScaleProducts(update);
      RunExpandGemm(update, first_column - update.first_column, end_column - update.first_column);
      column = end_column;
    }
    ZeroDeltas(column, task_.end_column);
  }

 private:
  static constexpr bool kIsInt16 = std::is_same_v<Lhs, int16_t>;
  static constexpr int kRankStride = GetActivationStride(kMaxAdapterRank);
  // A matrix's updates are contiguous and in the order of their use, so one stream covers them.
  static constexpr int kPrefetchDistanceBytes = 4096;

  static int GetInputStride(int num_inputs) {
    return kIsInt16 ? GetInt16Stride(num_inputs) : GetActivationStride(num_inputs);
  }

  void GatherInputs() const {
    const int num_inputs = inputs_.num_columns;
    for (int i = 0; i < num_rows_; ++i) {
      const int row = task_.rows[i] - task_.first_row;
      if constexpr (kIsInt16) {
        if (!task_.is_input_int16) {
          QuantizeRow(task_.input.Cast<float>().GetRow(row), num_inputs, inputs_.GetRow(i));
          continue;
        }
      }
      std::copy_n(task_.input.Cast<Lhs>().GetRow(row), kIsInt16 ? inputs_.stride : num_inputs,
                  inputs_.GetRow(i));
    }
  }

  void ScaleProducts(const PackedUpdate& update) const {
    const int rank = update.a.num_outputs;
    for (int row = 0; row < num_rows_; ++row) {
      float* const products = products_.GetRow(row);
      for (int i = 0; i < rank; i += kNumLanes) {
        const FloatVec values = hn::Mul(Load(products + i), Broadcast(update.scale));
        if constexpr (kIsInt16) {
          Store(values, products + i);
        } else {
          Store(values, scaled_products_.GetRow(row) + i);
        }
      }
      if constexpr (kIsInt16) QuantizeRow(products, rank, scaled_products_.GetRow(row));
    }
  }

  void ZeroDeltas(int first_column, int end_column) const {
    for (int row = 0; row < num_rows_; ++row) {
      std::fill(task_.deltas.GetRow(row) + first_column, task_.deltas.GetRow(row) + end_column, 0);
    }
  }

  // A rank is usually less than a panel, so this multiplies one micro-panel at a time.
  void RunShrinkGemm(const Matrix& a) const {
    const int group_size = kIsInt16 ? kQuantGroupSize : a.num_inputs;
    KSegment<RhsPair> segment = {};
    GemmArgs<Lhs, RhsPair> args = {.lhs_stride = static_cast<size_t>(inputs_.stride),
                                   .segments = {&segment, 1},
                                   .output_stride = kRankStride};
    const auto* rhs = static_cast<const RhsPair*>(a.data);
    for (int column = 0; column < a.num_outputs; column += kMicroPanelColumns) {
      args.lhs = inputs_.data;
      args.output = products_.data + column;
      if constexpr (kIsInt16) args.column_scales = a.format.scales + column;
      for (int k = 0; k < a.num_inputs; k += group_size) {
        args.segment_k = std::min(group_size, a.num_inputs - k);
        args.segment_prefetch_bytes = GetMicroPanelSize(args.segment_k) * sizeof(RhsPair);
        args.accumulate = k > 0;
        segment.micro_panels[0] = rhs;
        segment.prefetch_address = reinterpret_cast<const char*>(rhs) + kPrefetchDistanceBytes;
        RunTiles<kMicroPanelColumns>(num_rows_, args);
        rhs += GetMicroPanelSize(args.segment_k);
        args.lhs += args.segment_k + (kIsInt16 ? kInt16PerScale : 0);
      }
    }
  }

  void RunExpandGemm(const PackedUpdate& update, int first_column, int end_column) const {
    for (int num_tiles = CeilDiv(num_rows_, kTileRows), row = 0; num_tiles > 0; --num_tiles) {
      const int num_tile_rows = (num_rows_ - row) / num_tiles;
      ExpandRows<kTileRows>(update, row, num_tile_rows, first_column, end_column);
      row += num_tile_rows;
    }
  }

  // K is only the rank, so a call of RunMicroKernel for each tile would cost as much as its
  // arithmetic. This loops over the columns instead.
  template <int kRows>
  HWY_NOINLINE void ExpandRows(const PackedUpdate& update, int first_row, int num_rows,
                               int first_column, int end_column) const {
    if constexpr (kRows > 1) {
      if (num_rows < kRows) {
        return ExpandRows<kRows - 1>(update, first_row, num_rows, first_column, end_column);
      }
    }
    constexpr int kColumns = std::min(kMicroPanelColumns, kTileColumns);
    constexpr int kVectors = kColumns / kNumLanes;
    constexpr int kStepK = GemmArgs<Lhs, RhsPair>::kPrefetchK;
    const Matrix b = update.b;
    const Lhs* const lhs = scaled_products_.GetRow(first_row);
    float* const output = task_.deltas.GetRow(first_row) + update.first_column;
    const size_t output_stride = task_.deltas.stride;
    for (size_t column = first_column; column < end_column; column += kColumns) {
      AccumulatorTile<kRows, kVectors, hn::Vec<AccumulatorTag<Lhs>>> sums;
      ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
        sums[row][v] = hn::Zero(AccumulatorTag<Lhs>());
      });
      const RhsPair* rhs = GetPackedColumn<RhsPair>(b, column);
      if constexpr (kIsInt16) __builtin_prefetch(b.format.scales + column + 8 * kMicroPanelColumns);
      for (size_t k = 0; k < b.num_inputs; k += kStepK) {
        PrefetchLines<kStepK / 2>(reinterpret_cast<const char*>(rhs) + kPrefetchDistanceBytes);
#pragma GCC unroll 4
        for (int i = 0; i < kStepK; i += 2, rhs += kMicroPanelColumns) {
          const auto load_rhs = [&](int v) HWY_ATTR { return LoadRhs<Lhs>(rhs + v * kNumLanes); };
          AccumulatePair<kRows>(lhs + k + i, kRankStride, load_rhs, sums);
        }
      }
      ForEachTileElement<kRows, kVectors>([&](int row, int v) CARAVAN_INLINE_LAMBDA {
        float* const destination = output + row * output_stride + column + v * kNumLanes;
        if (v == 0) PrefetchForWrite(destination + 4 * kMicroPanelColumns, 1);
        if constexpr (kIsInt16) {
          const Uint32Vec row_scale = BroadcastUint32(lhs + row * kRankStride + b.num_inputs);
          const FloatVec sum =
              hn::Mul(hn::ConvertTo(kFloatTag, sums[row][v]), hn::BitCast(kFloatTag, row_scale));
          Store(hn::Mul(sum, Load(b.format.scales + column + v * kNumLanes)), destination);
        } else {
          Store(sums[row][v], destination);
        }
      });
    }
  }

  const AdapterTask& task_;
  const int num_rows_;
  const Fp32Tensor products_;
  const Tensor<Lhs> scaled_products_;
  const Tensor<Lhs> inputs_;
};

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
