#include "base/numbers.h"

#include <cmath>
#include <limits>

#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(NumbersTest, RoundUpPreservesMultiples) {
  EXPECT_EQ(RoundUp(0, 16), 0);
  EXPECT_EQ(RoundUp(16, 16), 16);
  EXPECT_EQ(RoundUp(17, 16), 32);
}

TEST(NumbersTest, Mix64MatchesSplitMix64) {
  EXPECT_EQ(Mix64(0), 0xe220a8397b1dcdaf);
  EXPECT_EQ(Mix64(0x9e3779b97f4a7c15), 0x6e789e6aa1b965f4);
}

TEST(NumbersTest, ToUniformFloatIsLessThanOne) {
  EXPECT_EQ(ToUniformFloat(0), 0);
  EXPECT_EQ(ToUniformFloat(std::numeric_limits<uint64_t>::max()), std::nextafter(1.0F, 0.0F));
}

}  // namespace
}  // namespace caravan
