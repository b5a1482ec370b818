// Which files are downloaded, and the errors for repositories that cannot be loaded.

#include "model/hub/hub.h"

#include <string>
#include <utility>
#include <vector>

#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"
#include "tests/model/checkpoint/test_models.h"
#include "tests/model/hub/hub_fixture.h"

namespace caravan {
namespace {

namespace fs = std::filesystem;

using testing::IsEmpty;
using HubTest = HubFixture;

TEST_F(HubTest, LocalAndInvalidPathsMakeNoRequest) {
  EXPECT_EQ(ResolveModel(home_directory_.path()).value(), home_directory_.path());
  EXPECT_ERROR(ResolveModel(home_directory_.path(), "v1"), kInvalidArgument, "`revision` applies");
  EXPECT_ERROR(ResolveModel(GetTinyModelDirectory() / kConfigFile), kInvalidArgument, "is a file");
  ASSERT_OK(WriteFile(home_directory_.path() / "llama.gguf", ""));
  EXPECT_ERROR(ResolveModel(home_directory_.path() / "llama.gguf"), kInvalidArgument, "GGUF");
  for (const char* name : {"", "absent", "./absent", "../absent", "/absent", "a/b/c", "a--b/c"}) {
    EXPECT_ERROR(ResolveModel(name), kInvalidArgument, "neither a directory") << name;
  }
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, DownloadsTheQuantizationFileOfAnOlderGptqCheckpoint) {
  for (const char* name : {kConfigFile, kWeightsFile, "quantize_config.json"}) {
    files()[name] = ReadFile(GetQuantizedFixtureDirectory("gptq_act_order") / name).value();
  }
  ExpectCompleteSnapshot();
  EXPECT_EQ(LoadModelConfig(GetSnapshotDirectory()).value().quantization.method, "gptq");
}

TEST_F(HubTest, StoresEveryFileThatAffectsOutputAndNoOtherInStandardLayout) {
  const std::vector<std::string> expected_names = {
      "added_tokens.json", "chat_template.jinja",     "config.json",    "generation_config.json",
      "model.safetensors", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"};
  for (const std::string& name : expected_names) files().try_emplace(name, "{}");
  files()["consolidated.safetensors"] = "not needed";
  ExpectCompleteSnapshot();
  EXPECT_EQ(ReadFile(GetRepoDirectory() / "refs/main").value(), hub_.options().commit);
  ASSERT_EQ(ListDirectory(GetSnapshotDirectory()).value(), expected_names);
  for (const std::string& name : expected_names) {
    EXPECT_EQ(fs::read_symlink(GetSnapshotDirectory() / name),
              GetBlobPath(name).lexically_relative(GetSnapshotDirectory()));
  }
}

TEST_F(HubTest, PinsAllRequestsToCommitOfFirstResponse) {
  ASSERT_OK(ResolveMockModel());
  const std::vector<MockHub::Request> requests = hub_.TakeRequests();
  for (const MockHub::Request& request : std::vector(requests.begin() + 1, requests.end())) {
    EXPECT_THAT(request.path, testing::HasSubstr(hub_.options().commit));
  }
}

TEST_F(HubTest, DownloadsShardedModelFromHubOrMirror) {
  const TempDirectory model_directory;
  ASSERT_OK(WriteRandomModel({.config_json = files().at(kConfigFile), .num_shards = 3},
                             model_directory.path()));
  files().clear();
  for (const fs::directory_entry& file : fs::directory_iterator(model_directory.path())) {
    files()[file.path().filename()] = ReadFile(file).value();
  }
  for (const bool is_mirror : {false, true}) {
    hub_.options().is_mirror = is_mirror;
    fs::remove_all(GetRepoDirectory());
    EXPECT_OK(Checkpoint::Open(ResolveMockModel().value()));
    hub_.TakeRequests();
    EXPECT_OK(ResolveMockModel());
    EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
  }
}

TEST_F(HubTest, DownloadsFileNamedByTransformersWeights) {
  files()[kConfigFile].insert(1, R"("transformers_weights": "weights/final.safetensors",)");
  files()["weights/final.safetensors"] = "final";
  EXPECT_EQ(ReadFile(ResolveMockModel().value() / "weights/final.safetensors").value(), "final");
  EXPECT_FALSE(fs::exists(GetSnapshotDirectory() / kWeightsFile));
}

TEST_F(HubTest, DownloadsVariantIfNoOtherWeightsExist) {
  files().erase(kWeightsFile);
  files().erase("pytorch_model.bin");
  files()["model.fp16.safetensors"] = "variant";
  EXPECT_EQ(ReadFile(ResolveMockModel().value() / "model.fp16.safetensors").value(), "variant");
  hub_.TakeRequests();
  EXPECT_OK(ResolveMockModel());
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, RejectsAdapterAndUnsupportedModelBeforeDownloadingWeights) {
  const MockHub::FileMap valid_files = files();
  const auto expect_rejection = [&](const std::string& expected_message) {
    EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, expected_message);
    EXPECT_THAT(TakeStorageRangeHeaders(), IsEmpty());
    fs::remove_all(GetRepoDirectory());
    files() = valid_files;
  };
  files()[kAdapterConfigFile] = "{}";
  expect_rejection("PEFT adapter");
  files()[kConfigFile] = R"({"model_type": "gpt2"})";
  expect_rejection("gpt2");
  files().erase(kTokenizerFile);
  files()["tokenizer.model"] = "";
  expect_rejection("no tokenizer.json, and its tokenizer.model");
}

TEST_F(HubTest, ResolvesAdapterRepositoryAndThenNeedsNoNetwork) {
  EXPECT_ERROR(ResolveAdapter(MockHub::kRepoId), kInvalidArgument, "has no adapter_config.json");
  files() = {{kAdapterConfigFile, "{}"}, {kAdapterWeightsFile, "weights"}};
  EXPECT_EQ(ResolveAdapter(MockHub::kRepoId).value(), GetSnapshotDirectory());
  EXPECT_EQ(ReadFile(GetSnapshotDirectory() / kAdapterWeightsFile).value(), "weights");
  SetEnv("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(ResolveAdapter(absl::StrCat(MockHub::kRepoId, "@", hub_.options().commit)).value(),
            GetSnapshotDirectory());
  EXPECT_ERROR(ResolveAdapter(absl::StrCat(MockHub::kRepoId, "@v2")), kUnavailable, "not cached");
  EXPECT_ERROR(ResolveAdapter("missing"), kInvalidArgument, "neither a directory nor");
}

TEST_F(HubTest, RejectsAdapterThatAnotherProgramDidNotCache) {
  files()[kAdapterConfigFile] = "{}";
  AddToCache({kConfigFile, kGenerationConfigFile, kTokenizerFile, kWeightsFile});
  EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, "PEFT adapter");
  SetEnv("HF_HUB_OFFLINE", "1");
  EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, "PEFT adapter");
}

TEST_F(HubTest, ErrorNamesFormatOfRepositoryWithoutSafetensors) {
  files().erase(kWeightsFile);
  for (const bool is_mirror : {false, true}) {
    hub_.options().is_mirror = is_mirror;
    EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, "pytorch_model.bin, which is a PyTorch");
  }
  hub_.options().is_mirror = false;
  const std::pair<std::string, std::string> cases[] = {{"llama-q4.gguf", "GGUF"},
                                                       {kAdapterConfigFile, "PEFT adapter"},
                                                       {"params.json", "Mistral's"},
                                                       {"README.md", "no config.json"}};
  for (const auto& [file_name, expected_message] : cases) {
    files() = {{file_name, "{}"}};
    EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, expected_message);
  }
}

TEST_F(HubTest, MissingRepositoryCreatesNoCacheEntry) {
  EXPECT_ERROR(ResolveModel("owner/typo"), kNotFound, "no such directory, and no such model");
  EXPECT_TRUE(fs::is_empty(home_directory_.path()));
}

TEST_F(HubTest, RejectsPathTraversalInServerResponses) {
  hub_.options().is_mirror = true;
  const std::string commit = std::exchange(hub_.options().commit, "..");
  EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, "no valid X-Repo-Commit");
  hub_.options().commit = commit;
  for (const char* etag : {"..", "../../../outside"}) {
    hub_.options().etag = etag;
    EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, "no valid ETag");
  }
  EXPECT_TRUE(fs::is_empty(home_directory_.path()));
  hub_.options().etag.reset();
  files().erase(kWeightsFile);
  files()[kShardIndexFile] = R"({"weight_map": {"a": "../outside.safetensors"}})";
  EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, "inside the model directory");
}

TEST(DefaultModelTest, EmbeddingShapeMatchesConfig) {
  DEFAULT_MODEL_OR_SKIP(directory);
  const ModelConfig config = LoadModelConfig(directory).value();
  EXPECT_OK(Checkpoint::Open(directory).value()->GetMatrix("model.embed_tokens.weight",
                                                           config.vocab_size, config.hidden_size));
}

}  // namespace
}  // namespace caravan
