// Retries, verification, access tokens and environment variables.

#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "model/hub/http_client.h"
#include "tests/model/hub/hub_fixture.h"

namespace caravan {
namespace {

namespace fs = std::filesystem;

using testing::ElementsAre;
using testing::IsEmpty;
using HubClientTest = HubFixture;

TEST_F(HubClientTest, RetriesTransientStatusOfMetadataAndDownloadRequests) {
  for (const char* method : {"HEAD", "GET"}) {
    for (const int status_code : {408, 429, 500, 502, 503, 504}) {
      fs::remove_all(GetRepoDirectory());
      hub_.options().fault = {
          .method = method, .status_code = status_code, .num_remaining_responses = 2};
      ExpectCompleteSnapshot();
      EXPECT_THAT(retry_delays_seconds_, ElementsAre(1, 2)) << method << " " << status_code;
    }
  }
}

TEST_F(HubClientTest, DoesNotRetryPermanentStatus) {
  for (const int status_code : {400, 401, 403, 404, 501}) {
    hub_.options().fault = {.status_code = status_code};
    EXPECT_THAT(ResolveMockModel().status().ToString(),
                testing::HasSubstr("HTTP " + std::to_string(status_code)));
    EXPECT_THAT(retry_delays_seconds_, IsEmpty());
  }
}

TEST_F(HubClientTest, WaitsForRequestedDelay) {
  const std::pair<std::map<std::string, std::string>, int> cases[] = {
      {{{"Retry-After", "1"}}, 2},
      {{{"RateLimit", R"("resolvers";r=0;t=55)"}, {"Retry-After", "1"}}, 56},
      {{{"RateLimit", R"("resolvers";r=9;t=55)"}, {"Retry-After", "3"}}, 4},
      {{{"Retry-After", "Wed, 21 Oct 2015 07:28:00 GMT"}}, 1},
      {{{"Retry-After", "-5"}}, 1}};
  for (const auto& [headers, expected_seconds] : cases) {
    fs::remove_all(GetRepoDirectory());
    hub_.options().fault = {.status_code = 429, .headers = headers, .num_remaining_responses = 1};
    ExpectCompleteSnapshot();
    EXPECT_THAT(retry_delays_seconds_, ElementsAre(expected_seconds));
  }
}

TEST_F(HubClientTest, ReportsExcessiveRequestedDelayWithoutWaiting) {
  hub_.options().fault = {.status_code = 429, .headers = {{"Retry-After", "86400"}}};
  EXPECT_ERROR(ResolveMockModel(), kUnknown, "HTTP 429, retry after 86400 s");
  EXPECT_THAT(retry_delays_seconds_, IsEmpty());
}

TEST_F(HubClientTest, ServerErrorOnGenerationConfigIsRetriedAndThenFatal) {
  const MockHub::Fault faults[] = {
      {.method = "HEAD", .file_name = kGenerationConfigFile, .status_code = 500},
      {.method = "GET", .file_name = kGenerationConfigFile, .status_code = 500},
      {.status_code = 500}};
  for (const bool has_cached_weights : {false, true}) {
    for (const MockHub::Fault& fault : faults) {
      fs::remove_all(GetRepoDirectory());
      if (has_cached_weights) AddToCache({kConfigFile, kTokenizerFile, kWeightsFile});
      hub_.options().fault = fault;
      EXPECT_ERROR(ResolveMockModel(), kUnknown, fault.file_name + ": HTTP 500");
      EXPECT_THAT(retry_delays_seconds_, ElementsAre(1, 2, 4, 8, 8));
      hub_.options().fault.reset();
      EXPECT_TRUE(fs::exists(ResolveMockModel().value() / kGenerationConfigFile));
    }
  }
}

// DEFAULT_MODEL_OR_SKIP skips on UNAVAILABLE.
TEST_F(HubClientTest, ConnectionFailureIsRetriedAndThenUnavailable) {
  InjectConnectionFailures();
  EXPECT_ERROR(ResolveMockModel(), kUnavailable, "cannot fetch https://127.0.0.1");
  EXPECT_THAT(retry_delays_seconds_, ElementsAre(1, 2, 4, 8, 8));
}

TEST_F(HubClientTest, RedirectLoopIsAnError) {
  hub_.options().fault = {.status_code = 302, .headers = {{"Location", "/loop"}}};
  EXPECT_ERROR(ResolveMockModel(), kUnknown, "over 20 redirects");
}

TEST_F(HubClientTest, ReadsMetadataFromStorageRedirectWithoutSize) {
  hub_.options().sends_linked_size = false;
  ExpectCompleteSnapshot();
}

TEST_F(HubClientTest, InterruptedDownloadCreatesNoBlobOrRefAndResumes) {
  hub_.options().disconnect_offset = 1000;
  EXPECT_TRUE(absl::IsUnavailable(ResolveMockModel().status()));
  EXPECT_FALSE(fs::exists(GetBlobPath(kWeightsFile)));
  EXPECT_FALSE(fs::is_symlink(GetSnapshotDirectory() / kWeightsFile));
  EXPECT_FALSE(fs::exists(GetRepoDirectory() / "refs/main"));
  hub_.TakeRequests();
  hub_.options().disconnect_offset.reset();
  ExpectCompleteSnapshot();
  EXPECT_THAT(TakeStorageRangeHeaders(), ElementsAre("bytes=1000-"));
}

TEST_F(HubClientTest, ProgressResetsRetryCount) {
  hub_.options().max_bytes_per_connection = 5'000;
  ExpectCompleteSnapshot();
  EXPECT_THAT(TakeStorageRangeHeaders(),
              ElementsAre("", "bytes=5000-", "bytes=10000-", "bytes=15000-", "bytes=20000-",
                          "bytes=25000-", "bytes=30000-", "bytes=35000-"));
}

TEST_F(HubClientTest, RestartsDownloadIfServerIgnoresRange) {
  hub_.options().ignores_ranges = true;
  hub_.options().disconnect_offset = 1000;
  EXPECT_FALSE(ResolveMockModel().ok());
  hub_.options().disconnect_offset.reset();
  ExpectCompleteSnapshot();
}

TEST_F(HubClientTest, IdleTransferTimesOutAndIsRetried) {
  SetEnv("HF_HUB_DOWNLOAD_TIMEOUT", "1");
  hub_.options().never_responds = true;
  EXPECT_OK(ResolveModel(MockHub::kRepoId, "",
                         [&](absl::Duration) { hub_.options().never_responds = false; }));
  EXPECT_GE(TakeStorageRangeHeaders().size(), 2);
}

TEST_F(HubClientTest, CorruptDownloadIsNeverCached) {
  for (const auto& [name, digest_name] :
       {std::pair(kTokenizerFile, "SHA-1"), std::pair(kWeightsFile, "SHA-256")}) {
    const std::string contents = files().at(name);
    const std::pair<std::string, std::string> cases[] = {
        {std::string(contents).replace(3, 1, "x"), digest_name},
        {contents.substr(1), "bytes instead of"},
        {contents + "x", "longer than"}};
    for (const auto& [body, expected_message] : cases) {
      hub_.options().fault = {.method = "GET", .file_name = name, .status_code = 200, .body = body};
      EXPECT_ERROR(ResolveMockModel(), kDataLoss, expected_message);
      EXPECT_FALSE(fs::exists(GetBlobPath(name)));
    }
  }
  hub_.options().fault->num_remaining_responses = 1;
  ExpectCompleteSnapshot();
}

TEST_F(HubClientTest, DiscardsCorruptPrefixOfEarlierDownload) {
  WriteCacheFile(GetBlobPath(kWeightsFile).string() + ".incomplete", "corrupt");
  ExpectCompleteSnapshot();
  EXPECT_THAT(TakeStorageRangeHeaders(), ElementsAre("bytes=7-", ""));
}

TEST_F(HubClientTest, ChecksJsonSyntaxIfEtagIsNotADigest) {
  hub_.options().etag = "opaque-1";
  files()[kConfigFile].front() = 'x';
  EXPECT_ERROR(ResolveMockModel(), kDataLoss, "config.json is not valid JSON");
}

TEST_F(HubClientTest, GatedModelRequiresTokenThatIsNotSentToStorage) {
  hub_.options().required_token = "secret";
  EXPECT_ERROR(ResolveMockModel(), kPermissionDenied, "gated");
  EXPECT_ERROR(ResolveMockModel(), kPermissionDenied, "set HF_TOKEN");
  SetEnv("HF_TOKEN", "other");
  EXPECT_ERROR(ResolveMockModel(), kPermissionDenied, "check that the token in HF_TOKEN");
  SetEnv("HF_TOKEN", "secret");
  hub_.TakeRequests();
  ExpectCompleteSnapshot();
  for (const MockHub::Request& request : hub_.TakeRequests()) {
    EXPECT_EQ(request.authorization, request.is_storage_request ? "" : "Bearer secret")
        << request.path;
  }
}

TEST_F(HubClientTest, RejectedTokenErrorNamesSourceWithHighestPrecedence) {
  hub_.options().fault = {.status_code = 401, .headers = {{"X-Error-Message", "Token expired"}}};
  const auto expect_token = [&](const std::string& value, const std::string& source) {
    const absl::Status status = ResolveMockModel().status();
    EXPECT_ERROR(status, kUnauthenticated, "token in " + source + " (HTTP 401: Token expired)");
    EXPECT_THAT(status.ToString(), testing::Not(testing::HasSubstr(value)));
    EXPECT_EQ(hub_.TakeRequests().at(0).authorization, "Bearer " + value);
  };
  const fs::path& directory = home_directory_.path();
  ASSERT_OK(WriteFile(directory / "token", "\xef\xbb\xbf hf_saved \r\n"));
  expect_token("hf_saved", directory / "token");
  ASSERT_OK(WriteFile(directory / "other", "hf_path"));
  SetEnv("HF_TOKEN_PATH", directory / "other");
  expect_token("hf_path", directory / "other");
  SetEnv("HUGGING_FACE_HUB_TOKEN", "hf_legacy");
  expect_token("hf_legacy", "HUGGING_FACE_HUB_TOKEN");
  SetEnv("HF_TOKEN", "hf_variable\n");
  expect_token("hf_variable", "HF_TOKEN");
  ASSERT_OK(
      WriteFile(directory / "stored_tokens",
                "[oauth-a]\nhf_token = hf_a\n\n[oauth-b]\nexpires_at = 1\nhf_token = hf_b\n"));
  SetEnv("HF_PROFILE", "b");
  expect_token("hf_b", "HF_PROFILE");
  SetEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  EXPECT_ERROR(ResolveMockModel(), kNotFound, "set HF_TOKEN");
  EXPECT_EQ(hub_.TakeRequests().at(0).authorization, "");
}

TEST(IsHubUrlTest, MatchesOnlyEndpointAndPublicHubOverHttps) {
  const std::string endpoint = "http://mirror.example:8080/hub";
  for (const char* url : {"http://MIRROR.example:8080/a", "https://mirror.example/a",
                          "https://huggingface.co/a", "https://hf.co:443/a"}) {
    EXPECT_TRUE(IsHubUrl(url, endpoint)) << url;
  }
  for (const char* url :
       {"http://mirror.example/a", "https://mirror.example:9000/a", "http://huggingface.co/a",
        "https://cdn.hf.co/a", "https://huggingface.co.example/a",
        "https://huggingface.co@other.example/a", "not a URL"}) {
    EXPECT_FALSE(IsHubUrl(url, endpoint)) << url;
  }
}

TEST_F(HubClientTest, CacheDirectoryFollowsEnvironmentVariablePrecedence) {
  const auto resolve_cache_directory = [&] {
    return (ResolveMockModel().value() / "../../../").lexically_normal();
  };
  const fs::path& directory = home_directory_.path();
  SetEnv("HF_HOME", "");
  SetEnv("HOME", directory);
  EXPECT_EQ(resolve_cache_directory(), directory / ".cache/huggingface/hub/");
  SetEnv("XDG_CACHE_HOME", "$HOME/xdg");
  EXPECT_EQ(resolve_cache_directory(), directory / "xdg/huggingface/hub/");
  SetEnv("HF_HOME", "~");
  EXPECT_EQ(resolve_cache_directory(), directory / "hub/");
  SetEnv("HUGGINGFACE_HUB_CACHE", "~/legacy");
  EXPECT_EQ(resolve_cache_directory(), directory / "legacy/");
  SetEnv("HF_HUB_CACHE", "${HOME}/$UNSET_VARIABLE$");
  EXPECT_EQ(resolve_cache_directory(), directory / "$UNSET_VARIABLE$/");
}

TEST_F(HubClientTest, ErrorsIdentifyInvalidEnvironmentVariable) {
  const std::pair<const char*, const char*> cases[] = {{"HF_HUB_DOWNLOAD_TIMEOUT", "abc"},
                                                       {"HF_HUB_ETAG_TIMEOUT", "-1"},
                                                       {"HF_TOKEN", "two\nlines"},
                                                       {"HF_ENDPOINT", "127.0.0.1"}};
  for (const auto& [name, value] : cases) {
    const ScopedEnv variable(name, value);
    EXPECT_ERROR(ResolveMockModel(), kInvalidArgument, name);
  }
}

}  // namespace
}  // namespace caravan
