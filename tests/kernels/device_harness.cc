#include "tests/kernels/device_harness.h"

#include <cmath>

#include "base/numbers.h"
#include "base/status.h"
#include "kernels/quantization/quantizer.h"

namespace caravan {

HostMatrix HostMatrix::MakeRandom(int num_rows, int num_columns, uint64_t seed, float scale) {
  HostMatrix matrix = {num_rows, num_columns, std::vector<float>(num_rows * num_columns)};
  uint64_t counter = Mix64(seed);
  const float quantization_step = std::ldexp(1.0F, std::ilogb(scale) - 10);
  for (float& value : matrix.values) {
    const float unrounded_value = (2 * ToUniformFloat(Mix64(counter++)) - 1) * scale;
    value = FromBf16(ToBf16(std::trunc(unrounded_value / quantization_step) * quantization_step));
  }
  return matrix;
}

HostMatrix HostMatrix::MakeIdentity(int dimension) {
  HostMatrix matrix = {dimension, dimension, std::vector<float>(dimension * dimension)};
  for (int i = 0; i < dimension; ++i) matrix.at(i, i) = 1;
  return matrix;
}

TensorView HostMatrix::view() const {
  return {DType::kFp32, num_rows, num_columns, reinterpret_cast<const std::byte*>(values.data())};
}

ModelShape MakeTestShape() {
  return {.layers = std::vector<LayerAttention>(2),
          .num_heads = 1,
          .num_kv_heads = 1,
          .head_size = 64,
          .vocab_size = 64,
          .rope = {.frequencies = std::vector<float>(32)},
          .kv = {.tokens_per_block = 16},
          .limits = {.max_num_tokens = 160,
                     .max_num_sequences = 8,
                     .max_num_samples = 160,
                     .max_seq_len = 1024}};
}

Batch MakeSequentialBatch(int num_tokens, int tokens_per_block) {
  Batch batch;
  for (TokenId token = 0; token < num_tokens; ++token) batch.tokens.push_back(token);
  batch.positions = batch.slot_mapping = batch.tokens;
  batch.sequences = {{.num_tokens = num_tokens}};
  for (int block = 0; block < CeilDiv(num_tokens, tokens_per_block); ++block) {
    batch.block_tables.push_back(block);
  }
  return batch;
}

DeviceHarness::DeviceHarness(const DeviceVariant& variant, const ModelShape& shape,
                             DType weight_dtype, int num_blocks)
    : shape_(shape),
      weight_dtype_(weight_dtype),
      device_(variant.create()),
      kv_pool_(device_->CreateKvPool(shape).value()),
      executor_(device_->CreateExecutor(shape).value()) {
  EXPECT_OK(kv_pool_->AllocateDeviceTier(num_blocks));
}

Matrix DeviceHarness::LoadMatrix(const HostMatrix& matrix) {
  const TensorView view = matrix.view();
  if (weight_dtype_ == DType::kBf16) {
    return device_->LoadMatrix({&view, 1}, MatrixKind::kLinear).value();
  }
  ThreadPool thread_pool(1);
  QuantizedMatrix quantized_matrix = QuantizeMatrix(thread_pool, {&view, 1}, weight_dtype_);
  quantized_matrix.allows_8bit_activations = false;
  return LoadMatrix(quantized_matrix);
}

Matrix DeviceHarness::LoadMatrix(const QuantizedMatrix& matrix, MatrixKind kind) {
  return device_->LoadMatrix(matrix, kind).value();
}

Vector DeviceHarness::LoadVector(const HostMatrix& row) {
  return device_->LoadVector(row.view()).value();
}

Fp32Tensor DeviceHarness::AllocateFp32Tensor(int num_columns) {
  return device_->AllocateFp32Tensor(shape_.limits.max_num_tokens, num_columns).value();
}

GemmInput DeviceHarness::AllocateGemmInput(int num_columns) {
  return device_->AllocateGemmInput(shape_.limits.max_num_tokens, num_columns).value();
}

HostMatrix DeviceHarness::ReadTensor(Fp32Tensor values) {
  return {values.num_rows, values.num_columns, device_->CopyToHost(values).value()};
}

absl::Status DeviceHarness::SubmitStep(const Batch& batch, StepExecutor::Phase forward,
                                       StepExecutor::Phase sampling) {
  RETURN_IF_ERROR(executor_->SubmitForward(batch, *kv_pool_, forward));
  return executor_->SubmitSampling(batch, sampling);
}

std::vector<SampleResult> DeviceHarness::RunStep(const Batch& batch, StepExecutor::Phase forward,
                                                 StepExecutor::Phase sampling) {
  EXPECT_OK(SubmitStep(batch, forward, sampling));
  const std::span<const SampleResult> results = executor_->WaitForResults().value();
  return {results.begin(), results.end()};
}

}  // namespace caravan
