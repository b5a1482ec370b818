// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_GEMM_LINEAR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_GEMM_LINEAR_INL_H_
#undef CARAVAN_KERNELS_CPU_GEMM_LINEAR_INL_H_
#else
#define CARAVAN_KERNELS_CPU_GEMM_LINEAR_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>

#include "kernels/cpu/gemm/block_kernel-inl.h"
#include "kernels/cpu/gemm/gemm-inl.h"
#include "kernels/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// In AddGatedBias and ApplySwiGlu, `gate_up` is one row of one panel.
HWY_INLINE void AddGatedBias(GatedBias bias, int panel_index, float* gate_up) {
  const int first_output = panel_index * kGateColumnsPerPanel;
  for (int i = 0; i < kGateColumnsPerPanel; i += kNumLanes) {
    float* const up = gate_up + kGateColumnsPerPanel;
    Store(hn::Add(Load(gate_up + i), Load(bias.gate.data + first_output + i)), gate_up + i);
    Store(hn::Add(Load(up + i), Load(bias.up.data + first_output + i)), up + i);
  }
}

template <typename Output>
HWY_INLINE void ApplySwiGlu(const float* gate_up, Output* output) {
  for (int i = 0; i < kGateColumnsPerPanel; i += kNumLanes) {
    const FloatVec gate = Load(gate_up + i);
    const FloatVec divisor = hn::Add(Broadcast(1), Exp(hn::Min(hn::Neg(gate), Broadcast(88))));
    Store(hn::Mul(hn::Div(gate, divisor), Load(gate_up + kGateColumnsPerPanel + i)), output + i);
  }
}

// The range that is prefetched while a segment is multiplied.
struct SegmentPrefetch {
  const std::byte* address;
  int num_bytes;  // For each stream.
  size_t stream_stride = 0;
};

// The segment is the `segment_k` inputs from `first_k`. It prefetches the same part of the task's
// prefetch range. A memory-bound GEMM instead prefetches each micro-panel `lookahead_k` inputs
// ahead, because two whole panels may not fit in L2.
template <typename Args>
HWY_INLINE SegmentPrefetch GetSegmentPrefetch(const LinearTask& task, int first_k, int segment_k,
                                              int lookahead_k) {
  const int total_k = task.weights.format.num_stored_inputs;
  const auto get_bytes = [&](size_t total_bytes, int k) {
    return static_cast<int>(total_bytes * k / total_k);
  };
  std::span<const std::byte> range = task.prefetch_range;
  if (task.input.num_rows > Args::kMaxMultiStreamRows) {
    return {range.data() + get_bytes(range.size(), first_k), get_bytes(range.size(), segment_k)};
  }
  // The streams of one segment cannot cross from a panel to the next.
  const int prefetch_k = first_k + (total_k % lookahead_k == 0 ? lookahead_k : total_k);
  if (prefetch_k < total_k) {
    const size_t panel_bytes = GetPanelBytes(task.weights);
    range = {static_cast<const std::byte*>(task.weights.data) + task.panel_index * panel_bytes,
             panel_bytes};
  }
  const size_t stream_stride = range.size() / kPrefetchStreams;
  return {range.data() + get_bytes(stream_stride, prefetch_k % total_k),
          get_bytes(stream_stride, segment_k), stream_stride};
}

// Subtracts the products of one segment with its zero points, which are relative to 128.
template <typename Lhs>
void SubtractZeroPoints(int num_rows, const GemmArgs<Lhs, Int8Pair>& args,
                        const uint8_t* zero_points) {
  for (size_t row = 0; row < num_rows; ++row) {
    const std::span<const Lhs> values(args.lhs + row * args.lhs_stride, args.segment_k);
    float sum = 0;
    if constexpr (std::is_same_v<Lhs, int16_t>) {
      std::memcpy(&sum, values.data() + values.size() + args.lhs_scale_offset, sizeof(sum));
      sum *= std::reduce(values.begin(), values.end(), 0);
    } else if constexpr (std::is_same_v<Lhs, Bf16>) {
      sum = std::transform_reduce(values.begin(), values.end(), 0.0F, std::plus(), FromBf16);
    } else {
      sum = std::reduce(values.begin(), values.end());
    }
    float* const output = args.output + row * args.output_stride;
    for (int i = 0; i < kPanelColumns; i += kNumLanes) {
      const Int32Vec codes =
          hn::PromoteTo(kInt32Tag, hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), zero_points + i));
      const FloatVec offsets = hn::Mul(hn::Sub(hn::ConvertTo(kFloatTag, codes), Broadcast(128)),
                                       Load(args.column_scales + i));
      Store(hn::NegMulAdd(offsets, Broadcast(sum), Load(output + i)), output + i);
    }
  }
}

// A PanelGemm stores the task's result in `output`, [num_rows][kPanelColumns], or adds it for kAdd.
using PanelGemm = void(const LinearTask& task, float* output, size_t output_stride);

// A segment ends where either operand's scale changes.
template <typename Lhs, typename RhsPair>
void RunPairPanelGemm(const LinearTask& task, float* output, size_t output_stride) {
  const WeightFormat& format = task.weights.format;
  const int first_column = task.panel_index * kPanelColumns;
  const size_t lhs_stride = task.input.stride;
  const auto* const lhs = static_cast<const Lhs*>(task.input.data) + task.first_row * lhs_stride;
  constexpr int kLhsGroupSize =
      std::is_same_v<Lhs, int16_t> ? kQuantGroupSize : std::numeric_limits<int>::max();
  for (int first_k = 0, end_k = 0; first_k < format.num_stored_inputs; first_k = end_k) {
    const int lhs_group = first_k / kLhsGroupSize;
    const int rhs_group = first_k / format.group_size;
    const int lhs_group_end = std::min(format.num_stored_inputs, (lhs_group + 1) * kLhsGroupSize);
    end_k = std::min(lhs_group_end, (rhs_group + 1) * format.group_size);
    const SegmentPrefetch prefetch =
        GetSegmentPrefetch<GemmArgs<Lhs, RhsPair>>(task, first_k, end_k - first_k, kQuantGroupSize);
    KSegment<RhsPair> segment = {.prefetch_address = prefetch.address};
    for (int i = 0; i < kMicroPanelsPerPanel; ++i) {
      segment.micro_panels[i] =
          GetPackedColumn<RhsPair>(task.weights, first_column + i * kMicroPanelColumns) +
          GetMicroPanelSize(first_k);
    }
    const size_t scale_index = GetScaleIndex(format, first_column, rhs_group);
    const GemmArgs<Lhs, RhsPair> args = {
        .lhs = lhs + first_k + lhs_group * kInt16PerScale,
        .lhs_stride = lhs_stride,
        .segments = {&segment, 1},
        .segment_k = end_k - first_k,
        .segment_prefetch_bytes = prefetch.num_bytes,
        .output = output,
        .output_stride = output_stride,
        .accumulate = first_k > 0 || task.epilogue == Epilogue::kAdd,
        .column_scales = format.scales == nullptr ? nullptr : format.scales + scale_index,
        .lhs_scale_offset = lhs_group_end - end_k,
        .prefetch_stream_stride = prefetch.stream_stride};
    Gemm(task.num_rows, args);
    if constexpr (std::is_same_v<RhsPair, Int8Pair>) {
      if (format.zero_points != nullptr) {
        SubtractZeroPoints(task.num_rows, args, format.zero_points + scale_index);
      }
    }
  }
}

template <DType kDType, ByteProduct kProduct>
void RunBlockPanelGemm(const LinearTask& task, float* output, size_t output_stride) {
  const BlockLayout layout(task.weights.format);
  const size_t micro_panel_bytes = layout.GetMicroPanelBytes();
  const auto* const panel = static_cast<const uint8_t*>(task.weights.data) +
                            micro_panel_bytes * kMicroPanelsPerPanel * task.panel_index;
  const Tensor<ActivationBlock> input = task.input.Cast<ActivationBlock>();
  for (size_t row = 0; task.epilogue != Epilogue::kAdd && row < task.num_rows; ++row) {
    std::fill_n(output + row * output_stride, kPanelColumns, 0);
  }
  // A tile's activations and its micro-panel stay in L1 for the length of a segment.
  constexpr int kSegmentBlocks = 32;
  using Args = BlockGemmArgs<kDType, kProduct>;
  const auto get_args = [&](int first_block, int num_blocks) {
    const int segment_k = num_blocks * layout.block_size;
    const SegmentPrefetch prefetch = GetSegmentPrefetch<Args>(
        task, first_block * layout.block_size, segment_k, kSegmentBlocks * layout.block_size);
    return Args{.lhs = input.GetRow(task.first_row) + first_block,
                .lhs_stride = static_cast<size_t>(input.stride),
                .rhs = panel + layout.GetGroupOffset(first_block / layout.blocks_per_group),
                .micro_panel_bytes = micro_panel_bytes,
                .block_size = static_cast<size_t>(layout.block_size),
                .blocks_per_group = static_cast<size_t>(layout.blocks_per_group),
                .num_blocks = static_cast<size_t>(num_blocks),
                .segment_k = segment_k,
                .prefetch_address = prefetch.address,
                .segment_prefetch_bytes = prefetch.num_bytes,
                .output = output,
                .output_stride = output_stride,
                .prefetch_stream_stride = prefetch.stream_stride};
  };
  for (int block = 0; block < layout.num_blocks; block += kSegmentBlocks) {
    Gemm(task.num_rows, get_args(block, std::min(kSegmentBlocks, layout.num_blocks - block)));
  }
  for (int row = 0; row < task.num_rows; ++row) {
    const ActivationBlock* const blocks = input.GetRow(task.first_row + row);
    for (int group = 0; group < blocks->residual_group_end; ++group) {
      const int block = group * layout.blocks_per_group;
      if (!blocks[block].has_residual) continue;
      auto args = get_args(block, layout.CountBlocks(group));
      args.lhs += (input.num_rows + row) * args.lhs_stride;
      args.output += row * output_stride;
      args.segment_prefetch_bytes = 0;
      Gemm(1, args);
    }
  }
}

HWY_INLINE const float* GetDeltas(const LinearTask& task, int row) {
  return task.row_deltas == nullptr ? nullptr : task.row_deltas[task.first_row + row];
}

// Adds `kNumColumns` deltas to `values`, and prefetches those of the next panel. A burst of
// prefetches at the start of a task is slower.
template <int kNumColumns>
HWY_INLINE void AddDeltas(const float* deltas, float* values) {
  PrefetchLines<kNumColumns * sizeof(float) / 64>(
      reinterpret_cast<const char*>(deltas + kNumColumns));
  for (int i = 0; i < kNumColumns; i += kNumLanes) {
    Store(hn::Add(Load(values + i), Load(deltas + i)), values + i);
  }
}

template <typename Operand>
void ComputeLinearPanel(const LinearTask& task, PanelGemm& run_panel_gemm) {
  const size_t output_offset = static_cast<size_t>(task.first_row) * task.output_stride;
  if (task.epilogue != Epilogue::kSwiGlu) {
    float* const output =
        static_cast<float*>(task.output) + output_offset + task.panel_index * kPanelColumns;
    for (size_t row = 0; row < task.num_rows; ++row) {
      PrefetchForWrite(output + row * task.output_stride, kPanelColumns);
    }
    run_panel_gemm(task, output, task.output_stride);
    for (size_t row = 0; task.row_deltas != nullptr && row < task.num_rows; ++row) {
      if (const float* const deltas = GetDeltas(task, row)) {
        AddDeltas<kPanelColumns>(deltas + task.panel_index * kPanelColumns,
                                 output + row * task.output_stride);
      }
    }
    return;
  }
  auto* const output =
      static_cast<Operand*>(task.output) + output_offset + task.panel_index * kGateColumnsPerPanel;
  for (size_t row = 0; row < task.num_rows; ++row) {
    PrefetchForWrite(output + row * task.output_stride, kGateColumnsPerPanel);
  }
  alignas(64) std::array<float, kMaxLinearTaskRows * kPanelColumns> gate_up;
  run_panel_gemm(task, gate_up.data(), kPanelColumns);
  for (int row = 0; row < task.num_rows; ++row) {
    if (task.bias.gate.data != nullptr) {
      AddGatedBias(task.bias, task.panel_index, &gate_up[row * kPanelColumns]);
    }
    if (const float* const deltas = GetDeltas(task, row)) {
      for (int half = 0; half < 2; ++half) {
        AddDeltas<kGateColumnsPerPanel>(
            deltas + half * task.weights.num_outputs / 2 + task.panel_index * kGateColumnsPerPanel,
            &gate_up[row * kPanelColumns + half * kGateColumnsPerPanel]);
      }
    }
    ApplySwiGlu(&gate_up[row * kPanelColumns], output + row * task.output_stride);
  }
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
