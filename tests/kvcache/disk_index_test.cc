#include "kvcache/tiers/disk_index.h"

#include <map>
#include <random>
#include <string>
#include <variant>
#include <vector>

#include "kvcache/events/cache_mirror.h"
#include "kvcache/events/level_merger.h"
#include "kvcache/kv_cache.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

// Inserts a block for each token, with the tenant as the salt. Returns how many are then present.
int InsertDiskPrefix(const std::string& tenant, const std::vector<TokenId>& tokens,
                     DiskIndex& index) {
  const std::vector<BlockDigest> digests = ComputePrefixDigests(tenant, tokens, 1);
  for (size_t i = 0; i < tokens.size(); ++i) {
    index.InsertBlock({.digest = digests[i],
                       .parent_digest = i == 0 ? kNoParentDigest : digests[i - 1],
                       .salt = i == 0 ? tenant : "",
                       .tokens = {tokens[i]},
                       .tenant = tenant});
  }
  return index.MatchPrefix(digests);
}

int MatchDiskPrefix(const std::string& tenant, const std::vector<TokenId>& tokens,
                    DiskIndex& index) {
  return index.MatchPrefix(ComputePrefixDigests(tenant, tokens, 1));
}

TEST(DiskIndexTest, EvictsTheLeastRecentlyUsedLeaf) {
  DiskIndex index(4, 1);
  InsertDiskPrefix("a", {1, 2}, index);
  InsertDiskPrefix("a", {3, 4}, index);
  MatchDiskPrefix("a", {1, 2}, index);
  EXPECT_EQ(InsertDiskPrefix("a", {5}, index), 1);
  EXPECT_THAT(index.TakeRemovedBlocks(),
              testing::ElementsAre(ComputePrefixDigests("a", std::vector{3, 4}, 1).back()));
}

TEST(DiskIndexTest, LongPrefixKeepsItsStartAndAnotherTenantKeepsItsShare) {
  DiskIndex index(8, 1);
  InsertDiskPrefix("a", {1, 2, 3}, index);
  EXPECT_EQ(InsertDiskPrefix("b", std::vector<TokenId>(20), index), 5);
  EXPECT_EQ(MatchDiskPrefix("a", {1, 2, 3}, index), 3);
}

TEST(DiskIndexTest, RemovingABlockRemovesItsDescendants) {
  DiskIndex index(8, 1);
  InsertDiskPrefix("a", {1, 2, 3}, index);
  EXPECT_TRUE(index.RemoveBlock(ComputePrefixDigests("a", std::vector{1, 2}, 1).back()));
  EXPECT_EQ(index.TakeRemovedBlocks().size(), 2);
  EXPECT_EQ(MatchDiskPrefix("a", {1, 2, 3}, index), 1);
}

using LevelsAndPriorities = std::map<BlockHash, std::pair<int, int>>;

LevelsAndPriorities GetLevelsAndPriorities(const std::vector<KvEvent>& snapshot) {
  LevelsAndPriorities blocks;
  for (const KvEvent& event : snapshot) {
    const auto* const stored = std::get_if<KvEvent::Stored>(&event.change);
    if (stored == nullptr) continue;
    for (const StoredBlock& block : stored->blocks)
      blocks[block.hash] = {block.level, block.priority};
  }
  return blocks;
}

TEST(LevelMergerTest, NewBlockThatIsAlreadyOnDiskIsStoredOnceAtItsMemoryLevel) {
  std::vector<KvEvent> events;
  AppendStoredEvent(std::nullopt, {.hash = 1, .level = kDeviceLevel}, HashTenant(""), events);
  const std::vector<KvEvent> merged_events = LevelMerger(1).MergeEvents(events, events);
  ASSERT_EQ(merged_events.size(), 1);
  EXPECT_EQ(std::get<KvEvent::Stored>(merged_events[0].change).blocks[0].level, kDeviceLevel);
}

TEST(LevelMergerTest, MergedEventsAreConsistentAndGiveEachBlockItsFastestLevel) {
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed): it must be repeatable.
  KvCache cache({.num_device_blocks = 6, .tokens_per_block = 1, .num_host_blocks = 4});
  DiskIndex index(12, 1);
  LevelMerger merger(index.capacity());
  CacheMirror merged_mirror;
  CacheMirror disk_mirror;
  for (int i = 0; i < 3000; ++i) {
    const char* const tenant = generator() % 2 == 0 ? "a" : "b";
    std::vector<TokenId> tokens(1 + generator() % 4);
    for (TokenId& token : tokens) token = generator() % 2;
    const RetentionRange retention = {0, 9, static_cast<int>(25 + generator() % 20)};
    const Prefix prefix = {tenant, tokens, {&retention, 1}};
    cache.BeginStep(absl::UnixEpoch());
    BlockTable table = cache.AcquirePrefixBlocks(cache.MatchPrefix(prefix), prefix, tenant);
    ASSERT_TRUE(cache.AllocateBlocks(table, std::ssize(tokens)));
    cache.ReleaseBlocks(table, prefix);
    if (generator() % 2 == 0) InsertDiskPrefix(tenant, tokens, index);
    if (generator() % 10 == 0) cache.EvictCachedBlocks();
    if (generator() % 10 == 0) index.EvictBlocks(std::nullopt);
    if (generator() % 3 == 0) continue;

    const std::vector<KvEvent> disk_events = index.TakeEvents();
    for (const KvEvent& event : disk_events) ASSERT_OK(disk_mirror.ApplyEvent(event));
    for (const KvEvent& event : merger.MergeEvents(cache.TakeEvents(), disk_events)) {
      ASSERT_OK(merged_mirror.ApplyEvent(event));
    }
    LevelsAndPriorities expected_blocks = GetLevelsAndPriorities(cache.BuildSnapshot());
    for (const auto& [hash, block] : GetLevelsAndPriorities(disk_mirror.BuildSnapshot())) {
      expected_blocks.try_emplace(hash, kDiskLevel, kDefaultBlockPriority);
    }
    ASSERT_EQ(GetLevelsAndPriorities(merged_mirror.BuildSnapshot()), expected_blocks);
  }
  EXPECT_THAT(
      std::get<KvEvent::Created>(merged_mirror.BuildSnapshot().front().change).num_blocks_per_level,
      testing::ElementsAre(6, 4, 12));
}

}  // namespace
}  // namespace caravan
