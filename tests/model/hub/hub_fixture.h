#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/random_model.h"
#include "model/hub/hub.h"
#include "tests/model/hub/mock_hub.h"
#include "tests/support/testing.h"

namespace caravan {

// A mock hub with one model, and an empty cache. Retry delays are recorded instead of slept.
class HubFixture : public testing::Test {
 protected:
  HubFixture() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_PROFILE", "HF_TOKEN",
          "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_SYMLINKS",
          "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"}) {
      SetEnv(name, "");
    }
    SetEnv("no_proxy", "127.0.0.1");
    SetEnv("HF_HOME", home_directory_.path());
    SetEnv("HF_ENDPOINT", hub_.endpoint() + "//");
    files() = {{kConfigFile, GetShapeConfigJson("tiny").value()},
               {kGenerationConfigFile, R"({"eos_token_id": 5})"},
               {kTokenizerFile, R"({"version": "1.0"})"},
               {kWeightsFile, ""},
               {"pytorch_model.bin", "not needed"}};
    for (int i = 0; i < 10'000; ++i) files()[kWeightsFile] += std::to_string(i);
  }

  void SetEnv(const std::string& name, const std::string& value) {
    env_overrides_.erase(name);
    env_overrides_.try_emplace(name, name, value);
  }

  // The mock serves only plain HTTP, so every TLS handshake fails.
  void InjectConnectionFailures() { SetEnv("HF_ENDPOINT", hub_.endpoint().replace(0, 4, "https")); }

  absl::StatusOr<std::filesystem::path> ResolveMockModel(const std::string& revision = "") {
    retry_delays_seconds_.clear();
    return ResolveModel(MockHub::kRepoId, revision, [this](absl::Duration delay) {
      retry_delays_seconds_.push_back(absl::ToInt64Seconds(delay));
    });
  }

  MockHub::FileMap& files() { return hub_.options().files; }

  std::filesystem::path GetRepoDirectory() const {
    return home_directory_.path() / "hub/models--owner--model";
  }
  std::filesystem::path GetSnapshotDirectory() {
    return GetRepoDirectory() / "snapshots" / hub_.options().commit;
  }
  std::filesystem::path GetBlobPath(const std::string& name) {
    return GetRepoDirectory() / "blobs" / MockHub::ComputeEtag(name, files().at(name));
  }

  void WriteCacheFile(const std::filesystem::path& relative_path, const std::string& contents) {
    const std::filesystem::path path = GetRepoDirectory() / relative_path;
    ASSERT_OK(CreateDirectories(path.parent_path()));
    ASSERT_OK(WriteFile(path, contents));
  }

  // Creates the blobs, symlinks and ref that huggingface_hub writes when it downloads `names`.
  void AddToCache(const std::vector<std::string>& names) {
    ASSERT_OK(CreateDirectories(GetSnapshotDirectory()));
    for (const std::string& name : names) {
      WriteCacheFile(GetBlobPath(name), files().at(name));
      std::filesystem::create_symlink(GetBlobPath(name).lexically_relative(GetSnapshotDirectory()),
                                      GetSnapshotDirectory() / name);
    }
    WriteCacheFile("refs/main", hub_.options().commit);
  }

  // Expects the default revision to resolve to the head of the main branch.
  void ExpectCompleteSnapshot() {
    const absl::StatusOr<std::filesystem::path> directory = ResolveMockModel();
    ASSERT_OK(directory);
    EXPECT_EQ(*directory, GetSnapshotDirectory());
    for (const char* name : {kConfigFile, kTokenizerFile, kWeightsFile}) {
      EXPECT_TRUE(ReadFile(*directory / name).value() == files().at(name)) << name;
    }
  }

  // Returns the Range header of each storage request since the previous call.
  std::vector<std::string> TakeStorageRangeHeaders() {
    std::vector<std::string> ranges;
    for (const MockHub::Request& request : hub_.TakeRequests()) {
      if (request.is_storage_request) ranges.push_back(request.range);
    }
    return ranges;
  }

  TempDirectory home_directory_;
  MockHub hub_;
  std::vector<int> retry_delays_seconds_;  // Of the latest ResolveMockModel call.

 private:
  std::map<std::string, ScopedEnv> env_overrides_;
};

}  // namespace caravan
