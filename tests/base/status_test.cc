#include "base/status.h"

#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(StatusTest, WithContextPreservesCode) {
  EXPECT_EQ(WithContext("file", absl::NotFoundError("not found")),
            absl::NotFoundError("file: not found"));
  EXPECT_OK(WithContext("file", absl::OkStatus()));
}

}  // namespace
}  // namespace caravan
