#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/parsing/closest_name.h"
#include "cli/parsing/numbers.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(ParseIntegerTest, IsDecimalAndCoversTheWholeRange) {
  EXPECT_EQ(ParseInt64("0100").value(), 100);
  EXPECT_EQ(ParseInt64(" +09 ").value(), 9);
  EXPECT_EQ(ParseInt64("-9223372036854775808").value(), std::numeric_limits<int64_t>::min());
  EXPECT_EQ(ParseUint64("18446744073709551615").value(), std::numeric_limits<uint64_t>::max());
}

TEST(ParseIntegerTest, RejectsOtherNotationsAndOverflow) {
  for (const char* text : {"", " ", "0x10", "1e3", "1.0", "1,000", "1 2", "+-1", "++1", "nan"}) {
    EXPECT_ERROR(ParseInt64(text), kInvalidArgument, "expected a decimal integer") << text;
  }
  EXPECT_ERROR(ParseInt64("9223372036854775808"), kInvalidArgument, "out of range");
  EXPECT_ERROR(ParseUint64("18446744073709551616"), kInvalidArgument, "out of range");
  EXPECT_ERROR(ParseUint64("-1"), kInvalidArgument, "non-negative");
}

TEST(ParseFiniteNumberTest, AcceptsOnlyDecimalNumbersInTheRangeOfFloat) {
  EXPECT_EQ(ParseFiniteNumber("010.1").value(), 10.1);
  EXPECT_EQ(ParseFiniteNumber("-.5e1").value(), -5);
  for (const char* text : {"", "nan", "-NaN", "inf", "+infinity", "0x1p3", "0,5", "1s"}) {
    EXPECT_ERROR(ParseFiniteNumber(text), kInvalidArgument, "finite decimal number") << text;
  }
  for (const char* text : {"1e39", "-1e999", "1e-60"}) {
    EXPECT_ERROR(ParseFiniteNumber(text), kInvalidArgument, "out of range") << text;
  }
}

TEST(ParseByteSizeTest, AppliesDecimalAndBinaryUnits) {
  for (const auto& [text, expected_bytes] : std::vector<std::pair<std::string, int64_t>>{
           {"0", 0},
           {"0100", 100},
           {"7B", 7},
           {"1e9", 1'000'000'000},
           {"3k", 3000},
           {"1.1GB", 1'100'000'000},
           {"1.5GiB", int64_t{3} << 29},
           {" 1.5 gi ", int64_t{3} << 29},
           {".1KiB", 102},
           {"7EiB", int64_t{7} << 60},
           {"9223372036854775807", std::numeric_limits<int64_t>::max()}}) {
    EXPECT_EQ(ParseByteSize(text).value_or(-1), expected_bytes) << text;
  }
}

TEST(ParseByteSizeTest, RejectsMalformedFractionalAndOverflowingSizes) {
  for (const char* text : {"", "GiB", "-1GiB", "1,5GiB", "1iB", "1GMB", "1 gigs", "0x10", "nan",
                           "inf", "nan GiB", "50%"}) {
    EXPECT_ERROR(ParseByteSize(text), kInvalidArgument, "expected a size") << text;
  }
  for (const char* text : {"8EiB", "9223372036854775808", "inf GiB", "1e4000EB"}) {
    EXPECT_ERROR(ParseByteSize(text), kInvalidArgument, "out of range") << text;
  }
  for (const char* text : {"0.9", "1.5B", "0.0001kB"}) {
    EXPECT_ERROR(ParseByteSize(text), kInvalidArgument, "not a whole number of bytes") << text;
  }
}

TEST(FindClosestNameTest, MatchesMisspellingsAndAbbreviationsOnly) {
  const std::vector<std::string> names = {"--listen", "--control-listen", "--model", "-n"};
  EXPECT_EQ(FindClosestName("--modle", names), "--model");
  EXPECT_EQ(FindClosestName("CONTROL_LISTEN", names), "--control-listen");
  EXPECT_EQ(FindClosestName("--list", names), "--listen");
  EXPECT_EQ(FindClosestName("--model-path", names), "--model");
  for (const char* name : {"", "--", "-x", "--verbose"}) {
    EXPECT_EQ(FindClosestName(name, names), std::nullopt) << name;
  }
}

}  // namespace
}  // namespace caravan
