#include "kvcache/kv_cache.h"

#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<TokenId>;

class KvCacheTest : public testing::Test {
 protected:
  KvCacheTest() { ResetCache({.num_device_blocks = 6, .tokens_per_block = 2}); }

  void ResetCache(const KvCacheOptions& options) {
    cache_.emplace(options);
    cache_->TakeEvents();
  }

  // Reuses the cached prefix, computes the remaining tokens, and returns their block table.
  // Each salt is a tenant.
  BlockTable ComputePrefix(const Prefix& prefix) {
    BlockTable table =
        cache_->AcquirePrefixBlocks(cache_->MatchPrefix(prefix), prefix, prefix.salt);
    EXPECT_TRUE(cache_->AllocateBlocks(table, std::ssize(prefix.tokens)));
    cache_->CacheFullBlocks(table, prefix);
    cache_->BeginStep(now_);
    return table;
  }

  // Computes `tokens` and releases their blocks.
  void CacheTokens(const Tokens& tokens, const std::vector<RetentionRange>& retention = {},
                   absl::string_view salt = "") {
    const Prefix prefix = {salt, tokens, retention};
    BlockTable table = ComputePrefix(prefix);
    cache_->ReleaseBlocks(table, prefix);
    cache_->BeginStep(now_);
    EXPECT_OK(cache_->CheckInvariants({}));
  }

  int CountCachedTokens(const Tokens& tokens, absl::string_view salt = "") const {
    return cache_->MatchPrefix({salt, tokens}).num_tokens;
  }

  // Returns one line per new event.
  std::vector<std::string> TakeEventSummaries() {
    std::vector<std::string> lines;
    for (const KvEvent& event : cache_->TakeEvents()) {
      constexpr std::array kEventNames = {"created", "stored", "removed", "updated", "cleared"};
      lines.push_back(absl::StrCat(kEventNames[event.change.index()], " ", event.CountBlocks()));
      if (const auto* updated = std::get_if<KvEvent::Updated>(&event.change)) {
        const KvEvent::Updated::Change change =
            *(updated->level ? updated->level : updated->priority);
        lines.back() = absl::StrCat(updated->level ? "level " : "priority ", change.old_value, ">",
                                    change.new_value);
      }
    }
    return lines;
  }

  absl::Time now_ = absl::UnixEpoch();
  std::optional<KvCache> cache_;
};

TEST_F(KvCacheTest, APrefixMatchHasTokenGranularity) {
  CacheTokens({1, 2, 3, 4, 5});
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4, 5, 6}), 5);
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 9}), 3);
  EXPECT_EQ(CountCachedTokens({1}), 1);
  EXPECT_EQ(CountCachedTokens({2}), 0);
}

TEST_F(KvCacheTest, APartialMatchCopiesItsBlockAndKeepsTheSource) {
  CacheTokens({1, 2, 3, 4});
  const PrefixMatch match = cache_->MatchPrefix({"", Tokens{1, 2, 3, 9}});
  const BlockTable table = cache_->AcquirePrefixBlocks(match, {}, "");
  std::vector<BlockCopy> copies;
  cache_->TakeCopies(copies);
  ASSERT_EQ(copies.size(), 1);
  EXPECT_EQ(copies[0].source, match.partial_block);
  EXPECT_EQ(copies[0].destination, table.blocks[1]);
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 4);
}

TEST_F(KvCacheTest, ABlockPendingAWriteIsSharedButNotCopied) {
  BlockTable table;
  cache_->AllocateBlocks(table, 4);
  cache_->CacheFullBlocks(table, {"", Tokens{1, 2, 3, 4}});
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 9}), 2);
  cache_->BeginStep(now_);
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 9}), 3);
}

TEST_F(KvCacheTest, APartialBlockIsReplacedByALongerBlockWithTheSamePrefix) {
  CacheTokens({1, 2, 3});
  CacheTokens({1, 2, 3, 4});
  CacheTokens({1, 2, 3});
  EXPECT_EQ(cache_->GetStats().device.num_cached_blocks, 2);
}

TEST_F(KvCacheTest, EqualTokensAfterADifferentPrefixDoNotMatch) {
  CacheTokens({1, 2, 3, 4});
  CacheTokens({7, 8});
  EXPECT_EQ(CountCachedTokens({3, 4}), 0);
  EXPECT_EQ(CountCachedTokens({7, 8, 3, 4}), 2);
}

TEST_F(KvCacheTest, OnlyEqualSaltsShareBlocks) {
  CacheTokens({1, 2, 3, 4}, {}, "a");
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}, "a"), 4);
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}, "b"), 0);
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 0);
}

TEST_F(KvCacheTest, ASharedBlockIsFreeOnlyAfterItsLastReference) {
  BlockTable first_table = ComputePrefix({"", Tokens{1, 2, 3}});
  BlockTable second_table = ComputePrefix({"", Tokens{1, 2, 4}});
  EXPECT_EQ(cache_->num_free_blocks(), 3);
  cache_->ReleaseBlocks(first_table, {});
  EXPECT_EQ(cache_->num_free_blocks(), 4);
  cache_->ReleaseBlocks(second_table, {});
  EXPECT_EQ(cache_->num_free_blocks(), 6);
}

TEST_F(KvCacheTest, EvictsEmptyBlocksThenTheLeastRecentlyUsedLeaves) {
  CacheTokens({1, 2, 3, 4});
  CacheTokens({5, 6, 7, 8});
  CacheTokens({1, 2, 3, 4});
  CacheTokens({9, 9, 9, 9, 9, 9});
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 4);
  EXPECT_EQ(CountCachedTokens({5, 6, 7, 8}), 2);
}

TEST_F(KvCacheTest, EvictsTheLowestPriorityFirstButNeverAParentBeforeItsChild) {
  CacheTokens({1, 2, 3, 4}, {{0, 2, 5}, {2, 4, 90}});
  CacheTokens({5, 6, 7, 8});
  CacheTokens({9, 9, 8, 8}, {{1, 3, 10}});
  CacheTokens({7, 7, 7, 7});
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 4);
  EXPECT_EQ(CountCachedTokens({5, 6, 7, 8}), 2);
  EXPECT_EQ(CountCachedTokens({9, 9, 8, 8}), 2);
}

TEST_F(KvCacheTest, APriorityRevertsToTheDefaultAfterItsDuration) {
  CacheTokens({1, 2}, {{0, 2, 90, absl::Seconds(10)}});
  CacheTokens({1, 2});
  EXPECT_THAT(TakeEventSummaries(), ElementsAre("stored 1"));
  EXPECT_EQ(cache_->next_expiry_time(), now_ + absl::Seconds(10));
  CacheTokens(Tokens(12, 3));  // A high-priority block is evicted if no other block is free.
  EXPECT_EQ(cache_->next_expiry_time(), absl::InfiniteFuture());

  CacheTokens({1, 2}, {{0, 2, 90, absl::Seconds(10)}});
  TakeEventSummaries();
  cache_->BeginStep(now_ += absl::Seconds(10));
  EXPECT_THAT(TakeEventSummaries(), ElementsAre("priority 90>35"));
  CacheTokens(Tokens(10, 4));
  EXPECT_EQ(CountCachedTokens({1, 2}), 2);
  CacheTokens({5, 5});
  EXPECT_EQ(CountCachedTokens({1, 2}), 0);
}

TEST_F(KvCacheTest, EvictedBlocksAreOffloadedAndOnboardedOnAMatch) {
  ResetCache({.num_device_blocks = 2, .tokens_per_block = 2, .num_host_blocks = 4});
  CacheTokens({1, 2, 3, 4}, {{2, 4, 29}});
  CacheTokens({5, 6, 7, 8});
  EXPECT_THAT(TakeEventSummaries(), ElementsAre("stored 2", "removed 1", "level 0>1", "stored 2"));
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 2);
  CacheTokens({1, 2});
  EXPECT_THAT(TakeEventSummaries(), ElementsAre("level 0>1", "level 1>0"));
  EXPECT_EQ(cache_->GetStats().host.num_cached_blocks, 1);
  EXPECT_EQ(CountCachedTokens({5, 6, 7, 8}), 4);
}

TEST_F(KvCacheTest, AFullHostTierKeepsItsHigherPriorityBlocks) {
  ResetCache({.num_device_blocks = 1, .tokens_per_block = 2, .num_host_blocks = 1});
  CacheTokens({1, 2}, {{0, 2, 80}});
  for (TokenId token = 3; token < 6; ++token) CacheTokens({token, token});
  EXPECT_EQ(CountCachedTokens({1, 2}), 2);
}

TEST_F(KvCacheTest, ASlidingWindowBoundsReferencedBlocksAndKeepsHigherPriorities) {
  ResetCache({.num_device_blocks = 4, .tokens_per_block = 2, .sliding_window = 4});
  CacheTokens({77, 77}, {{0, 2, 90}});
  Tokens tokens;
  BlockTable table;
  for (int i = 0; i < 50; ++i) {
    cache_->DeduplicateBlocks(table, {"", tokens});
    cache_->ReleaseBlocksOutsideWindow(table, {"", tokens});
    tokens.push_back(i);
    ASSERT_TRUE(cache_->AllocateBlocks(table, std::ssize(tokens)));
    ASSERT_OK(cache_->CheckInvariants(std::vector<const BlockTable*>{&table}));
  }
  EXPECT_EQ(table.num_released_blocks, 23);
  EXPECT_EQ(CountCachedTokens({77, 77}), 2);
}

TEST_F(KvCacheTest, ClearEvictsOnlyUnreferencedBlocks) {
  CacheTokens({1, 2, 3, 4});
  BlockTable table = ComputePrefix({"", Tokens{1, 2}});
  TakeEventSummaries();
  cache_->EvictCachedBlocks();
  EXPECT_THAT(TakeEventSummaries(), ElementsAre("removed 1"));
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 2);
  cache_->ReleaseBlocks(table, {});
  cache_->EvictCachedBlocks();
  EXPECT_THAT(TakeEventSummaries(), ElementsAre("cleared 1"));
  EXPECT_EQ(CountCachedTokens({1, 2}), 0);
}

TEST_F(KvCacheTest, ClearingOneTenantKeepsOtherTenantsBlocksInBothTiers) {
  ResetCache({.num_device_blocks = 2, .tokens_per_block = 2, .num_host_blocks = 4});
  CacheTokens({1, 2, 3, 4}, {}, "a");
  CacheTokens({1, 2}, {}, "b");
  EXPECT_EQ(cache_->EvictCachedBlocks("c"), 0);
  EXPECT_EQ(cache_->EvictCachedBlocks("a"), 2);
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}, "a"), 0);
  EXPECT_EQ(CountCachedTokens({1, 2}, "b"), 2);
}

TEST_F(KvCacheTest, EvictsFromTheTenantWithTheMostBlocksRegardlessOfPriority) {
  CacheTokens({1, 2}, {{0, 2, 0}}, "small");
  CacheTokens(Tokens(10, 3), {{0, 10, 100}}, "large");
  CacheTokens({5, 6, 7, 8}, {}, "new");
  EXPECT_EQ(CountCachedTokens({1, 2}, "small"), 2);
  EXPECT_EQ(CountCachedTokens(Tokens(10, 3), "large"), 6);
}

TEST_F(KvCacheTest, AnIdleTenantKeepsOnlyItsBlocksOfRaisedPriority) {
  CacheTokens({1, 2, 3, 4}, {{0, 2, 36}}, "idle");
  const auto cache_active_tenant_blocks = [&] {
    for (TokenId token = 0; token < 10; ++token) CacheTokens({token, token}, {}, "active");
  };
  cache_->BeginStep(now_ += BlockPool::kTenantIdleTimeout - absl::Seconds(1));
  cache_active_tenant_blocks();
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}, "idle"), 4);
  cache_->BeginStep(now_ += absl::Seconds(1));
  cache_active_tenant_blocks();
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}, "idle"), 2);
}

TEST_F(KvCacheTest, AllocationBeyondPoolCapacityFailsWithoutSideEffects) {
  CacheTokens({1, 2, 3, 4});
  BlockTable table;
  EXPECT_FALSE(cache_->AllocateBlocks(table, 13));
  EXPECT_TRUE(table.blocks.empty());
  EXPECT_EQ(CountCachedTokens({1, 2, 3, 4}), 4);
}

TEST_F(KvCacheTest, FreeUnusedBlocksRevertsAnAllocation) {
  BlockTable table = ComputePrefix({"", Tokens{1, 2, 3}});
  ASSERT_TRUE(cache_->AllocateBlocks(table, 9));
  cache_->FreeUnusedBlocks(table, 3);
  EXPECT_EQ(table.blocks.size(), 2);
  EXPECT_EQ(cache_->num_free_blocks(), 4);
  EXPECT_EQ(cache_->GetStats().num_new_blocks, 2);
  EXPECT_OK(cache_->CheckInvariants(std::vector<const BlockTable*>{&table}));
}

TEST_F(KvCacheTest, ABlockComputedTwiceIsDeduplicated) {
  const Tokens tokens = {1, 2, 3, 4};
  BlockTable duplicate_table;
  ASSERT_TRUE(cache_->AllocateBlocks(duplicate_table, 4));
  const BlockTable original_table = ComputePrefix({"", Tokens{1, 2}});
  cache_->CacheFullBlocks(duplicate_table, {"", tokens});
  EXPECT_EQ(duplicate_table.num_registered_blocks, 0);

  cache_->DeduplicateBlocks(duplicate_table, {"", tokens});
  EXPECT_EQ(duplicate_table.blocks[0], original_table.blocks[0]);
  EXPECT_EQ(CountCachedTokens(tokens), 4);
  EXPECT_EQ(cache_->num_free_blocks(), 4);
  EXPECT_OK(
      cache_->CheckInvariants(std::vector<const BlockTable*>{&original_table, &duplicate_table}));
}

TEST_F(KvCacheTest, HundredsOfBranchesFromOneBlockCycleThroughASixBlockPool) {
  for (TokenId branch = 0; branch < 500; ++branch) {
    Tokens tokens = {1, 2};
    tokens.resize(3 + branch % 10, branch % 7);
    tokens.back() = branch;
    CacheTokens(tokens);
    ASSERT_EQ(CountCachedTokens(tokens), tokens.size());
  }
  EXPECT_EQ(cache_->GetStats().device.num_cached_blocks, 6);
}

TEST_F(KvCacheTest, CheckInvariantsDetectsALeakedBlock) {
  ComputePrefix({"", Tokens{1, 2}});
  EXPECT_ERROR(cache_->CheckInvariants({}), kInternal, "block 0 has ref_count=1, expected 0");
}

}  // namespace
}  // namespace caravan
