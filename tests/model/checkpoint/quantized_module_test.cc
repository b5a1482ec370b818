#include "model/checkpoint/quantization/quantized_module.h"

#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "base/status.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/quantization/matrix_decoder.h"
#include "tests/model/checkpoint/safetensors_writer.h"
#include "tests/model/checkpoint/test_models.h"

namespace caravan {
namespace {

absl::StatusOr<QuantizedMatrix> DecodeParts(const std::vector<QuantizedRows>& parts,
                                            Range columns) {
  ThreadPool thread_pool(2);
  return DecodeMatrix(thread_pool, parts, columns);
}

std::vector<float> DequantizeAllRows(const QuantizedMatrix& matrix) {
  std::vector<float> weights(matrix.num_rows * matrix.num_inputs);
  for (int row = 0; row < matrix.num_rows; ++row) {
    matrix.DequantizeRow(row, &weights[row * matrix.num_inputs]);
  }
  return weights;
}

// As in make_quantized_reference.py.
uint32_t ComputeWeightChecksum(const std::vector<float>& weights) {
  uint32_t checksum = 0;
  for (uint32_t index = 0; index < weights.size(); ++index) {
    if (weights[index] != 0) checksum += std::bit_cast<uint32_t>(weights[index]) * (2 * index + 1);
  }
  return checksum;
}

void ExpectSlicesMatch(const QuantizedModule& module, const std::vector<float>& weights) {
  const Range rows = {8, module.num_rows - 11};
  for (const Range columns : {Range{0, 8}, Range{8, 24}, Range{16, module.num_columns - 16}}) {
    std::vector<float> expected;
    for (int row = rows.offset; row < rows.offset + rows.length; ++row) {
      expected.append_range(
          std::span(weights).subspan(row * module.num_columns + columns.offset, columns.length));
    }
    EXPECT_EQ(DequantizeAllRows(DecodeParts({{&module, rows}}, columns).value()), expected)
        << columns.offset;
  }
}

TEST(QuantizedFixtureTest, EveryModuleAndSliceDecodesToTheExactReferenceWeights) {
  int num_modules = 0;
  for (const std::string& fixture : ListQuantizedFixtures()) {
    const std::filesystem::path directory = GetQuantizedFixtureDirectory(fixture);
    const QuantizationConfig config = LoadModelConfig(directory).value().quantization;
    const auto checkpoint = Checkpoint::Open(directory).value();
    const Json reference = ReadJsonFile(directory / "reference.json").value();
    for (const auto& [name, entry] : reference["modules"].items()) {
      SCOPED_TRACE(absl::StrCat(fixture, " ", name));
      const auto scheme = FindModuleScheme(*checkpoint, config, name).value();
      if (!scheme) continue;
      const auto module = QuantizedModule::Open(*checkpoint, name, *scheme, entry[0], entry[1]);
      ASSERT_OK(module);
      const QuantizedMatrix matrix =
          DecodeParts({{&*module, {0, entry[0]}}}, {0, entry[1]}).value();
      EXPECT_EQ(matrix.allows_8bit_activations,
                fixture.contains("fp8") || fixture.contains("w8a8"));
      EXPECT_EQ(matrix.input_indices.empty(), fixture != "gptq_act_order");
      const std::vector<float> weights = DequantizeAllRows(matrix);
      EXPECT_EQ(ComputeWeightChecksum(weights), entry[2]);
      ExpectSlicesMatch(*module, weights);
      ++num_modules;
    }
  }
  EXPECT_GE(num_modules, 67);
}

// One module "m" of 8 outputs and 64 inputs.
class QuantizedModuleTest : public testing::Test {
 protected:
  static constexpr Range kRows = {0, 8};
  static constexpr Range kColumns = {0, 64};

  template <typename T>
  void SetTensor(const std::string& suffix, const char* dtype, const std::vector<int>& shape,
                 const std::vector<T>& values) {
    tensors_["m." + suffix] = {
        {{"dtype", dtype}, {"shape", shape}},
        std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T))};
  }

  // Every code is 9, and every scale is 1.
  void SetGptqTensors(uint32_t zero_point_word = 0x77777777) {
    scheme_ = {.packing = WeightPacking::kGptq,
               .dtype = DType::kInt4,
               .group_size = 32,
               .is_symmetric = false,
               .zero_point_offset = 1};
    SetTensor("qweight", "I32", {8, 8}, std::vector(64, 0x99999999));
    SetTensor("qzeros", "I32", {2, 1}, std::vector(2, zero_point_word));
    SetTensor("scales", "F32", {2, 8}, std::vector(16, 1.0F));
  }

  void SetUnpackedTensors(DType dtype, int code) {
    scheme_ = {.dtype = dtype};
    SetTensor("weight", dtype == DType::kFp8 ? "F8_E4M3" : "I8", {8, 64},
              std::vector<uint8_t>(512, code));
    SetTensor("weight_scale", "F32", {}, std::vector{2.0F});
  }

  absl::StatusOr<QuantizedModule> OpenModule() {
    Json header;
    std::string data;
    for (const auto& [name, tensor] : tensors_) {
      header[name] = tensor.first;
      header[name]["data_offsets"] = {data.size(), data.size() + tensor.second.size()};
      data += tensor.second;
    }
    RETURN_IF_ERROR(WriteFile(directory_.path() / "model.safetensors",
                              MakeSafetensorsFile(header.dump(), data)));
    ASSIGN_OR_RETURN(checkpoint_, Checkpoint::Open(directory_.path()));
    return QuantizedModule::Open(*checkpoint_, "m", scheme_, kRows.length, kColumns.length);
  }

  absl::StatusOr<std::vector<float>> DecodeWeights() {
    ASSIGN_OR_RETURN(const QuantizedModule module, OpenModule());
    ASSIGN_OR_RETURN(const QuantizedMatrix matrix, DecodeParts({{&module, kRows}}, kColumns));
    RETURN_IF_ERROR(checkpoint_->CheckAllTensorsUsed());
    return DequantizeAllRows(matrix);
  }

  QuantizationScheme scheme_;
  std::map<std::string, std::pair<Json, std::string>> tensors_;
  TempDirectory directory_;
  std::unique_ptr<Checkpoint> checkpoint_;
};

TEST_F(QuantizedModuleTest, SymmetricGptqHasTheMiddleZeroPointUnderEitherConvention) {
  SetGptqTensors(0x88888888);
  EXPECT_THAT(DecodeWeights().value(), testing::Each(0));
  scheme_.is_symmetric = true;
  EXPECT_THAT(DecodeWeights().value(), testing::Each(1));
}

TEST_F(QuantizedModuleTest, AZeroPointOfZeroMayBorrowFromTheNextOne) {
  SetGptqTensors(0x88888800 - 0x11111111);
  scheme_.carries_zero_point_offset = true;
  const std::vector<uint8_t> zero_points = OpenModule().value().zero_points;
  EXPECT_THAT(std::span(zero_points).first(4), testing::ElementsAre(0, 0, 8, 8));
}

TEST_F(QuantizedModuleTest, RejectsInvalidGptqTensors) {
  const auto expect_error = [&](const char* message) {
    EXPECT_THAT(DecodeWeights().status().ToString(), testing::HasSubstr(message));
    tensors_.clear();
    SetGptqTensors();
  };
  SetGptqTensors();
  for (const int group : {-1, 2}) {
    std::vector<int32_t> groups(64);
    groups[5] = group;
    SetTensor("g_idx", "I32", {64}, groups);
    expect_error("element 5 of tensor m.g_idx");
  }
  SetTensor("scales", "F32", {2, 8}, std::vector(16, NAN));
  expect_error("a scale must be finite");
  SetTensor("scales", "F32", {1, 8}, std::vector(8, 1.0F));
  expect_error("m.scales has shape [1, 8], but the config requires [2, 8]");
  SetTensor("qweight", "I32", {8, 8}, std::vector(63, 0));
  expect_error("does not match I32 [8, 8]");
  SetTensor("qweight", "F32", {8, 8}, std::vector(64, 0));
  expect_error("m.qweight has dtype F32, but the config requires I32");
  tensors_.erase("m.qzeros");
  expect_error("m.qzeros is missing");
  SetTensor("bias", "F32", {8}, std::vector(8, 1.0F));
  expect_error("unused: m.bias");
}

TEST_F(QuantizedModuleTest, RejectsQuantizedModuleWithoutScheme) {
  SetGptqTensors();
  ASSERT_OK(OpenModule());
  EXPECT_ERROR(FindModuleScheme(*checkpoint_, {}, "m"), kInvalidArgument, "no quantization_config");
  EXPECT_ERROR(FindModuleScheme(*checkpoint_, {"gptq"}, "m"), kInvalidArgument, "excludes it");
}

TEST_F(QuantizedModuleTest, RejectsNanAndOutOfRangeCodes) {
  for (const int code : {0x7f, 0xff}) {
    SetUnpackedTensors(DType::kFp8, code);
    EXPECT_ERROR(DecodeWeights(), kInvalidArgument, "m.weight has a NaN");
  }
  for (const int code : {-9, 8}) {
    SetUnpackedTensors(DType::kInt4, code);
    EXPECT_ERROR(DecodeWeights(), kInvalidArgument, "outside the range of int4");
  }
  SetUnpackedTensors(DType::kInt4, -8);
  EXPECT_THAT(DecodeWeights().value(), testing::Each(-16));
}

TEST_F(QuantizedModuleTest, AcceptsEveryShapeOfTensorAndChannelScales) {
  SetUnpackedTensors(DType::kFp8, std::to_underlying(ToFp8(3)));
  for (const auto& shape : std::vector<std::vector<int>>{{1}, {1, 1}, {8}, {8, 1}}) {
    std::vector scales(shape[0], 1.0F);
    scales.back() = 2;
    SetTensor("weight_scale", "F32", shape, scales);
    const std::vector<float> weights = DecodeWeights().value();
    EXPECT_EQ(weights.front(), 3 * scales.front());
    EXPECT_EQ(weights.back(), 6);
  }
}

TEST_F(QuantizedModuleTest, AppliesSignedZeroPointsOnlyToAnAsymmetricScheme) {
  SetUnpackedTensors(DType::kInt8, 5);
  SetTensor("weight_zero_point", "I8", {}, std::vector<int8_t>{-3});
  EXPECT_ERROR(DecodeWeights(), kInvalidArgument, "unused: m.weight_zero_point");
  scheme_.is_symmetric = false;
  EXPECT_THAT(DecodeWeights().value(), testing::Each(16));
}

TEST_F(QuantizedModuleTest, PackQuantizedAppliesGroupIndicesAndChecksItsShape) {
  scheme_ = {.packing = WeightPacking::kPackQuantized, .dtype = DType::kInt4, .group_size = 32};
  SetTensor("weight_packed", "I32", {8, 8}, std::vector(64, 0x99999999));
  SetTensor("weight_shape", "I64", {2}, std::vector<int64_t>{8, 64});
  std::vector<float> scales(16);
  std::ranges::iota(scales, 0);
  SetTensor("weight_scale", "F32", {8, 2}, scales);
  std::vector<int32_t> groups(64);
  for (int input = 0; input < 64; input += 3) groups[input] = 1;
  SetTensor("weight_g_idx", "I32", {64}, groups);
  const std::vector<float> weights = DecodeWeights().value();
  for (int index = 0; index < 512; ++index) {
    ASSERT_EQ(weights[index], scales[index / 64 * 2 + groups[index % 64]]) << index;
  }
  SetTensor("weight_shape", "I32", {2}, std::vector{8, 60});
  EXPECT_ERROR(DecodeWeights(), kInvalidArgument, "m.weight_shape is [8, 60]");
}

TEST_F(QuantizedModuleTest, PartsShareAMatrixOnlyWithOneTypeAndOneInputOrder) {
  SetGptqTensors();
  QuantizedModule first = OpenModule().value();
  QuantizedModule second = first;
  const std::vector<QuantizedRows> parts = {{&first, kRows}, {&second, kRows}};
  second.group_indices.assign(64, 0);
  ASSERT_TRUE(CanShareMatrix(parts));
  EXPECT_EQ(DecodeParts(parts, kColumns).value().group_size, 32);
  second.group_indices[0] = 1;
  EXPECT_FALSE(CanShareMatrix(parts));
  first.group_indices = second.group_indices;
  EXPECT_TRUE(CanShareMatrix(parts));
  second.scheme.dtype = DType::kInt8;
  EXPECT_FALSE(CanShareMatrix(parts));
}

}  // namespace
}  // namespace caravan
