#pragma once

#include <array>

#include "kernels/quantization/quantizer.h"
#include "tests/kernels/cuda/first_gpu.h"
#include "tests/kernels/device_harness.h"

namespace caravan {

// An MLP whose FP8 weights allow FP8 activations. The sizes of its inputs need padding.
struct Fp8MlpHarness {
  static constexpr int kMaxNumRows = 260;
  static constexpr int kHiddenSize = 72;
  static constexpr int kIntermediateSize = 40;

  explicit Fp8MlpHarness(int num_outputs, const CudaOptions& options = {})
      : device({.create = [options] { return OpenFirstGpu(options); }}, MakeShape()),
        gate_up(MakeWeights(2 * kIntermediateSize, kHiddenSize)),
        down(MakeWeights(num_outputs, kIntermediateSize)),
        output(device.AllocateFp32Tensor(num_outputs)) {}

  static QuantizedMatrix MakeWeights(int num_outputs, int num_inputs) {
    const HostMatrix weights = HostMatrix::MakeRandom(num_outputs, num_inputs, num_inputs, 0.25F);
    ThreadPool thread_pool(1);
    return QuantizeMatrix(thread_pool, std::array{weights.view()}, DType::kFp8);
  }

  static ModelShape MakeShape() {
    ModelShape shape = MakeTestShape();
    shape.limits.max_num_tokens = kMaxNumRows;
    return shape;
  }

  // Writes `swiglu_output`. Token i is row i of `table`.
  void RunGateUp(StepContext& step) {
    const int num_rows = step.num_tokens;
    device->EmbedTokens(step, table, 0, /*scale=*/1, embeddings.Slice(num_rows));
    device->ApplyRmsNorm(step, embeddings.Slice(num_rows), norm_weight, /*epsilon=*/1e-5F,
                         norm_output.Slice(num_rows));
    device->ApplyLinearSwiGlu(step, norm_output.Slice(num_rows), device_gate_up, {},
                              swiglu_output.Slice(num_rows));
  }

  // Multiplies `swiglu_output` by `down` `num_gemms` times, and returns the sum. Only the first
  // GEMM directly follows SwiGLU.
  HostMatrix RunMlp(int num_rows, int num_gemms = 1) {
    device.RunStep(MakeSequentialBatch(num_rows, 16), [&](StepContext& step) {
      RunGateUp(step);
      const GemmInput input = swiglu_output.Slice(step.num_tokens);
      device->ApplyLinear(step, input, device_down, output.Slice(step.num_tokens));
      for (int i = 1; i < num_gemms; ++i) {
        device->ApplyLinearAdd(step, input, device_down, output.Slice(step.num_tokens));
      }
    });
    return device.ReadTensor(output.Slice(num_rows));
  }

  DeviceHarness device;
  const QuantizedMatrix gate_up;
  const QuantizedMatrix down;
  const Fp32Tensor output;
  const Matrix device_gate_up = device.LoadMatrix(gate_up, MatrixKind::kGated);
  const Matrix device_down = device.LoadMatrix(down);
  Matrix table = device.LoadMatrix(HostMatrix::MakeRandom(kMaxNumRows, kHiddenSize, 3));
  const Vector norm_weight = device.LoadVector(HostMatrix::MakeRandom(1, kHiddenSize, 4, 4));
  const Fp32Tensor embeddings = device.AllocateFp32Tensor(kHiddenSize);
  const GemmInput norm_output = device.AllocateGemmInput(kHiddenSize);
  const GemmInput swiglu_output = device.AllocateGemmInput(kIntermediateSize);
};

}  // namespace caravan
