// Revisions, and the states in which another program may leave the cache.

#include <filesystem>
#include <future>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/model/hub/hub_fixture.h"

namespace caravan {
namespace {

namespace fs = std::filesystem;

using testing::IsEmpty;

class HubCacheTest : public HubFixture {
 protected:
  // Moves the main branch to a commit with other weights. Returns the previous commit.
  std::string PushCommit() {
    std::string old_commit = hub_.options().commit;
    hub_.options().other_commits[old_commit] = files();
    hub_.options().commit = std::string(40, 'b');
    files()[kWeightsFile] += "new";
    return old_commit;
  }

  std::string ResolveCommit(const std::string& revision = "") {
    const absl::StatusOr<fs::path> directory = ResolveMockModel(revision);
    EXPECT_OK(directory);
    return directory.value_or("").filename();
  }

  std::string ReadRef(const std::string& name) const {
    return ReadFile(GetRepoDirectory() / "refs" / name).value_or("");
  }

  // Writes the file list that `hf download` caches.
  void WriteTreeListing() {
    const auto format_entry = [](std::string* output, const auto& file) {
      absl::StrAppend(output, "\"", file.first, "\": {}");
    };
    WriteCacheFile("trees/" + hub_.options().commit + ".json",
                   absl::StrCat(R"({"format_version": 1, "files": {)",
                                absl::StrJoin(files(), ",", format_entry), "}}"));
  }
};

TEST_F(HubCacheTest, ResolvesBranchTagAndCommitOnlineThenOffline) {
  const std::string old_commit = PushCommit();
  hub_.options().other_refs = {{"v1.0+é#1", old_commit}, {"refs/pr/1", old_commit}};
  for (const std::string& revision : std::vector<std::string>{"v1.0+é#1", "refs/pr/1", old_commit,
                                                              absl::AsciiStrToUpper(old_commit)}) {
    SCOPED_TRACE(revision);
    fs::remove_all(GetRepoDirectory());
    SetEnv("HF_HUB_OFFLINE", "1");
    EXPECT_ERROR(ResolveMockModel(revision), kUnavailable, "is not cached");
    SetEnv("HF_HUB_OFFLINE", "");
    EXPECT_EQ(ResolveCommit(revision), old_commit);
    EXPECT_EQ(ReadRef(revision), hub_.options().other_refs.contains(revision) ? old_commit : "");
    EXPECT_EQ(ReadRef("main"), "");
    SetEnv("HF_HUB_OFFLINE", "1");
    EXPECT_EQ(ResolveCommit(revision), old_commit);
    EXPECT_EQ(ResolveCommit(old_commit), old_commit);
    EXPECT_ERROR(ResolveMockModel(), kUnavailable, "revision \"main\" is not cached");
  }
}

TEST_F(HubCacheTest, AcceptsSha256CommitHash) {
  hub_.options().commit = std::string(64, 'c');
  ExpectCompleteSnapshot();
}

TEST_F(HubCacheTest, RejectsUnknownAndInvalidRevisions) {
  for (const bool is_mirror : {false, true}) {
    hub_.options().is_mirror = is_mirror;
    for (const std::string& revision : {std::string("v9"), std::string(40, 'c')}) {
      EXPECT_ERROR(ResolveMockModel(revision), kNotFound, '"' + revision + '"');
    }
  }
  hub_.TakeRequests();
  for (const char* revision : {"..", "../other", "a/../b", "/a", "a/", "a b", "a\n", "a?b"}) {
    EXPECT_ERROR(ResolveMockModel(revision), kInvalidArgument, "`revision` must be") << revision;
  }
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
  EXPECT_TRUE(fs::is_empty(home_directory_.path()));
}

TEST_F(HubCacheTest, CachedModelMakesNoRequestAndNeedsNoValidNetworkSettings) {
  ASSERT_OK(ResolveMockModel());
  hub_.TakeRequests();
  ExpectCompleteSnapshot();
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
  SetEnv("HF_ENDPOINT", "none");
  ExpectCompleteSnapshot();
}

TEST_F(HubCacheTest, ServesCachedCommitWithoutMarkersAfterBranchMoves) {
  AddToCache({kConfigFile, kGenerationConfigFile, kTokenizerFile, kWeightsFile});
  const std::string old_commit = PushCommit();
  files()["chat_template.jinja"] = "new";
  EXPECT_EQ(ResolveCommit(), old_commit);
  EXPECT_EQ(ReadRef("main"), old_commit);
  EXPECT_FALSE(fs::exists(GetSnapshotDirectory()));
  EXPECT_TRUE(fs::exists(GetRepoDirectory() / ".no_exist" / old_commit / "chat_template.jinja"));
  hub_.TakeRequests();
  EXPECT_EQ(ResolveCommit(), old_commit);
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubCacheTest, DownloadsMissingFilesFromTheCommitOfCachedWeights) {
  AddToCache({kWeightsFile});
  const std::string old_commit = PushCommit();
  files()[kTokenizerFile] = "{}";
  EXPECT_EQ(ReadFile(ResolveMockModel().value() / kTokenizerFile).value(),
            hub_.options().other_commits[old_commit][kTokenizerFile]);
  EXPECT_EQ(ReadRef("main"), old_commit);
  EXPECT_THAT(TakeStorageRangeHeaders(), IsEmpty());
}

TEST_F(HubCacheTest, RefWithoutCachedWeightsMovesToLatestCommit) {
  AddToCache({kConfigFile, kTokenizerFile});
  PushCommit();
  ExpectCompleteSnapshot();
  EXPECT_EQ(ReadRef("main"), hub_.options().commit);
}

TEST_F(HubCacheTest, ServesUsableSnapshotOfDeletedCommitWithoutWritingMarkers) {
  AddToCache({kConfigFile, kTokenizerFile, kWeightsFile});
  const std::string old_commit = PushCommit();
  hub_.options().other_commits.clear();
  for (const bool is_mirror : {false, true}) {
    hub_.options().is_mirror = is_mirror;
    EXPECT_EQ(ResolveCommit(), old_commit);
    EXPECT_FALSE(fs::exists(GetRepoDirectory() / ".no_exist"));
  }
}

TEST_F(HubCacheTest, ReusesBlobsOfIncompleteSnapshotOfDeletedCommit) {
  AddToCache({kWeightsFile});
  hub_.options().commit = std::string(40, 'b');
  ExpectCompleteSnapshot();
  EXPECT_THAT(TakeStorageRangeHeaders(), IsEmpty());
}

TEST_F(HubCacheTest, TreeListingReplacesMarkers) {
  WriteTreeListing();
  AddToCache({kConfigFile, kTokenizerFile, kWeightsFile});
  SetEnv("HF_HUB_OFFLINE", "1");
  EXPECT_ERROR(ResolveMockModel(), kUnavailable, "generation_config.json is not cached");
  SetEnv("HF_HUB_OFFLINE", "");
  AddToCache({kGenerationConfigFile});
  ExpectCompleteSnapshot();
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubCacheTest, IgnoresCorruptRefAndTreeListing) {
  WriteCacheFile("trees/" + hub_.options().commit + ".json", "{");
  for (const std::string& contents : {std::string(), std::string("../x"), std::string(40, 'c')}) {
    WriteCacheFile("refs/main", contents);
    ExpectCompleteSnapshot();
    EXPECT_EQ(ReadRef("main"), hub_.options().commit);
  }
}

TEST_F(HubCacheTest, RedownloadsDeletedBlob) {
  ASSERT_OK(ResolveMockModel());
  for (const char* name : {kWeightsFile, kGenerationConfigFile}) {
    fs::remove(GetBlobPath(name));
    ExpectCompleteSnapshot();
    EXPECT_TRUE(fs::exists(GetSnapshotDirectory() / name));
  }
}

TEST_F(HubCacheTest, ReplacesCorruptUnlinkedBlob) {
  WriteCacheFile(GetBlobPath(kTokenizerFile), R"({"version": "1.1"})");
  ExpectCompleteSnapshot();
}

TEST_F(HubCacheTest, FetchesOptionalFilesThatAnotherProgramOmitted) {
  files()[kTokenizerConfigFile] = R"({"chat_template": "one"})";
  files()["chat_template.jinja"] = "another";
  AddToCache({kConfigFile, kTokenizerFile, kWeightsFile});
  ExpectCompleteSnapshot();
  for (const char* name : {kGenerationConfigFile, kTokenizerConfigFile, "chat_template.jinja"}) {
    EXPECT_TRUE(fs::exists(GetSnapshotDirectory() / name)) << name;
  }
}

TEST_F(HubCacheTest, UsableSnapshotLoadsWithoutTokenOrConnectionAndWithoutRetries) {
  AddToCache({kConfigFile, kTokenizerFile, kWeightsFile});
  hub_.options().required_token = "secret";
  ExpectCompleteSnapshot();
  InjectConnectionFailures();
  ExpectCompleteSnapshot();
  EXPECT_THAT(retry_delays_seconds_, IsEmpty());
}

TEST_F(HubCacheTest, SnapshotWithItsStopTokensLoadsDuringOutage) {
  files()[kTokenizerConfigFile] = "{}";
  AddToCache(
      {kConfigFile, kGenerationConfigFile, kTokenizerConfigFile, kTokenizerFile, kWeightsFile});
  hub_.options().fault = {.status_code = 503};
  ExpectCompleteSnapshot();
  EXPECT_THAT(retry_delays_seconds_, IsEmpty());
}

TEST_F(HubCacheTest, UnwritableMarkersDoNotPreventLoading) {
  AddToCache({kConfigFile, kGenerationConfigFile, kTokenizerFile, kWeightsFile});
  WriteCacheFile(".no_exist", "a file, so that even root cannot create markers");
  ExpectCompleteSnapshot();
}

TEST_F(HubCacheTest, UnwritableFileIsFatalUnlessTokenizerConfigSupersedesIt) {
  files()[kSpecialTokensMapFile] = R"({"eos_token": "a"})";
  for (const bool is_superseded : {false, true}) {
    fs::remove_all(GetRepoDirectory());
    files()[kTokenizerConfigFile] = is_superseded ? R"({"added_tokens_decoder": {}})" : "{}";
    AddToCache(
        {kConfigFile, kGenerationConfigFile, kTokenizerConfigFile, kTokenizerFile, kWeightsFile});
    ASSERT_OK(CreateDirectories(GetBlobPath(kSpecialTokensMapFile).string() + ".incomplete"));
    if (is_superseded) {
      ExpectCompleteSnapshot();
    } else {
      EXPECT_ERROR(ResolveMockModel(), kFailedPrecondition, kSpecialTokensMapFile);
      EXPECT_ERROR(ResolveMockModel(), kFailedPrecondition, "set HF_HUB_OFFLINE=1");
    }
  }
}

TEST_F(HubCacheTest, DownloadsWithoutLocks) {
  WriteCacheFile("../.locks", "a file, so that even root cannot create locks");
  ExpectCompleteSnapshot();
}

TEST_F(HubCacheTest, OfflineModeMakesNoRequest) {
  for (const char* variable : {"TRANSFORMERS_OFFLINE", "HF_HUB_OFFLINE"}) {
    fs::remove_all(GetRepoDirectory());
    SetEnv(variable, "True");
    EXPECT_ERROR(ResolveMockModel(), kUnavailable, variable);
    AddToCache({kConfigFile, kWeightsFile});
    EXPECT_ERROR(ResolveMockModel(), kUnavailable, kTokenizerFile);
    AddToCache({kTokenizerFile});
    ExpectCompleteSnapshot();
  }
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubCacheTest, StoresRegularFilesIfSymlinksAreDisabled) {
  SetEnv("HF_HUB_DISABLE_SYMLINKS", "1");
  WriteCacheFile(GetBlobPath(kTokenizerFile), files().at(kTokenizerFile));
  ExpectCompleteSnapshot();
  for (const auto& file : fs::directory_iterator(GetSnapshotDirectory())) {
    EXPECT_FALSE(file.is_symlink()) << file;
  }
  EXPECT_TRUE(fs::exists(GetBlobPath(kTokenizerFile)));
  EXPECT_FALSE(fs::exists(GetBlobPath(kWeightsFile)));
}

TEST_F(HubCacheTest, ConcurrentCallersDownloadOnce) {
  std::vector<std::future<absl::StatusOr<fs::path>>> results(4);
  for (auto& result : results) {
    result = std::async(std::launch::async, [] { return ResolveModel(MockHub::kRepoId); });
  }
  for (auto& result : results) EXPECT_OK(result.get());
  EXPECT_EQ(TakeStorageRangeHeaders().size(), 1);
}

}  // namespace
}  // namespace caravan
