// SubscribeKvEvents and ClearKvCache, as a router uses them.

#include <array>
#include <map>
#include <optional>

#include "server/api/control/messages.h"
#include "tests/integration/control_client.h"

namespace caravan {
namespace {

using testing::ElementsAre;

int ClearKvCache(const TestServer& server) {
  grpc::ClientContext context;
  v1::ClearKvCacheResponse response;
  EXPECT_OK(FromGrpcStatus(CreateControlStub(server)->ClearKvCache(&context, {}, &response)));
  return response.dropped_blocks();
}

// Caches a prompt that fills its blocks, and returns the hash of its last block.
BlockHash CachePrompt(TestServer& server, int seed, int num_blocks) {
  const v1::GenerateRequest request = MakeBlockAlignedRequest(seed, num_blocks);
  EXPECT_OK(server.Generate(request));
  BlockHash hash = 0;
  for (int i = 0; i < num_blocks; ++i) {
    hash = HashBlock(hash, "",
                     {&request.prompt_token_ids()[i * kTinyTokensPerBlock], kTinyTokensPerBlock});
  }
  return hash;
}

// A router's index of one server's cached blocks, built from the KV events.
class RouterIndex {
 public:
  struct Block {
    BlockHash parent_hash;
    int level;

    bool operator==(const Block&) const = default;
  };

  void Subscribe(const TestServer& server) {
    stream_.reset();
    context_.emplace();
    v1::SubscribeKvEventsRequest request;
    request.set_after_sequence_number(cursor);
    stream_ = CreateControlStub(server)->SubscribeKvEvents(&*context_, request);
    stream_->WaitForInitialMetadata();
  }

  void Disconnect() { context_->TryCancel(); }

  absl::Status ReadBatch() {
    v1::KvEventBatch batch;
    if (!stream_->Read(&batch)) return FromGrpcStatus(stream_->Finish());
    if (cursor != 0) {
      EXPECT_EQ(batch.sequence_number(), cursor + 1);
    }
    cursor = batch.sequence_number();
    for (const v1::KvEvent& event : batch.events()) ApplyEvent(event);
    return absl::OkStatus();
  }

  absl::Status ReadUntilBlockIsOnDevice(BlockHash hash) {
    while (!blocks.contains(hash) || blocks[hash].level != kDeviceLevel) {
      RETURN_IF_ERROR(ReadBatch());
    }
    return absl::OkStatus();
  }

  // Requires an idle server with no partial blocks.
  void ExpectBlockCountsMatch(const TestServer& server) const {
    const v1::KvCacheStats cache = GetServerState(server).stats().kv_cache();
    std::array<int, 2> num_blocks_per_level = {};
    for (const auto& [hash, block] : blocks) ++num_blocks_per_level[block.level];
    EXPECT_THAT(num_blocks_per_level,
                ElementsAre(cache.device().cached_blocks(), cache.host().cached_blocks()));
  }

  uint64_t cursor = 0;
  std::map<BlockHash, Block> blocks;
  std::map<v1::KvEvent::ChangeCase, int> event_counts;

 private:
  void ApplyEvent(const v1::KvEvent& event) {
    ++event_counts[event.change_case()];
    if (event.has_cleared()) blocks.clear();
    for (const BlockHash hash : event.removed().block_hashes()) EXPECT_EQ(blocks.erase(hash), 1);
    if (const v1::KvBlockUpdated& updated = event.updated(); updated.has_cache_level()) {
      EXPECT_EQ(
          std::exchange(blocks.at(updated.block_hash()).level, updated.cache_level().new_value()),
          updated.cache_level().old_value());
    }
    BlockHash parent_hash = event.stored().parent_hash();
    EXPECT_EQ(blocks.contains(parent_hash), event.stored().has_parent_hash());
    for (const v1::KvBlock& block : event.stored().blocks()) {
      const auto& tokens = block.token_ids();
      EXPECT_EQ(block.block_hash(),
                HashBlock(parent_hash, "", {tokens.data(), tokens.data() + tokens.size()}));
      EXPECT_TRUE(
          blocks.emplace(block.block_hash(), Block{parent_hash, block.cache_level()}).second);
      parent_hash = block.block_hash();
    }
  }

  std::optional<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientReader<v1::KvEventBatch>> stream_;
};

EngineOptions MakeEventBufferOptions(int num_blocks) {
  EngineOptions options = MakeCpuOptions();
  options.event_buffer_size = num_blocks;
  return options;
}

TEST(KvEventsTest, LateSubscriberGetsASnapshotAndThenLiveEvents) {
  TestServer server(MakeCpuOptions());
  RouterIndex early_router;
  early_router.Subscribe(server);
  for (int seed = 0; seed < 12; ++seed) CachePrompt(server, seed, 40);
  RouterIndex late_router;
  late_router.Subscribe(server);

  const BlockHash last_hash = CachePrompt(server, 99, 40);
  ASSERT_OK(early_router.ReadUntilBlockIsOnDevice(last_hash));
  ASSERT_OK(late_router.ReadUntilBlockIsOnDevice(last_hash));
  EXPECT_GT(early_router.event_counts[v1::KvEvent::kRemoved], 0);
  EXPECT_EQ(late_router.event_counts[v1::KvEvent::kCreated], 1);
  EXPECT_EQ(late_router.blocks, early_router.blocks);
  late_router.ExpectBlockCountsMatch(server);
}

TEST(KvEventsTest, OffloadingAndOnboardingEmitUpdatedEvents) {
  EngineOptions options = MakeTinyOptions();
  options.num_kv_cache_blocks = 48;
  options.host_cache_bytes = 1 << 20;
  TestServer server(options);
  RouterIndex router;
  router.Subscribe(server);
  for (const int seed : {0, 1, 0, 2, 3}) CachePrompt(server, seed, 40);
  ASSERT_OK(router.ReadUntilBlockIsOnDevice(CachePrompt(server, 99, 40)));
  EXPECT_GT(router.event_counts[v1::KvEvent::kUpdated], 0);
  EXPECT_GT(server.GetLatestStats().cache.num_onboarded_blocks, 0);
}

TEST(KvEventsTest, ResumedSubscriptionGetsOnlyTheMissedBatches) {
  TestServer server(MakeCpuOptions());
  RouterIndex router;
  router.Subscribe(server);
  ASSERT_OK(router.ReadUntilBlockIsOnDevice(CachePrompt(server, 0, 40)));
  // The cursor is up to date, but the subscription must still get the initial metadata.
  router.Subscribe(server);
  router.Disconnect();

  for (int seed = 1; seed < 12; ++seed) CachePrompt(server, seed, 40);
  const BlockHash last_hash = CachePrompt(server, 99, 40);
  router.Subscribe(server);
  ASSERT_OK(router.ReadUntilBlockIsOnDevice(last_hash));
  EXPECT_EQ(router.event_counts[v1::KvEvent::kCleared], 1);
  router.ExpectBlockCountsMatch(server);
}

TEST(KvEventsTest, CursorFromAnotherProcessIsRejectedAndZeroResyncs) {
  RouterIndex router;
  TestServer previous_server(MakeCpuOptions());
  router.Subscribe(previous_server);
  ASSERT_OK(router.ReadUntilBlockIsOnDevice(CachePrompt(previous_server, 0, 3)));
  previous_server.Stop();
  EXPECT_TRUE(absl::IsUnavailable(router.ReadBatch()));

  TestServer server(MakeCpuOptions());
  for (int seed = 1; seed < 5; ++seed) CachePrompt(server, seed, 3);
  router.Subscribe(server);
  EXPECT_TRUE(absl::IsOutOfRange(router.ReadBatch()));
  router.cursor = 0;
  router.Subscribe(server);
  ASSERT_OK(router.ReadUntilBlockIsOnDevice(CachePrompt(server, 99, 3)));
  router.ExpectBlockCountsMatch(server);
}

TEST(KvEventsTest, StalledSubscriberGetsDataLossWithoutBlockingOtherSubscribers) {
  TestServer server(MakeEventBufferOptions(256));
  RouterIndex stalled_router;
  RouterIndex active_router;
  stalled_router.Subscribe(server);
  active_router.Subscribe(server);
  BlockHash last_hash = 0;
  for (int seed = 0; seed < 200; ++seed) {
    last_hash = CachePrompt(server, seed, 24);
    ASSERT_OK(active_router.ReadUntilBlockIsOnDevice(last_hash));
  }

  ASSERT_TRUE(absl::IsDataLoss(stalled_router.ReadUntilBlockIsOnDevice(last_hash)));
  stalled_router.Subscribe(server);
  EXPECT_TRUE(absl::IsOutOfRange(stalled_router.ReadBatch()));
  stalled_router.cursor = 0;
  stalled_router.Subscribe(server);
  ASSERT_OK(stalled_router.ReadUntilBlockIsOnDevice(last_hash));
  EXPECT_EQ(stalled_router.blocks, active_router.blocks);
  stalled_router.ExpectBlockCountsMatch(server);
}

TEST(KvEventsTest, UpdatedEventHasOnlyTheChangedFields) {
  const auto batch = std::make_shared<KvEventBatch>();
  batch->events = {{4, KvEvent::Updated{.hash = 9, .level = {{kDeviceLevel, kHostLevel}}}},
                   {5, KvEvent::Updated{.hash = 9, .priority = {{80, 35}}}}};
  const v1::KvEventBatch message = BuildKvEventBatchMessage({1, batch});
  EXPECT_EQ(message.events(0).ShortDebugString(),
            "event_id: 4 updated { block_hash: 9 cache_level { new_value: 1 } }");
  EXPECT_EQ(message.events(1).ShortDebugString(),
            "event_id: 5 updated { block_hash: 9 priority { old_value: 80 new_value: 35 } }");
}

TEST(ClearKvCacheTest, DropsAllBlocksOfAnIdleServer) {
  TestServer server(MakeCpuOptions());
  RouterIndex router;
  router.Subscribe(server);
  ASSERT_OK(router.ReadUntilBlockIsOnDevice(CachePrompt(server, 0, 5)));
  EXPECT_EQ(ClearKvCache(server), 5);
  ASSERT_OK(router.ReadBatch());
  EXPECT_THAT(router.blocks, testing::IsEmpty());
  EXPECT_EQ(server.Generate(MakeBlockAlignedRequest(0, 5))->usage().cached_tokens(), 0);
}

TEST(ClearKvCacheTest, KeepsReferencedBlocks) {
  TestServer server(MakeCpuOptions());
  const v1::GenerateRequest request = MakeBlockAlignedRequest(1, 3, /*max_tokens=*/1000);
  const std::string expected = FormatDeterministicFields(server.Generate(request).value());
  ClearKvCache(server);
  CachePrompt(server, 0, 5);

  server.BlockSteps();
  StreamingCall stream(server, request);
  server.StepUntil(
      [](const IterationStats& stats) { return stats.step.num_decode_sequences == 1; });
  // The running request references one of the 5 cached blocks.
  EXPECT_EQ(CallWhileStepping(server, [&] { return ClearKvCache(server); }), 4);
  server.StepUntil([](const IterationStats& stats) { return stats.num_active_requests == 0; });
  const std::vector<v1::GenerateResponse> messages = ReadAllMessages(*stream.reader).value();
  EXPECT_EQ(FormatDeterministicFields(MergeResponses(messages)), expected);
}

}  // namespace
}  // namespace caravan
