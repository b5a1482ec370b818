#include "server/access/admission_controller.h"

#include <memory>
#include <vector>

#include "server/limits.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

class AdmissionControllerTest : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<QuotaLease>> AdmitGeneration(const std::string& tenant = "a") {
    return controller_.AdmitCall(tenant, CallKind::kGeneration);
  }

  AdmissionController controller_{/*max_open_requests=*/2};
};

TEST_F(AdmissionControllerTest, LimitsOpenRequestsPerTenant) {
  auto generation_lease = AdmitGeneration().value();
  const auto query_lease = controller_.AdmitCall("a", CallKind::kQuery).value();
  EXPECT_ERROR(AdmitGeneration(), kResourceExhausted,
               "2 requests waiting or running, which is the limit of `max_open_requests`");

  EXPECT_OK(AdmitGeneration("b"));
  EXPECT_OK(controller_.AdmitCall("a", CallKind::kSubscription));
  generation_lease.reset();
  EXPECT_OK(AdmitGeneration());
}

TEST_F(AdmissionControllerTest, ReleaseSlotFreesOneSlotAndKeepsTheGenerationOpen) {
  auto finishing_lease = AdmitGeneration().value();
  const auto running_lease = AdmitGeneration().value();
  finishing_lease->ReleaseSlot();
  EXPECT_EQ(controller_.CountOpenGenerations(), 2);
  const auto replacement_lease = AdmitGeneration().value();

  finishing_lease->ReleaseSlot();
  finishing_lease.reset();
  EXPECT_EQ(controller_.CountOpenGenerations(), 2);
  EXPECT_ERROR(AdmitGeneration(), kResourceExhausted, "2 requests");
}

TEST_F(AdmissionControllerTest, LimitsSubscribersPerTenant) {
  std::vector<std::unique_ptr<QuotaLease>> leases(kMaxSubscribers);
  for (auto& lease : leases) lease = controller_.AdmitCall("a", CallKind::kSubscription).value();
  EXPECT_ERROR(controller_.AdmitCall("a", CallKind::kSubscription), kResourceExhausted,
               "256 subscribers");
  EXPECT_OK(controller_.AdmitCall("b", CallKind::kSubscription));
  EXPECT_EQ(controller_.CountOpenGenerations(), 0);
  EXPECT_OK(AdmitGeneration());
  leases.pop_back();
  EXPECT_OK(controller_.AdmitCall("a", CallKind::kSubscription));
}

TEST_F(AdmissionControllerTest, StopAdmittingRejectsOnlyGenerationCalls) {
  EXPECT_OK(controller_.GetServingStatus());
  controller_.StopAdmitting();
  EXPECT_ERROR(controller_.GetServingStatus(), kUnavailable, "shutting down");
  EXPECT_OK(controller_.AdmitCall("a", CallKind::kQuery));
  EXPECT_EQ(controller_.GetLastGenerationTime(), absl::InfinitePast());
  EXPECT_ERROR(AdmitGeneration(), kUnavailable, "shutting down");
  EXPECT_NE(controller_.GetLastGenerationTime(), absl::InfinitePast());
}

}  // namespace
}  // namespace caravan
