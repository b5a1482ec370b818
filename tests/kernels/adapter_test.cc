#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

// More than one quantization group, and not a multiple of any tile.
constexpr int kAdaptedInputs = 552;
constexpr int kAdaptedOutputs = 152;
constexpr int kAdaptedGates = 72;
constexpr int kMaxAdaptedRows = 64;
constexpr int kLinearIndex = 0;
constexpr int kGatedIndex = 1;

struct HostUpdate {
  HostUpdate(int first_output, int num_outputs, int rank, float scale)
      : first_output(first_output),
        a(HostMatrix::MakeRandom(rank, kAdaptedInputs, rank + first_output, 0.0625F)),
        b(HostMatrix::MakeRandom(num_outputs, rank, 1000 + rank, 1 / std::sqrt(rank))),
        scale(scale) {}

  int first_output;
  HostMatrix a;
  HostMatrix b;
  float scale;
};

using HostAdapter = std::array<std::vector<HostUpdate>, 2>;

// The adapters have mixed ranks and gaps between their updates, and each of the last two lacks one
// matrix.
std::map<AdapterSlot, HostAdapter> MakeHostAdapters() {
  return {{0,
           {{{{0, 64, 16, 2}, {64, 48, 3, 0.3F}, {112, 40, 40, -1}},
             {{0, kAdaptedGates, 8, 1}, {kAdaptedGates, kAdaptedGates, 24, 0.5F}}}}},
          {2, {{{{64, 48, 1, 1.5F}}, {{kAdaptedGates, kAdaptedGates, 17, 1}}}}},
          {3, {{{{0, kAdaptedOutputs, 80, 1}}, {}}}},
          {700, {{{}, {{0, kAdaptedGates, 4, 1}}}}}};
}

struct BoundedValue {
  double value = 0;
  double max_error = 0;
};

// Runs each epilogue on rows that have the adapters of a batch. Token t has row t of a table.
class AdapterHarness {
 public:
  struct Outputs {
    HostMatrix inputs, stored, summed, gated;
  };

  explicit AdapterHarness(const DeviceVariant& variant) : device(variant, MakeShape()) {
    for (const auto& [slot, adapter] : adapters_) LoadAdapter(slot, adapter);
  }

  void LoadAdapter(AdapterSlot slot, const HostAdapter& adapter) {
    std::array<MatrixUpdates, 2> matrices = {{{}, {.is_gated = true}}};
    for (int i = 0; i < 2; ++i) {
      for (const auto& [first_output, a, b, scale] : adapter[i]) {
        matrices[i].updates.push_back({first_output, a.view(), b.view(), scale});
      }
    }
    EXPECT_OK(device.executor().LoadAdapter(slot, matrices));
  }

  void ReplaceAdapter(AdapterSlot slot, AdapterSlot source_slot) {
    EXPECT_OK(device.executor().UnloadAdapter(slot));
    adapters_[slot] = adapters_.at(source_slot);
    LoadAdapter(slot, adapters_[slot]);
  }

  // Adjacent rows that have the same adapter are one sequence.
  static Batch MakeBatch(const std::vector<AdapterSlot>& row_slots) {
    Batch batch = MakeSequentialBatch(std::ssize(row_slots), 16);
    batch.sequences.clear();
    for (int row = 0; row < row_slots.size(); ++row) {
      if (row == 0 || row_slots[row] != row_slots[row - 1]) {
        batch.sequences.push_back(
            {.first_token_index = row, .first_position = row, .adapter = row_slots[row]});
      }
      ++batch.sequences.back().num_tokens;
    }
    return batch;
  }

  Outputs RunBatch(const Batch& batch) {
    device.RunStep(batch, [&](StepContext& step) {
      const int num_rows = step.num_tokens;
      const GemmInput input = input_.Slice(num_rows);
      device->EmbedTokens(step, table_, 0, /*scale=*/1, embeddings_.Slice(num_rows));
      device->ApplyRmsNorm(step, embeddings_.Slice(num_rows), norm_weight_, 0, input);
      device->ApplyLinear(step, input, linear_, stored_.Slice(num_rows), {kLinearIndex});
      device->ApplyLinear(step, input, linear_, summed_.Slice(num_rows));
      device->ApplyLinearAdd(step, input, linear_, summed_.Slice(num_rows), {kLinearIndex});
      device->ApplyLinearSwiGlu(step, input, gate_up_, {device_bias_, device_bias_},
                                gated_.Slice(num_rows), {kGatedIndex});
    });
    const int num_rows = std::ssize(batch.tokens);
    const auto read_tensor = [&](auto tensor) {
      return HostMatrix{num_rows, tensor.num_columns,
                        device.device().CopyToHost(tensor.Slice(num_rows)).value()};
    };
    return {read_tensor(input_), read_tensor(stored_), read_tensor(summed_), read_tensor(gated_)};
  }

  void ExpectMatchesReference(const std::vector<AdapterSlot>& row_slots) {
    const Outputs outputs = RunBatch(MakeBatch(row_slots));
    for (int row = 0; row < row_slots.size(); ++row) {
      SCOPED_TRACE(testing::Message() << "row " << row << " of " << row_slots.size());
      const std::span input(&outputs.inputs.values[row * kAdaptedInputs], kAdaptedInputs);
      const auto base = ComputeReference(input, kLinearIndex, kNoAdapter);
      const auto linear = ComputeReference(input, kLinearIndex, row_slots[row]);
      for (int i = 0; i < kAdaptedOutputs; ++i) {
        ASSERT_NEAR(outputs.stored.at(row, i), linear[i].value, linear[i].max_error) << i;
        ASSERT_NEAR(outputs.summed.at(row, i), base[i].value + linear[i].value,
                    base[i].max_error + linear[i].max_error)
            << i;
      }
      const auto gate_up = ComputeReference(input, kGatedIndex, row_slots[row]);
      for (int i = 0; i < kAdaptedGates; ++i) {
        const double gate = gate_up[i].value + bias_.at(0, i);
        const double up = gate_up[kAdaptedGates + i].value + bias_.at(0, i);
        const double silu = gate / (1 + std::exp(-gate));
        // The slope of SiLU is below 1.1, and the output may be rounded to bf16.
        const double silu_error = 1.1 * gate_up[i].max_error;
        ASSERT_NEAR(outputs.gated.at(row, i), silu * up,
                    silu_error * std::abs(up) + kBf16Error * std::abs(silu * up) +
                        (std::abs(silu) + silu_error) * gate_up[kAdaptedGates + i].max_error)
            << i;
      }
    }
  }

  DeviceHarness device;

 private:
  static ModelShape MakeShape() {
    ModelShape shape = MakeTestShape();
    shape.limits.max_num_sequences = kMaxAdaptedRows;
    shape.adapters = {
        .num_matrices = 2, .max_inputs = kAdaptedInputs, .max_outputs = kAdaptedOutputs};
    return shape;
  }

  static double ComputeDot(std::span<const float> input, const HostMatrix& matrix, int row) {
    double sum = 0;
    for (int k = 0; k < input.size(); ++k) sum += double{input[k]} * matrix.at(row, k);
    return sum;
  }

  // The bounds allow a rounding to bf16 of the base product and of each product with `a`.
  // kMinError covers int16 quantization and the accumulation in float.
  std::vector<BoundedValue> ComputeReference(std::span<const float> input, int matrix_index,
                                             AdapterSlot slot) const {
    constexpr double kMinError = 0.004;
    const int num_outputs = matrix_index == kLinearIndex ? kAdaptedOutputs : 2 * kAdaptedGates;
    std::vector<BoundedValue> outputs;
    for (int i = 0; i < num_outputs; ++i) {
      const double value = ComputeDot(input, weights_, i);
      outputs.push_back({value, kMinError + kBf16Error * std::abs(value)});
    }
    if (slot == kNoAdapter) return outputs;
    for (const auto& [first_output, a, b, scale] : adapters_.at(slot)[matrix_index]) {
      for (int rank = 0; rank < a.num_rows; ++rank) {
        const double product = scale * ComputeDot(input, a, rank);
        for (int i = 0; i < b.num_rows; ++i) {
          outputs[first_output + i].value += product * b.at(i, rank);
          outputs[first_output + i].max_error += kBf16Error * std::abs(product * b.at(i, rank));
        }
      }
    }
    return outputs;
  }

  std::map<AdapterSlot, HostAdapter> adapters_ = MakeHostAdapters();
  // The gated matrix is its first rows.
  const HostMatrix weights_ = HostMatrix::MakeRandom(kAdaptedOutputs, kAdaptedInputs, 2, 0.0625F);
  const HostMatrix bias_ = HostMatrix::MakeRandom(1, kAdaptedGates, 3);
  const Matrix table_ =
      device.LoadMatrix(HostMatrix::MakeRandom(kMaxAdaptedRows, kAdaptedInputs, 1));
  const Matrix linear_ = device.LoadMatrix(weights_);
  const Matrix gate_up_ =
      device.device()
          .LoadMatrix(std::array{weights_.view().SliceRows(0, kAdaptedGates),
                                 weights_.view().SliceRows(kAdaptedGates, kAdaptedGates)},
                      MatrixKind::kGated)
          .value();
  const Vector device_bias_ = device.LoadVector(bias_);
  const Vector norm_weight_ =
      device.LoadVector({1, kAdaptedInputs, std::vector<float>(kAdaptedInputs, 1)});
  const Fp32Tensor embeddings_ = device.AllocateFp32Tensor(kAdaptedInputs);
  const GemmInput input_ = device.AllocateGemmInput(kAdaptedInputs);
  const Fp32Tensor stored_ = device.AllocateFp32Tensor(kAdaptedOutputs);
  const Fp32Tensor summed_ = device.AllocateFp32Tensor(kAdaptedOutputs);
  const GemmInput gated_ = device.AllocateGemmInput(kAdaptedGates);
};

using AdapterKernelTest = DeviceTest;

LABELED_TEST_P(AdapterKernelTest, EveryEpilogueMatchesDoublePrecision, kComputeSanitizerLabel) {
  AdapterHarness harness(GetParam());
  harness.ExpectMatchesReference({0});
  harness.ExpectMatchesReference({2, kNoAdapter, 0, 3, 700, 0, 2});
  // One adapter has several tasks or tiles, whose rows are not adjacent.
  std::vector<AdapterSlot> slots(53, 0);
  std::fill_n(slots.begin() + 5, 18, 3);
  slots[30] = slots[52] = kNoAdapter;
  slots[31] = 2;
  harness.ExpectMatchesReference(slots);
}

// On a GPU, the third step of each kind replays a graph.
TEST_P(AdapterKernelTest, StepsOfOneSizeUseTheirOwnAdaptersAndAReloadedSlot) {
  AdapterHarness harness(GetParam());
  for (const AdapterSlot slot : {0, 2, 3}) {
    harness.ExpectMatchesReference({slot, kNoAdapter, 700});
    harness.ExpectMatchesReference({kNoAdapter, kNoAdapter, kNoAdapter});
  }
  harness.ReplaceAdapter(/*slot=*/3, /*source_slot=*/0);
  harness.ExpectMatchesReference({3, 3, 2});
}

TEST_P(AdapterKernelTest, RowIsBitwiseIndependentOfTheOtherRowsAdapters) {
  AdapterHarness harness(GetParam());
  const std::vector<AdapterSlot> slots = {0, kNoAdapter, 2, 0, 0, 3, kNoAdapter, 700, 0};
  const AdapterHarness::Outputs mixed = harness.RunBatch(AdapterHarness::MakeBatch(slots));
  for (int row = 0; row < slots.size(); ++row) {
    Batch batch = AdapterHarness::MakeBatch({slots[row]});
    batch.tokens = {row};
    const AdapterHarness::Outputs solo = harness.RunBatch(batch);
    for (const auto output : {&AdapterHarness::Outputs::stored, &AdapterHarness::Outputs::summed,
                              &AdapterHarness::Outputs::gated}) {
      const int num_columns = (solo.*output).num_columns;
      EXPECT_THAT(
          (solo.*output).values,
          testing::ElementsAreArray(&(mixed.*output).values[row * num_columns], num_columns))
          << "row " << row;
    }
  }
}

TEST_P(AdapterKernelTest, StepWithAnEmptySlotFails) {
  AdapterHarness harness(GetParam());
  ASSERT_OK(harness.device.executor().UnloadAdapter(2));
  EXPECT_ERROR(harness.device.SubmitStep(AdapterHarness::MakeBatch({2}), [](StepContext&) {}),
               kInternal, "empty adapter slot 2");
}

TEST_ON_EVERY_DEVICE(AdapterKernelTest);

}  // namespace
}  // namespace caravan
