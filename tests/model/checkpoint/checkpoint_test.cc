#include "model/checkpoint/checkpoint.h"

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/json.h"
#include "tests/model/checkpoint/safetensors_writer.h"
#include "tests/model/checkpoint/tensor_values.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;

const std::string kValidFile = MakeSafetensorsFile(
    R"({"__metadata__": {"format": "pt"},
        "steps": {"dtype": "I8", "shape": [1], "data_offsets": [0, 1]},
        "matrix": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [1, 5]},
        "empty": {"dtype": "F32", "shape": [0], "data_offsets": [5, 5]},
        "vector": {"dtype": "F16", "shape": [1], "data_offsets": [5, 7]}})",
    "\x01\x80\x3f\x40\x40\x80\xc4");

// Returns a file in which each of `names` is a vector with the single element `value`.
std::string MakeScalarFile(const std::vector<std::string>& names, float value = 0) {
  Json header;
  std::string data;
  for (const std::string& name : names) {
    header[name] = {{"dtype", "F32"},
                    {"shape", Json::array({1})},
                    {"data_offsets", {data.size(), data.size() + sizeof(value)}}};
    data.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  return MakeSafetensorsFile(header.dump(), data);
}

class CheckpointTest : public testing::Test {
 protected:
  void WriteModelFile(const std::string& name, const std::string& contents) {
    ASSERT_OK(WriteFile(directory_.path() / name, contents));
  }

  void WriteShardIndex(const Json& weight_map) {
    WriteModelFile("model.safetensors.index.json", Json({{"weight_map", weight_map}}).dump());
  }

  absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint() {
    return Checkpoint::Open(directory_.path());
  }

  TempDirectory directory_;
};

TEST_F(CheckpointTest, ViewsRemainValidAfterReleasePages) {
  WriteModelFile("model.safetensors", kValidFile);
  const auto checkpoint = OpenCheckpoint().value();
  const TensorView matrix = checkpoint->GetMatrix("matrix", 2, 1).value();
  checkpoint->ReleasePages();
  EXPECT_THAT(ReadTensorValues(matrix), ElementsAre(1, 3));
  EXPECT_THAT(ReadTensorValues(checkpoint->GetVector("vector", 1).value()), ElementsAre(-4.5));
}

TEST_F(CheckpointTest, RejectsMissingTensorShapeMismatchAndUnsupportedDType) {
  WriteModelFile("model.safetensors", kValidFile);
  const auto checkpoint = OpenCheckpoint().value();
  EXPECT_ERROR(checkpoint->GetVector("absent", 1), kNotFound, "tensor absent is missing");
  EXPECT_ERROR(checkpoint->GetMatrix("matrix", 1, 2), kInvalidArgument,
               "[2, 1], but the config requires [1, 2]");
  EXPECT_ERROR(checkpoint->GetVector("matrix", 2), kInvalidArgument, "matrix has shape");
  EXPECT_ERROR(checkpoint->GetVector("steps", 1), kInvalidArgument, "steps has dtype I8");
}

TEST_F(CheckpointTest, DetectsTruncationAtEveryOffset) {
  for (size_t size = 0; size < kValidFile.size(); ++size) {
    WriteModelFile("model.safetensors", kValidFile.substr(0, size));
    EXPECT_ERROR(OpenCheckpoint(), kInvalidArgument, "truncated") << size;
    EXPECT_ERROR(OpenCheckpoint(), kInvalidArgument, "model.safetensors") << size;
  }
}

TEST_F(CheckpointTest, RejectsMalformedFiles) {
  const auto make_file = [](const std::string& fields) {
    return MakeSafetensorsFile(R"({"a": {"dtype": "F32", )" + fields + "}}", "12345678");
  };
  const std::pair<std::string, std::string> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"<html>Not found</html>", "not a safetensors file"},
      {MakeSafetensorsFile("{", ""), "invalid header"},
      {MakeSafetensorsFile("[]", ""), "invalid header"},
      {MakeSafetensorsFile(R"({"a": 1})", ""), "tensor a: dtype"},
      {make_file(R"("shape": [-2], "data_offsets": [0, 8])"), "tensor a: shape"},
      {make_file(R"("shape": [2], "data_offsets": [8])"), "[begin, end] with begin <= end"},
      {make_file(R"("shape": [2], "data_offsets": [8, 0])"), "[begin, end] with begin <= end"},
      {make_file(R"("shape": [3], "data_offsets": [0, 8])"), "does not match F32 [3]"},
      {make_file(R"("shape": [4611686018427387906], "data_offsets": [0, 8])"),
       "does not match F32"},
      {make_file(R"("shape": [1], "data_offsets": [4, 8])"), "gap"},
      {make_file(R"("shape": [1], "data_offsets": [0, 4])"), "4 bytes follow"},
      {make_file(R"("shape": [2], "data_offsets": [0, 8]},
                 "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8])"),
       "overlap"},
  };
  for (const auto& [file, expected_message] : cases) {
    WriteModelFile("model.safetensors", file);
    EXPECT_ERROR(OpenCheckpoint(), kInvalidArgument, expected_message);
  }
}

TEST_F(CheckpointTest, FollowsShardSymlinkToAnotherDirectory) {
  const TempDirectory blob_directory;
  ASSERT_OK(WriteFile(blob_directory.path() / "blob", kValidFile));
  std::filesystem::create_symlink(blob_directory.path() / "blob",
                                  directory_.path() / "one.safetensors");
  WriteShardIndex({{"matrix", "one.safetensors"}});
  EXPECT_OK(OpenCheckpoint().value()->GetMatrix("matrix", 2, 1));
}

TEST_F(CheckpointTest, LoadsEveryTensorOfEachShardAndLastShardTakesPrecedence) {
  WriteModelFile("1.safetensors", MakeScalarFile({"first", "unlisted", "duplicate"}, 1));
  WriteModelFile("2.safetensors", MakeScalarFile({"duplicate"}, 2));
  WriteModelFile("3.safetensors", MakeScalarFile({"duplicate", "stale"}, 3));
  WriteShardIndex(
      {{"first", "1.safetensors"}, {"duplicate", "1.safetensors"}, {"removed", "2.safetensors"}});
  const auto checkpoint = OpenCheckpoint().value();
  EXPECT_THAT(ReadTensorValues(checkpoint->GetVector("unlisted", 1).value()), ElementsAre(1));
  EXPECT_THAT(ReadTensorValues(checkpoint->GetVector("duplicate", 1).value()), ElementsAre(2));
  EXPECT_FALSE(checkpoint->HasTensor("stale"));
  EXPECT_FALSE(checkpoint->HasTensor("removed"));
}

TEST_F(CheckpointTest, AddsOrRemovesModelPrefix) {
  for (const std::vector<std::string>& stored_names : std::vector<std::vector<std::string>>{
           {"embed_tokens.weight", "layers.0.mlp.weight", "norm.weight", "lm_head.weight"},
           {"model.model.embed_tokens.weight", "model.model.layers.0.mlp.weight",
            "model.model.norm.weight", "model.lm_head.weight"}}) {
    WriteModelFile("model.safetensors", MakeScalarFile(stored_names));
    const auto checkpoint = OpenCheckpoint().value();
    for (const char* name : {"model.embed_tokens.weight", "model.layers.0.mlp.weight",
                             "model.norm.weight", "lm_head.weight"}) {
      EXPECT_OK(checkpoint->GetVector(name, 1));
    }
    EXPECT_OK(checkpoint->CheckAllTensorsUsed());
  }
}

TEST_F(CheckpointTest, RejectsAmbiguousWrappedAndLoraTensorNames) {
  WriteModelFile("model.safetensors", MakeScalarFile({"model.norm.weight", "norm.weight"}));
  EXPECT_ERROR(OpenCheckpoint(), kInvalidArgument, "model.norm.weight and norm.weight");
  WriteModelFile("model.safetensors", MakeScalarFile({"model.q_proj.lora_A.default.weight"}));
  EXPECT_ERROR(OpenCheckpoint(), kInvalidArgument, "merge_and_unload()");
  WriteModelFile("model.safetensors", MakeScalarFile({"_orig_mod.model.norm.weight"}));
  EXPECT_ERROR(OpenCheckpoint().value()->GetVector("model.norm.weight", 1), kNotFound,
               "but _orig_mod.model.norm.weight exists");
}

TEST_F(CheckpointTest, ConvertsUnalignedFp64ToFp32) {
  const std::array values = {0.1, -3.0};
  const std::string data(reinterpret_cast<const char*>(values.data()), sizeof(values));
  const std::string header = R"({"a": {"dtype": "F64", "shape": [2, 1], "data_offsets": [0, 16]}})";
  ASSERT_NE(header.size() % sizeof(double), 0);
  WriteModelFile("model.safetensors", MakeSafetensorsFile(header, data));
  const auto checkpoint = OpenCheckpoint().value();
  EXPECT_THAT(ReadTensorValues(checkpoint->GetMatrix("a", 2, 1).value()), ElementsAre(0.1F, -3));
  WriteModelFile("model.safetensors",
                 MakeSafetensorsFile(absl::StrReplaceAll(header, {{"[2, 1]", "[4]"}}), data));
  EXPECT_ERROR(OpenCheckpoint(), kInvalidArgument, "does not match F64 [4]");
}

TEST_F(CheckpointTest, ListsUnusedTensorsExceptIgnorableTensors) {
  WriteModelFile("model.safetensors",
                 MakeScalarFile({"a", "b", "c", "model.layers.0.self_attn.rotary_emb.inv_freq",
                                 "model.position_ids", "v_head.summary.weight"}));
  const auto checkpoint = OpenCheckpoint().value();
  ASSERT_OK(checkpoint->GetVector("b", 1));
  EXPECT_TRUE(checkpoint->HasTensor("a"));
  EXPECT_FALSE(checkpoint->GetVector("c", 2).ok());
  EXPECT_ERROR(checkpoint->CheckAllTensorsUsed(), kInvalidArgument, "2 tensors unused: a, c;");
  ASSERT_OK(checkpoint->GetVector("a", 1));
  ASSERT_OK(checkpoint->GetVector("c", 1));
  EXPECT_OK(checkpoint->CheckAllTensorsUsed());
}

TEST_F(CheckpointTest, UnusedTensorListIsBounded) {
  std::vector<std::string> names;
  for (char name = 'a'; name <= 'z'; ++name) names.emplace_back(1, name);
  WriteModelFile("model.safetensors", MakeScalarFile(names));
  const absl::Status status = OpenCheckpoint().value()->CheckAllTensorsUsed();
  EXPECT_ERROR(status, kInvalidArgument, "26 tensors unused: a, b,");
  EXPECT_ERROR(status, kInvalidArgument, "o, p, ...;");
}

TEST_F(CheckpointTest, DetectsShardTruncatedAfterOpen) {
  WriteModelFile("1.safetensors", MakeScalarFile({"a"}));
  WriteModelFile("2.safetensors", kValidFile);
  WriteShardIndex({{"a", "1.safetensors"}, {"matrix", "2.safetensors"}});
  const auto checkpoint = OpenCheckpoint().value();
  EXPECT_OK(checkpoint->CheckFilesUnmodified());
  std::filesystem::resize_file(directory_.path() / "2.safetensors", kValidFile.size() - 1);
  EXPECT_ERROR(checkpoint->CheckFilesUnmodified(), kDataLoss, "2.safetensors was truncated");
}

}  // namespace
}  // namespace caravan
