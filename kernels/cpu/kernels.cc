#include "kernels/cpu/kernels.h"

#include <sys/auxv.h>

// The other targets either duplicate the enabled targets or have sizeless vectors, which cannot be
// the elements of an accumulator tile.
#define HWY_DISABLED_TARGETS ~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernels.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"
#include "kernels/cpu/adapters/adapter-inl.h"
#include "kernels/cpu/attention/attention-inl.h"
#include "kernels/cpu/gemm/block_quantize-inl.h"
#include "kernels/cpu/gemm/linear-inl.h"
#include "kernels/cpu/rms_norm-inl.h"
#include "kernels/cpu/runtime/benchmark-inl.h"
#include "kernels/cpu/sampling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

template <typename Operand, ByteProduct kProduct>
class TargetKernels final : public Kernels {
 public:
  std::string name() const override {
    std::string target_name = HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
    if (std::is_same_v<Operand, Bf16>) return target_name + " BF16";
    if (kProduct != ByteProduct::kDotProduct) return target_name;
    return target_name + (kIsX86Simd ? " VNNI" : " DotProd");
  }

  int operand_bytes() const override { return sizeof(Operand); }
  bool uses_int16_gemm() const override { return kUsesInt16Gemm; }
  bool has_int8_dot_product() const override { return kHasInt8DotProduct; }

  void QuantizeWeightColumn(const float* values, int column,
                            const Matrix& packed_matrix) const override {
    packed_matrix.format.scales[column] = QuantizeColumn(
        values, packed_matrix.num_inputs, GetPackedColumn<Int16Pair>(packed_matrix, column));
  }

  void ApplyRmsNorm(const float* input, const float* weight, float epsilon, GemmInput output,
                    int output_row) const override {
    Operand* const row =
        static_cast<Operand*>(output.data) + static_cast<size_t>(output_row) * output.stride;
    ApplyRmsNormToRow(input, weight, output.num_columns, epsilon, row);
  }

  void QuantizeToInt16(const float* input, int num_values, int16_t* output) const override {
    QuantizeRow(input, num_values, output);
  }

  void QuantizeToInt8(GemmInput input, int row, const BlockLayout& layout, ActivationBlock* output,
                      ActivationBlock* residual) const override {
    QuantizeRowToInt8(
        std::span<const Operand>(input.Cast<Operand>().GetRow(row), input.num_columns), layout,
        output, residual);
  }

  RowBlocking GetRowBlocking(const WeightFormat& format) const override {
    if (!format.uses_8bit_activations) return {3 * kTileRows, 1};
    // A tile unpacks its weights whatever its row count, so the tiles are full.
    return {kMaxLinearTaskRows, BlockGemmArgs<DType::kInt4, kProduct>::kMaxTileRows};
  }

  void RunLinearTask(const LinearTask& task) const override {
    ComputeLinearPanel<Operand>(task, SelectPanelGemm(task.weights.format));
  }

  void RunAdapterTask(const AdapterTask& task, float* scratch) const override {
    AdapterKernel<Lhs, RhsPair>(task, scratch).ComputeDeltas();
  }

  void ApplyRopeAndCache(const AttentionArgs& args, const QueryTile& query_tile,
                         const float* rope_table) const override {
    ApplyRopeAndCacheTile(args, query_tile, rope_table);
  }

  void RunAttentionTask(const AttentionArgs& args, const AttentionTask& task,
                        const int64_t* kv_tile_indices, float* scratch,
                        GemmInput output) const override {
    if constexpr (kUsesInt16Gemm) {
      if (args.kv.dtype == DType::kInt8) {
        return AttentionKernel<Lhs, Int8Pair>(args, task, kv_tile_indices, scratch)
            .ComputeAttention(output);
      }
    }
    AttentionKernel<Lhs, RhsPair>(args, task, kv_tile_indices, scratch).ComputeAttention(output);
  }

  void SampleToken(float* logits, int vocab_size, const SamplingRequest& request,
                   const Batch& batch, float* scratch, SampleResult& result) const override {
    SampleFromLogits(logits, vocab_size, request, batch, scratch, result);
  }

  int64_t RunBandwidthBenchmark(std::span<const uint32_t> buffer) const override {
    return ReadBuffer(buffer);
  }
  int64_t RunPeakFlopsBenchmark() const override { return RunPeakMulAdds<Lhs>(); }
  int64_t RunPeakInt8Benchmark() const override { return RunPeakByteProducts<kProduct>(); }

 private:
  // The operand types of this target's 16-bit GEMM.
  using Lhs = std::conditional_t<kUsesInt16Gemm, int16_t, Operand>;
  using RhsPair = std::conditional_t<kUsesInt16Gemm, Int16Pair, Bf16Pair>;

  static constexpr bool kHasInt8DotProduct =
      kProduct == ByteProduct::kDotProduct || HWY_TARGET == HWY_EMU128;

  static PanelGemm& SelectPanelGemm(const WeightFormat& format) {
    if (format.dtype == DType::kInt4) return RunBlockPanelGemm<DType::kInt4, kProduct>;
    if constexpr (kHasInt8DotProduct) {
      if (format.uses_8bit_activations) return RunBlockPanelGemm<DType::kInt8, kProduct>;
    }
    if (format.dtype == DType::kInt8) return RunPairPanelGemm<Lhs, Int8Pair>;
    // Fp8 spans more than 16 bits, so its products are never int16.
    if (format.dtype == DType::kFp8) return RunPairPanelGemm<Operand, Fp8Pair>;
    return RunPairPanelGemm<Lhs, RhsPair>;
  }
};

const Kernels* SelectKernels([[maybe_unused]] Extension max_extension) {
#if HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64)
#if HWY_TARGET == HWY_AVX3
  const bool has_dot_product = __builtin_cpu_supports("avx512vnni");
  static const TargetKernels<Bf16, ByteProduct::kDotProduct> bf16_kernels;
  if (max_extension >= Extension::kBf16 && has_dot_product &&
      __builtin_cpu_supports("avx512bf16")) {
    return &bf16_kernels;
  }
#else
  const bool has_dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  static const TargetKernels<float, ByteProduct::kDotProduct> dot_product_kernels;
  if (max_extension >= Extension::kDotProduct && has_dot_product) return &dot_product_kernels;
#endif
  static const TargetKernels<float, kBaselineByteProduct> baseline_kernels;
  return &baseline_kernels;
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace caravan::cpu {

HWY_EXPORT(SelectKernels);

const Kernels& GetBestKernels(Extension max_extension) {
  return *HWY_DYNAMIC_DISPATCH(SelectKernels)(max_extension);
}

}  // namespace caravan::cpu
#endif
