// LoRA adapters in the scheduler's batches, and their loading and unloading over the control port.

#include <future>
#include <thread>

#include "tests/integration/control_client.h"
#include "tests/integration/model_harness.h"
#include "tests/model/adapters/adapter_files.h"

namespace caravan {
namespace {

constexpr int64_t kTinyAdapterBytes = 2 << 20;  // For each shard.

class AdaptersTest : public testing::Test {
 protected:
  std::string WriteAdapter(const std::string& name, const std::vector<std::string>& targets,
                           int rank) const {
    const std::filesystem::path path = directory_.path() / name;
    const ModelConfig model = LoadModelConfig(GetTinyModelDirectory()).value();
    EXPECT_OK(AdapterFiles::MakeRandom(model, targets, rank, /*seed=*/rank).WriteToDirectory(path));
    return path;
  }

  EngineOptions MakeOptions() const {
    EngineOptions options = MakeTinyOptions();
    options.adapters = {{"all", all_path_}, {"some", some_path_}};
    return options;
  }

  // Runs requests of the base model and of both adapters together, in small chunks and with equal
  // prompts. Each must equal its solo run, which for the base model has no adapter loaded.
  void ExpectMixedBatchMatchesSoloRuns(DType weight_dtype) const {
    EngineOptions options = MakeOptions();
    options.weight_dtype = weight_dtype;
    options.max_num_tokens = 24;
    ModelHarness mixed(options);
    options.disable_block_reuse = true;
    options.max_num_tokens = 32;
    ModelHarness solo(options);
    options.adapters.clear();
    ModelHarness base(options);

    std::vector<std::pair<RequestParams, const RecordedResponse*>> requests;
    for (const std::string name : {"all", "", "some", "all"}) {
      RequestParams params = {.prompt = MakeRandomTokens(19, /*seed=*/1, 256),
                              .max_tokens = 3,
                              .num_logprobs = 0,
                              .num_prompt_logprobs = name == "some" ? 0 : kNoLogprobs};
      if (!name.empty()) params.adapter = mixed.model.adapters->AcquireByName(name)->identity;
      requests.emplace_back(params, &mixed.scheduler.AddRequest(params));
    }
    mixed.scheduler.RunUntilIdle();
    for (const auto& [params, response] : requests) {
      EXPECT_EQ(response->result,
                (params.adapter ? solo : base).scheduler.RunRequest(params).result);
    }
    for (int i = 0; i < 3; ++i) {
      EXPECT_NE(requests[i].second->result.outputs, requests[(i + 1) % 3].second->result.outputs);
      EXPECT_EQ(requests[i].second->usage.num_cached_tokens, 0);
    }
    EXPECT_GE(requests.back().second->usage.num_cached_tokens, kTinyTokensPerBlock);
  }

  static absl::StatusOr<v1::Adapter> LoadAdapter(const TestServer& server, const std::string& name,
                                                 const std::string& source) {
    grpc::ClientContext context;
    v1::LoadAdapterRequest request;
    request.set_name(name);
    request.set_source(source);
    v1::LoadAdapterResponse response;
    RETURN_IF_ERROR(
        FromGrpcStatus(CreateControlStub(server)->LoadAdapter(&context, request, &response)));
    return response.adapter();
  }

  static absl::Status UnloadAdapter(const TestServer& server, const std::string& name) {
    grpc::ClientContext context;
    v1::UnloadAdapterRequest request;
    request.set_name(name);
    v1::UnloadAdapterResponse response;
    return FromGrpcStatus(CreateControlStub(server)->UnloadAdapter(&context, request, &response));
  }

  static v1::ListAdaptersResponse ListAdapters(const TestServer& server) {
    grpc::ClientContext context;
    v1::ListAdaptersResponse response;
    EXPECT_OK(FromGrpcStatus(CreateControlStub(server)->ListAdapters(&context, {}, &response)));
    return response;
  }

  static v1::GenerateRequest MakeRequest(const std::string& adapter, int max_tokens = 2) {
    v1::GenerateRequest request = MakeBlockAlignedRequest(/*seed=*/1, /*num_blocks=*/2, max_tokens);
    request.set_adapter(adapter);
    request.set_logprobs(0);
    return request;
  }

  const TempDirectory directory_;
  const std::string all_path_ = WriteAdapter("all", kAllLinearTargets, 20);
  const std::string some_path_ = WriteAdapter("some", {"v_proj", "up_proj"}, 4);
};

LABELED_TEST_F(AdaptersTest, EachRequestOfAMixedBatchEqualsItsSoloRun, kEmulatedLabel) {
  ExpectMixedBatchMatchesSoloRuns(DType::kBf16);
}

TEST_F(AdaptersTest, EachRequestEqualsItsSoloRunOnAQuantizedBase) {
  for (const DType dtype : {DType::kInt8, DType::kInt4, DType::kFp8}) {
    ExpectMixedBatchMatchesSoloRuns(dtype);
  }
}

TEST_F(AdaptersTest, ReplacedAdapterMissesTheCacheAndRestoredAdapterHitsIt) {
  TestServer server(MakeOptions());
  const v1::GenerateResponse original = server.Generate(MakeRequest("all")).value();
  const std::string some_fields =
      FormatDeterministicFields(server.Generate(MakeRequest("some")).value());
  const int64_t original_id = ListAdapters(server).adapters(0).id();

  ASSERT_OK(UnloadAdapter(server, "all"));
  EXPECT_ERROR(server.Generate(MakeRequest("all")), kNotFound, R"(adapter "all" is not loaded)");
  EXPECT_NE(LoadAdapter(server, "all", some_path_).value().id(), original_id);
  const v1::GenerateResponse replaced = server.Generate(MakeRequest("all")).value();
  EXPECT_EQ(replaced.usage().cached_tokens(), 0);
  EXPECT_EQ(FormatDeterministicFields(replaced), some_fields);

  ASSERT_OK(UnloadAdapter(server, "all"));
  EXPECT_EQ(LoadAdapter(server, "all", all_path_).value().id(), original_id);
  const v1::GenerateResponse restored = server.Generate(MakeRequest("all")).value();
  EXPECT_GT(restored.usage().cached_tokens(), 0);
  EXPECT_EQ(FormatDeterministicFields(restored), FormatDeterministicFields(original));
}

TEST_F(AdaptersTest, UnloadRejectsNewRequestsAndWaitsForOpenOnes) {
  TestServer server(MakeOptions());
  const v1::GenerateRequest request = MakeRequest("all", /*max_tokens=*/6);
  const std::string expected_fields = FormatDeterministicFields(server.Generate(request).value());
  server.BlockSteps();
  StreamingCall call(server, request);
  // Neither ListAdapters nor the start of an unload waits for the blocked engine.
  while (ListAdapters(server).adapters(0).open_requests() == 0) std::this_thread::yield();
  auto unload = std::async(std::launch::async, [&] { return UnloadAdapter(server, "all"); });
  while (!ListAdapters(server).adapters(0).unloading()) std::this_thread::yield();
  EXPECT_ERROR(server.Generate(request), kNotFound, "is being unloaded");
  EXPECT_ERROR(LoadAdapter(server, "all", all_path_), kAlreadyExists, "still unloading");
  EXPECT_EQ(unload.wait_for(std::chrono::seconds(0)), std::future_status::timeout);

  EXPECT_OK(CallWhileStepping(server, [&] { return unload.get(); }));
  EXPECT_EQ(FormatDeterministicFields(MergeResponses(ReadAllMessages(*call.reader).value())),
            expected_fields);
  EXPECT_EQ(ListAdapters(server).adapters_size(), 1);
}

LABELED_TEST_F(AdaptersTest, LoadsAreLimitedByMemoryWhichAnUnloadReturns, kEmulatedLabel) {
  EngineOptions options = MakeTinyOptions();
  options.max_num_tokens = 32;
  options.adapter_memory_bytes = kTinyAdapterBytes * GetTestShardCount();
  TestServer server(options);
  const auto get_gpu_bytes = [&] { return GetServerState(server).stats().memory().gpu_bytes(); };
  const int64_t initial_gpu_bytes = get_gpu_bytes();
  EXPECT_EQ(LoadAdapter(server, "a", all_path_).value().max_rank(), 20);
  EXPECT_EQ(get_gpu_bytes() > initial_gpu_bytes, options.device == DeviceType::kCuda);
  EXPECT_EQ(ListAdapters(server).free_memory_bytes(), 0);
  EXPECT_ERROR(LoadAdapter(server, "b", some_path_), kResourceExhausted, "but only 0 of the");
  EXPECT_ERROR(LoadAdapter(server, "a", some_path_), kAlreadyExists, "already loaded");
  ASSERT_OK(UnloadAdapter(server, "a"));
  EXPECT_EQ(get_gpu_bytes(), initial_gpu_bytes);
  EXPECT_ERROR(UnloadAdapter(server, "a"), kNotFound, "not loaded");
  EXPECT_ERROR(LoadAdapter(server, "", some_path_), kInvalidArgument,
               "name must be 1 to 256 bytes");
  EXPECT_ERROR(LoadAdapter(server, options.model, some_path_), kInvalidArgument, "model's name");
  EXPECT_ERROR(LoadAdapter(server, "b", directory_.path()), kInvalidArgument,
               "has no adapter_config");
  EXPECT_OK(LoadAdapter(server, "b", some_path_));
}

TEST_F(AdaptersTest, ServerWithoutAdapterMemoryRefusesLoads) {
  EXPECT_ERROR(LoadAdapter(TestServer(), "a", all_path_), kFailedPrecondition,
               "`adapter_memory_bytes`");
}

TEST_F(AdaptersTest, StartUpRejectsDuplicateNamesAndMemoryThatDoesNotFit) {
  EngineOptions options = MakeOptions();
  options.adapter_memory_bytes = kTinyAdapterBytes;
  EXPECT_ERROR(LoadModel(options), kInvalidArgument, "but `adapter_memory_bytes` is 2 MiB");
  options.adapter_memory_bytes = int64_t{1} << 50;
  EXPECT_ERROR(LoadModel(options), kInvalidArgument, "MiB for later adapters, but only");
  options.adapters[1].name = "all";
  EXPECT_ERROR(LoadModel(options), kAlreadyExists, R"("all" is already loaded)");
}

TEST_F(AdaptersTest, SnapshotLabelsBlocksWithTheAdapterWhoseIdentityTheirHashesCover) {
  TestServer server(MakeOptions());
  const v1::GenerateRequest request = MakeRequest("some");
  ASSERT_OK(server.Generate(request));
  const v1::Adapter adapter = ListAdapters(server).adapters(1);
  grpc::ClientContext context;
  const auto stream = CreateControlStub(server)->SubscribeKvEvents(&context, {});
  v1::KvEventBatch batch;
  ASSERT_TRUE(stream->Read(&batch));
  context.TryCancel();
  const v1::KvBlocksStored& stored = batch.events().rbegin()->stored();
  EXPECT_EQ(stored.adapter_name(), "some");
  EXPECT_EQ(stored.adapter_id(), adapter.id());
  ASSERT_EQ(stored.blocks_size(), 2);
  EXPECT_EQ(stored.blocks(0).block_hash(),
            HashBlock(0, absl::StrCat("\xFD", "some", "\xFD", adapter.digest()),
                      {request.prompt_token_ids().data(), kTinyTokensPerBlock}));
}

}  // namespace
}  // namespace caravan
