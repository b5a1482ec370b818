// Checks the number of bytes that the kernels load from global memory, which only the emulation can
// count.

#include <iostream>

#include "kernels/cuda/kv_pool.h"
#include "tests/kernels/cuda/attention_workload.h"
#include "tests/support/cuda_emulation/statistics.h"

namespace caravan {
namespace {

using emulation::LoadCounter;

class MemoryTrafficTest : public testing::Test {
  void SetUp() override {
    if (!LoadCounter::IsSupported())
      GTEST_SKIP() << "LoadCounter is not supported in sanitizer builds";
  }
};

// Returns the loaded KV bytes as a fraction of the KV bytes of all sequences' contexts.
double MeasureKvLoadFraction(const AttentionCase& attention_case) {
  AttentionWorkload workload(attention_case);
  const int64_t token_bytes =
      attention_case.num_kv_heads * GetKvHeadBytes(DType::kBf16, attention_case.head_size);
  const LoadCounter counter(
      static_cast<cuda::CudaKvPool&>(workload.device().kv_pool()).data(),
      workload.num_blocks() * AttentionWorkload::kTokensPerBlock * token_bytes);
  workload.RunAttention(workload.MakeAttentionBatch(), 1);
  const int64_t context_bytes =
      token_bytes * attention_case.num_sequences * attention_case.context_length;
  std::cout << "Loaded " << counter.loaded_bytes() << " of " << context_bytes << " KV bytes\n";
  return static_cast<double>(counter.loaded_bytes()) / context_bytes;
}

TEST_F(MemoryTrafficTest, DecodeLoadsEachUnsharedKvByteOnce) {
  EXPECT_EQ(MeasureKvLoadFraction({4, 1, 128, 4, 1, 2049}), 1);
}

// The GQA groups and head sizes of Llama 3.1 8B, TinyLlama and a model without GQA.
TEST_F(MemoryTrafficTest, SharedPrefixReducesKvLoadsToATenth) {
  for (const auto& [group_size, head_size] : {std::pair{4, 128}, {8, 64}, {1, 64}}) {
    const double kv_load_fraction =
        MeasureKvLoadFraction({group_size, 1, head_size, 64, 1, 2049, 2048});
    EXPECT_GE(kv_load_fraction, 1.0 / 64);
    EXPECT_LE(kv_load_fraction, 0.1) << "group size " << group_size;
  }
}

// The logits are normally distributed, with a standard deviation of 2.
double CountLogitsReads(const SamplingRequest& request) {
  ModelShape shape = MakeTestShape();
  shape.vocab_size = 128256;
  shape.limits.max_num_tokens = 1;
  DeviceHarness device(GetDeviceVariants().front(), shape);
  HostMatrix host_logits = {1, shape.vocab_size};
  std::mt19937 generator(shape.vocab_size);
  std::normal_distribution<float> distribution(0, 2);
  for (int i = 0; i < shape.vocab_size; ++i) host_logits.values.push_back(distribution(generator));
  const Matrix zeros = device.LoadMatrix({1, 8, std::vector<float>(8)});
  const Vector bias = device.LoadVector(host_logits);
  const Fp32Tensor logits = device.AllocateFp32Tensor(shape.vocab_size);

  Batch batch = MakeSequentialBatch(1, 16);
  device.RunStep(batch, [&](StepContext& step) {
    device->EmbedTokens(step, zeros, /*first_token=*/1, /*scale=*/1, logits);
    device->AddBias(step, bias, logits);
  });
  const size_t logits_bytes = shape.vocab_size * sizeof(float);
  const LoadCounter counter(logits.data, logits_bytes);
  batch.samples = {request};
  device.RunStep(
      batch, [](StepContext&) {},
      [&](StepContext& step) { device->SampleTokens(step, logits, 0); });
  const double num_reads = static_cast<double>(counter.loaded_bytes()) / logits_bytes;
  std::cout << "Read the logits " << num_reads << " times\n";
  return num_reads;
}

TEST_F(MemoryTrafficTest, GreedySamplingReadsTheLogitsOnce) { EXPECT_EQ(CountLogitsReads({}), 1); }

TEST_F(MemoryTrafficTest, TopKWithTopPReadsTheLogitsAtMostFiveTimes) {
  for (const int top_k : {20, 1000, 64000}) {
    const double num_reads = CountLogitsReads(
        {.temperature = 0.7F, .top_k = top_k, .top_p = 0.9F, .uniform_sample = 0.5F});
    EXPECT_GE(num_reads, 1);
    EXPECT_LE(num_reads, 5) << "top_k " << top_k;
  }
}

}  // namespace
}  // namespace caravan
