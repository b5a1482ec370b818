#include "kvcache/tiers/block_directory.h"

#include <atomic>
#include <latch>
#include <memory>
#include <thread>

#include "kvcache/tiers/block_load.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

std::shared_ptr<const BlockIdentity> MakeDirectoryIdentity(uint8_t digest_byte) {
  return std::make_shared<BlockIdentity>(BlockDigest{digest_byte});
}

TEST(BlockDirectoryTest, BlockIsReadableOnlyAfterTheEpochOfItsLastChange) {
  BlockDirectory directory({.block_bytes = 1, .read_block = [](BlockId block, char* bytes) {
                              *bytes = static_cast<char>(block);
                              return absl::OkStatus();
                            }});
  const auto identity = MakeDirectoryIdentity(1);
  const auto read_block_id = [&] {
    char block = 0;
    return directory.ReadBlock(identity->digest, &block).ok() ? BlockId{block} : kNoBlock;
  };
  const int64_t first_epoch = directory.ApplyChanges({{identity, 3}});
  EXPECT_EQ(read_block_id(), kNoBlock);
  EXPECT_THAT(directory.PublishEpoch(first_epoch), testing::ElementsAre(identity->digest));
  EXPECT_EQ(read_block_id(), 3);

  const int64_t move_epoch = directory.ApplyChanges({{identity, 7}});
  EXPECT_EQ(directory.FindBlock(identity->digest), nullptr);
  directory.PublishEpoch(move_epoch);
  EXPECT_EQ(read_block_id(), 7);
  directory.ApplyChanges({{identity, kNoBlock}});
  EXPECT_EQ(read_block_id(), kNoBlock);
}

TEST(BlockDirectoryTest, RemovalWaitsForAReadInProgress) {
  const auto identity = MakeDirectoryIdentity(1);
  std::latch read_started(1);
  std::atomic<bool> has_read_ended = false;
  BlockDirectory directory({.block_bytes = 1, .read_block = [&](BlockId, char*) {
                              read_started.count_down();
                              while (directory.FindBlock(identity->digest) != nullptr) {
                                std::this_thread::yield();
                              }
                              has_read_ended = true;
                              return absl::OkStatus();
                            }});
  directory.PublishEpoch(directory.ApplyChanges({{identity, 0}}));
  const std::jthread reader([&] { EXPECT_OK(directory.ReadBlock(identity->digest, nullptr)); });
  read_started.wait();
  directory.ApplyChanges({{identity, kNoBlock}});
  EXPECT_TRUE(has_read_ended);
}

TEST(BlockLoadTest, ProgressCountsLeadingBlocksAndCancellationStopsTheWrites) {
  std::vector<BlockId> written_blocks;
  const auto directory = std::make_shared<BlockDirectory>(
      BlockMemory{.block_bytes = 1, .write_block = [&](BlockId block, const char*) {
                    written_blocks.push_back(block);
                    return absl::OkStatus();
                  }});
  BlockLoad load(directory, "", std::vector<BlockDigest>(3), {5, 6, 7});
  EXPECT_OK(load.WriteBlock(1, "b"));
  EXPECT_EQ(load.GetProgress().num_loaded_blocks, 0);
  EXPECT_TRUE(absl::IsDataLoss(load.WriteBlock(0, "aa")));
  EXPECT_OK(load.WriteBlock(0, "a"));
  EXPECT_EQ(load.GetProgress().num_loaded_blocks, 2);
  load.Cancel();
  EXPECT_TRUE(absl::IsCancelled(load.WriteBlock(2, "c")));
  EXPECT_THAT(written_blocks, testing::ElementsAre(6, 5));
}

}  // namespace
}  // namespace caravan
