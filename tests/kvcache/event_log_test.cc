#include "kvcache/events/event_log.h"

#include <atomic>
#include <set>
#include <thread>

#include "tests/support/testing.h"

namespace caravan {
namespace {

std::vector<KvEvent> MakeStoredEvent(BlockHash hash, absl::string_view tenant = "") {
  std::vector<KvEvent> events;
  AppendStoredEvent(std::nullopt, {.hash = hash, .tokens = {1}}, HashTenant(tenant), events);
  return events;
}

// Applies every available batch to `mirror`, and returns the last sequence number.
uint64_t ReadAllBatches(EventLog::Subscription& subscription, CacheMirror& mirror) {
  uint64_t last_sequence_number = 0;
  while (const auto next_batch = subscription.ReadNextBatch().value()) {
    for (const KvEvent& event : next_batch->batch->events) EXPECT_OK(mirror.ApplyEvent(event));
    last_sequence_number = next_batch->sequence_number;
  }
  return last_sequence_number;
}

std::shared_ptr<const KvEventBatch> PeekNextBatch(EventLog::Subscription subscription) {
  return subscription.ReadNextBatch().value()->batch;
}

class EventLogTest : public testing::Test {
 protected:
  void StoreBlocks(int num_blocks) {
    for (int i = 0; i < num_blocks; ++i) {
      const std::vector<KvEvent> events = MakeStoredEvent(next_hash_++);
      EXPECT_OK(expected_mirror_.ApplyEvent(events.front()));
      log_.AppendEvents(events);
    }
  }

  EventLog log_{/*capacity_blocks=*/10, /*max_batch_blocks=*/4};
  CacheMirror expected_mirror_;
  CacheMirror mirror_;
  BlockHash next_hash_ = 1;
};

TEST(BlockHashTest, IsThePrefixOfSha256OverTheDocumentedEncoding) {
  // From Python's hashlib.
  EXPECT_EQ(HashBlock(0, "salt", std::vector{1, 2, 70000}), 0xf9eb01d2850ee8f3);
  EXPECT_EQ(HashBlock(5, "", std::vector{1, 2}), 0x27e187264d168367);
}

TEST_F(EventLogTest, ALateSubscriberGetsASnapshotAndThenLiveEvents) {
  StoreBlocks(50);
  EventLog::Subscription subscription = log_.Subscribe(0).value();
  StoreBlocks(3);
  ReadAllBatches(subscription, mirror_);
  EXPECT_TRUE(mirror_ == expected_mirror_);
}

TEST_F(EventLogTest, AResumedSubscriptionGetsOnlyTheMissedBatches) {
  for (const int num_initial_blocks : {1, 50}) {
    StoreBlocks(num_initial_blocks);
    EventLog::Subscription initial_subscription = log_.Subscribe(0).value();
    const uint64_t cursor = ReadAllBatches(initial_subscription, mirror_);
    StoreBlocks(10);
    EventLog::Subscription resumed_subscription = log_.Subscribe(cursor).value();
    EXPECT_EQ(ReadAllBatches(resumed_subscription, mirror_), cursor + 10);
    EXPECT_TRUE(mirror_ == expected_mirror_);
  }
}

TEST_F(EventLogTest, ASubscriberWhoseLagExceedsTheBufferGetsDataLoss) {
  EventLog::Subscription subscription = log_.Subscribe(0).value();
  const uint64_t cursor = ReadAllBatches(subscription, mirror_);
  StoreBlocks(11);
  EXPECT_TRUE(absl::IsDataLoss(subscription.ReadNextBatch().status()));
  EXPECT_TRUE(absl::IsOutOfRange(log_.Subscribe(cursor).status()));
}

TEST_F(EventLogTest, ACursorFromAnotherProcessOrFromInsideASnapshotIsRejected) {
  StoreBlocks(8);
  const uint64_t mid_snapshot_cursor =
      log_.Subscribe(0).value().ReadNextBatch().value()->sequence_number;
  EXPECT_TRUE(absl::IsOutOfRange(log_.Subscribe(mid_snapshot_cursor).status()));

  EventLog other_log(10, 4);
  const uint64_t foreign_cursor =
      other_log.Subscribe(0).value().ReadNextBatch().value()->sequence_number;
  EXPECT_TRUE(absl::IsOutOfRange(log_.Subscribe(foreign_cursor).status()));
}

TEST_F(EventLogTest, SubscribersShareASnapshotAndThenGetSubsequentEvents) {
  StoreBlocks(50);
  EventLog::Subscription earlier_subscription = log_.Subscribe(0).value();
  StoreBlocks(5);
  EventLog::Subscription later_subscription = log_.Subscribe(0).value();
  EXPECT_EQ(PeekNextBatch(earlier_subscription), PeekNextBatch(later_subscription));
  StoreBlocks(5);
  ReadAllBatches(later_subscription, mirror_);
  EXPECT_TRUE(mirror_ == expected_mirror_);
}

TEST_F(EventLogTest, StalledSubscribersWithDifferentCursorsRetainAtMostThreeSnapshots) {
  StoreBlocks(50);
  std::vector<EventLog::Subscription> subscriptions;
  std::vector<std::weak_ptr<const KvEventBatch>> first_batches;
  for (int i = 0; i < 40; ++i) {
    StoreBlocks(i % 7);
    subscriptions.push_back(log_.Subscribe(0).value());
    first_batches.push_back(PeekNextBatch(subscriptions.back()));
    std::set<const KvEventBatch*> live_batches;
    for (const auto& batch : first_batches) live_batches.insert(batch.lock().get());
    live_batches.erase(nullptr);
    EXPECT_LE(live_batches.size(), 3);
  }
  EXPECT_TRUE(absl::IsDataLoss(subscriptions.front().ReadNextBatch().status()));
  ReadAllBatches(subscriptions.back(), mirror_);
  EXPECT_TRUE(mirror_ == expected_mirror_);
  subscriptions.clear();
  EXPECT_TRUE(first_batches.back().expired());
}

TEST_F(EventLogTest, ATenantsSubscriptionOmitsTheOtherTenantsBlocks) {
  const auto store_blocks = [&] {
    for (const char* tenant : {"a", "b", ""})
      log_.AppendEvents(MakeStoredEvent(next_hash_++, tenant));
    EXPECT_OK(expected_mirror_.ApplyEvent(MakeStoredEvent(next_hash_ - 1).front()));
  };
  store_blocks();
  EventLog::Subscription subscription = log_.Subscribe(0, "").value();
  const uint64_t cursor = ReadAllBatches(subscription, mirror_);
  store_blocks();
  subscription = log_.Subscribe(cursor, "").value();
  EXPECT_EQ(ReadAllBatches(subscription, mirror_), cursor + 3);
  EXPECT_TRUE(mirror_ == expected_mirror_);
}

TEST_F(EventLogTest, SnapshotsTakenWhileEventsAreAppendedHaveNoGap) {
  EventLog log(1 << 20, 16);
  std::atomic<bool> has_appended_all = false;
  std::vector<std::pair<EventLog::Subscription, CacheMirror>> subscribers;
  std::thread subscriber_thread([&] {
    do {
      subscribers.emplace_back(log.Subscribe(0).value(), CacheMirror());
    } while (!has_appended_all && subscribers.size() < 100);
  });
  for (BlockHash hash = 1; hash < 2000; ++hash) {
    log.AppendEvents(MakeStoredEvent(hash));
    ASSERT_OK(expected_mirror_.ApplyEvent(MakeStoredEvent(hash).front()));
  }
  has_appended_all = true;
  subscriber_thread.join();
  for (auto& [subscription, mirror] : subscribers) {
    ReadAllBatches(subscription, mirror);
    ASSERT_TRUE(mirror == expected_mirror_);
  }
}

}  // namespace
}  // namespace caravan
