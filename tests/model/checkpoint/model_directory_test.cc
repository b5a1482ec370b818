#include "model/checkpoint/model_directory.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/json.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;

class ModelDirectoryTest : public testing::Test {
 protected:
  void WriteJsonFile(const std::string& name, const Json& json = Json::object()) {
    ASSERT_OK(CreateDirectories((directory_.path() / name).parent_path()));
    ASSERT_OK(WriteFile(directory_.path() / name, json.dump()));
  }

  // Replaces the directory's contents.
  void SetFiles(const std::vector<std::string>& names) {
    for (const std::string& name : ListDirectory(directory_.path()).value()) {
      std::filesystem::remove_all(directory_.path() / name);
    }
    for (const std::string& name : names) WriteJsonFile(name);
  }

  void WriteIndex(const std::string& name, const std::string& shard_name) {
    WriteJsonFile(name, {{"weight_map", {{"a", shard_name}}}});
  }

  std::vector<std::string> FindWeightFileNames() const {
    std::vector<std::string> names;
    for (const std::filesystem::path& path : FindWeightFiles(directory_.path()).value()) {
      names.push_back(path.lexically_relative(directory_.path()));
    }
    return names;
  }

  absl::Status CheckDirectory() const { return CheckModelDirectory(directory_.path()); }

  TempDirectory directory_;
};

TEST_F(ModelDirectoryTest, SelectsWeightsInTransformersOrder) {
  SetFiles({"config.json", "model.fp16.safetensors", "consolidated.safetensors", "params.json"});
  EXPECT_THAT(FindWeightFileNames(), ElementsAre("model.fp16.safetensors"));
  WriteJsonFile("shard.safetensors");
  WriteIndex("model.safetensors.index.json", "shard.safetensors");
  EXPECT_THAT(FindWeightFileNames(), ElementsAre("shard.safetensors"));
  WriteJsonFile("model.safetensors");
  EXPECT_THAT(FindWeightFileNames(), ElementsAre("model.safetensors"));
  WriteJsonFile("config.json", {{"transformers_weights", "consolidated.safetensors"}});
  EXPECT_THAT(FindWeightFileNames(), ElementsAre("consolidated.safetensors"));
}

TEST_F(ModelDirectoryTest, ShardNamesAreRelativeToModelDirectory) {
  WriteJsonFile("config.json", {{"transformers_weights", "weights/a.safetensors.index.json"}});
  WriteIndex("weights/a.safetensors.index.json", "weights/a.safetensors");
  EXPECT_ERROR(CheckDirectory(), kNotFound, "has no weights/a.safetensors, which weights/a.");
  WriteJsonFile("weights/a.safetensors");
  EXPECT_THAT(FindWeightFileNames(), ElementsAre("weights/a.safetensors"));
}

TEST_F(ModelDirectoryTest, RejectsInvalidTransformersWeights) {
  SetFiles({"model.safetensors", "weights.bin"});
  for (const Json& value : {Json(7), Json(""), Json("weights.bin"), Json("../a.safetensors"),
                            Json((directory_.path() / "model.safetensors").string())}) {
    WriteJsonFile("config.json", {{"transformers_weights", value}});
    EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "transformers_weights must be") << value;
  }
  WriteJsonFile("config.json", {{"transformers_weights", "absent.safetensors"}});
  EXPECT_ERROR(CheckDirectory(), kNotFound, "absent.safetensors, which transformers_weights");
}

TEST_F(ModelDirectoryTest, RejectsMalformedIndexAndPathTraversal) {
  SetFiles({"config.json", "model.safetensors.index.json"});
  EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "weight_map");
  for (const char* shard_name : {"", ".", "..", "../a", "a/../../b", "/a", "a\n"}) {
    WriteIndex("model.safetensors.index.json", shard_name);
    EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "inside the model directory") << shard_name;
  }
}

TEST_F(ModelDirectoryTest, LoadsVariantOnlyIfUnambiguous) {
  SetFiles({"config.json", "model.fp16-00001-of-00001.safetensors"});
  WriteIndex("model.safetensors.index.fp16.json", "model.fp16-00001-of-00001.safetensors");
  EXPECT_THAT(FindWeightFileNames(), ElementsAre("model.fp16-00001-of-00001.safetensors"));
  WriteJsonFile("model.ema.safetensors");
  EXPECT_ERROR(CheckDirectory(), kInvalidArgument,
               "several variants of the weights (model.ema.safetensors, model.safetensors.index");
  SetFiles({"config.json", "model.ema.safetensors", "pytorch_model.bin"});
  EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "pytorch_model.bin, which is a PyTorch pickle");
}

TEST_F(ModelDirectoryTest, IgnoresTrainingFilesAndOtherFormats) {
  SetFiles({"config.json", "model.safetensors", "optimizer.pt", "rng_state.pth", "model.gguf",
            "training_args.bin", "pytorch_model.bin", "checkpoint-5/adapter_config.json"});
  EXPECT_OK(CheckDirectory());
}

TEST_F(ModelDirectoryTest, RejectsDirectoryWithAdapterAndBaseWeights) {
  SetFiles(
      {"config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors"});
  EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "adapter_config.json, which is a PEFT adapter");
  EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "merge_and_unload()");
}

TEST_F(ModelDirectoryTest, ErrorNamesUnsupportedFormatAndRemedyWithOrWithoutConfig) {
  struct TestCase {
    std::vector<std::string> file_names;
    std::string expected_format;
    std::string expected_remedy;
  };
  const TestCase test_cases[] = {
      {{"adapter_config.json", "adapter_model.safetensors"}, "PEFT adapter", "merge_and_unload()"},
      {{"adapter_model.bin"}, "PEFT adapter", "merge_and_unload()"},
      {{"llama-q4.gguf"}, "llama-q4.gguf, which is a GGUF file", "use the safetensors model"},
      {{"pytorch_model.bin", "training_args.bin"}, "PyTorch pickle", "save_pretrained"},
      {{"pytorch_model-00001-of-00002.bin"}, "PyTorch pickle", "save_pretrained"},
      {{"params.json", "consolidated.safetensors"}, "Mistral's", "release for transformers"},
      {{"params.json", "consolidated-00001-of-00002.safetensors"}, "Mistral's", "release for"},
      {{"params.json", "consolidated.00.pth"}, "Meta's", "release for transformers"},
      {{"model.onnx"}, "ONNX", "use the safetensors model"},
  };
  for (const auto& [file_names, expected_format, expected_remedy] : test_cases) {
    SetFiles(file_names);
    for (const bool has_config : {false, true}) {
      SCOPED_TRACE(absl::StrJoin(file_names, ", ") + (has_config ? ", config.json" : ""));
      if (has_config) WriteJsonFile("config.json");
      EXPECT_ERROR(CheckDirectory(), kInvalidArgument, expected_format);
      EXPECT_ERROR(CheckDirectory(), kInvalidArgument, expected_remedy);
    }
  }
}

TEST_F(ModelDirectoryTest, ErrorNamesMissingFile) {
  EXPECT_ERROR(FindWeightFiles(directory_.path() / "absent"), kNotFound, "absent: No such file");
  SetFiles({"model.safetensors", "rng_state.pth"});
  EXPECT_ERROR(CheckDirectory(), kInvalidArgument, "has no config.json; a model must be");
  SetFiles({"config.json"});
  EXPECT_ERROR(CheckDirectory(), kNotFound, "has neither model.safetensors nor");
  SetFiles({"config.json", "model-00001-of-00002.safetensors", "rng_state.pth"});
  EXPECT_ERROR(CheckDirectory(), kNotFound, "download the index too");
  SetFiles({"config.json", "finetuned.safetensors", "rng_state.pth"});
  EXPECT_ERROR(CheckDirectory(), kNotFound, "to load finetuned.safetensors, rename it");
}

TEST_F(ModelDirectoryTest, RejectsDanglingSymlink) {
  for (const std::string name :
       {"config.json", "model.safetensors", "tokenizer.json", "generation_config.json"}) {
    SetFiles({"config.json", "model.safetensors"});
    std::filesystem::remove(directory_.path() / name);
    std::filesystem::create_symlink("blobs/absent", directory_.path() / name);
    EXPECT_ERROR(CheckDirectory(), kFailedPrecondition, name + " is a symlink to blobs/absent");
  }
}

TEST_F(ModelDirectoryTest, RejectsLfsPointerAsConfigOrIndex) {
  for (const std::string name : {"config.json", "model.safetensors.index.json"}) {
    SetFiles({"config.json"});
    ASSERT_OK(WriteFile(directory_.path() / name, "version https://git-lfs.github.com/spec/v1\n"));
    EXPECT_ERROR(CheckDirectory(), kInvalidArgument, name + " is a Git LFS pointer");
  }
}

}  // namespace
}  // namespace caravan
