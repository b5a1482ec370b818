#include "server/access/memory_budget.h"

#include <algorithm>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using enum ChargePriority;

constexpr int64_t kUnlimitedBytes = int64_t{1} << 50;
constexpr int64_t kTotalBytes = 1 << 20;

// Grows `charge` until even one more byte is rejected.
void FillCharge(MemoryCharge& charge, ChargePriority priority) {
  for (int64_t step_bytes = kTotalBytes; step_bytes > 0; step_bytes /= 2) {
    while (charge.AddBytes(step_bytes, priority).ok()) {
    }
  }
}

TEST(MemoryBudgetTest, EachPriorityMayFillMoreOfTheTenantLimit) {
  MemoryBudget budget(/*max_tenant_bytes=*/1600, kUnlimitedBytes);
  MemoryCharge charge = budget.CreateCharge("a");
  for (const auto& [priority, expected_bytes] :
       {std::pair(kNewRequest, 1400), std::pair(kBuffer, 1500), std::pair(kProgress, 1600)}) {
    FillCharge(charge, priority);
    EXPECT_EQ(charge.num_bytes(), expected_bytes);
  }
  EXPECT_ERROR(charge.CreateSibling().Resize(1, kProgress), kResourceExhausted,
               "would use 1601 bytes, but `max_open_bytes` is 1600");
  EXPECT_OK(budget.CreateCharge("b").Resize(1400, kNewRequest));
  EXPECT_EQ(budget.GetUsedBytes(), 1600);
}

TEST(MemoryBudgetTest, ShrinkingSucceedsAboveTheLimitOfItsPriority) {
  MemoryBudget budget(/*max_tenant_bytes=*/1600, kUnlimitedBytes);
  MemoryCharge charge = budget.CreateCharge("a");
  ASSERT_OK(charge.Resize(1600, kProgress));
  EXPECT_OK(charge.Resize(1590, kNewRequest));
  charge.ShrinkTo(1595);
  EXPECT_EQ(budget.GetUsedBytes(), 1590);
}

TEST(MemoryBudgetTest, MovedChargeIsReleasedOnce) {
  MemoryBudget budget(kUnlimitedBytes, kUnlimitedBytes);
  MemoryCharge source = budget.CreateCharge("a");
  ASSERT_OK(source.Resize(10, kNewRequest));
  {
    const MemoryCharge destination = std::move(source);
    EXPECT_EQ(budget.GetUsedBytes(), 10);
  }
  EXPECT_EQ(budget.GetUsedBytes(), 0);
}

TEST(MemoryBudgetTest, WaitForReleaseReturnsAfterEnoughBytesOrAStop) {
  MemoryBudget budget(kUnlimitedBytes, kUnlimitedBytes);
  std::stop_source stop_source;
  const auto wait_for_release = [&] { return budget.WaitForRelease(100, stop_source.get_token()); };
  std::future<bool> result = std::async(std::launch::async, wait_for_release);
  for (int i = 0; i < 2; ++i) ASSERT_OK(budget.CreateCharge("a").Resize(50, kNewRequest));
  EXPECT_TRUE(result.get());
  result = std::async(std::launch::async, wait_for_release);
  stop_source.request_stop();
  EXPECT_FALSE(result.get());
}

TEST(MemoryBudgetTest, LargeTenantsCannotStarveASmallTenant) {
  MemoryBudget budget(kUnlimitedBytes, kTotalBytes);
  std::deque<MemoryCharge> charges;
  for (int i = 0; i < 32; ++i) {
    MemoryCharge& charge = charges.emplace_back(budget.CreateCharge(absl::StrCat("large ", i)));
    FillCharge(charge, kNewRequest);
    FillCharge(charge, kProgress);
  }
  EXPECT_GT(charges[0].num_bytes(), kTotalBytes / 2);
  EXPECT_GT(charges[1].num_bytes(), kTotalBytes / 10);
  EXPECT_ERROR(charges[0].AddBytes(1, kProgress), kResourceExhausted,
               "its share of the server's `max_total_open_bytes` of 1048576");
  EXPECT_OK(budget.CreateCharge("small").Resize(kTotalBytes / 300, kNewRequest));
}

TEST(MemoryBudgetTest, AdmittedRequestsCanGrowAfterAnotherTenantLowersTheLimit) {
  MemoryBudget budget(kUnlimitedBytes, kTotalBytes);
  MemoryCharge earlier_charge = budget.CreateCharge("earlier");
  MemoryCharge later_charge = budget.CreateCharge("later");
  FillCharge(earlier_charge, kNewRequest);
  FillCharge(later_charge, kProgress);
  EXPECT_ERROR(earlier_charge.AddBytes(1, kNewRequest), kResourceExhausted, "max_total_open_bytes");
  EXPECT_OK(earlier_charge.AddBytes(earlier_charge.num_bytes() / 8, kProgress));
}

TEST(MemoryBudgetTest, RandomChargesStayWithinBothLimitsAndAreAllReleased) {
  constexpr int64_t kTenantBytes = kTotalBytes / 4;
  MemoryBudget budget(kTenantBytes, kTotalBytes);
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must be reproducible.
  std::mt19937 generator(1);
  std::list<std::pair<std::string, MemoryCharge>> charges;
  int num_rejections = 0;
  for (int i = 0; i < 5000; ++i) {
    const std::string tenant = absl::StrCat(generator() % (i < 2500 ? 5 : 500));
    if (charges.size() == 400) charges.erase(std::next(charges.begin(), generator() % 400));
    charges.emplace_back(tenant, budget.CreateCharge(tenant));
    MemoryCharge& charge = std::next(charges.begin(), generator() % charges.size())->second;
    const int64_t num_bytes = generator() % (1 << generator() % 19);
    num_rejections += !charge.Resize(num_bytes, static_cast<ChargePriority>(generator() % 3)).ok();

    std::map<std::string, int64_t> bytes_by_tenant;
    int64_t total_bytes = 0;
    for (const auto& [owner, owned_charge] : charges) {
      total_bytes += owned_charge.num_bytes();
      ASSERT_LE(bytes_by_tenant[owner] += owned_charge.num_bytes(), kTenantBytes);
    }
    ASSERT_EQ(budget.GetUsedBytes(), total_bytes);
    ASSERT_LE(total_bytes, kTotalBytes);
  }
  EXPECT_GT(num_rejections, 0);
  charges.clear();
  EXPECT_EQ(budget.GetUsedBytes(), 0);
}

}  // namespace
}  // namespace caravan
